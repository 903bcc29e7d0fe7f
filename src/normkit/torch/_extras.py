"""Turns normkit's own keyword arguments into arrays for a record's check."""

from typing import Any

import torch
from torch import Tensor

from normkit._ops import checks
from normkit._ops.chained import unpack_modulation
from normkit._ops.checks import Refusal
from normkit._ops.moments import check_length_list, check_length_values
from normkit.torch._kernels import routes
from normkit.torch._operators import arguments


def gather(
    function: str, x: Any, modulation: Any, lengths: Any = None, **others: Any
) -> dict[str, Any]:
    try:
        others |= {} if modulation is None else unpack_modulation(modulation)
        return others if lengths is None else others | {"lengths": _lengths(lengths, x)}
    except Refusal as refusal:
        raise arguments.error(refusal, function) from None


def exclusive(**given: Any) -> None:
    with arguments.refusals("group_norm"):
        checks.exclusive(**given)


def _lengths(values: Any, x: Any) -> Any:
    """On the input's device. Values that are on the CPU are checked first."""
    if not isinstance(values, Tensor):
        values = torch.tensor(check_length_list(values), dtype=torch.int64, device="cpu")
    if not isinstance(x, Tensor) or not values.is_cpu:
        return values
    is_well_formed = x.ndim == 3 and values.ndim == 1 and not values.is_complex()
    if is_well_formed and routes.has_values(values):
        check_length_values(values.tolist(), x.shape, 1)
    return values.to(x.device)
