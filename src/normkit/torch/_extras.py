"""Turns normkit's own keyword arguments into arrays for a record's check."""

import torch
from torch import Tensor

from normkit._ops import checks
from normkit._ops.checks import ArgumentError
from normkit._ops.keywords import unpack_modulation
from normkit._ops.moments import check_length_list, check_length_values
from normkit.torch._kernels import routes
from normkit.torch._operators import arguments
from normkit.torch._operators.aliases import Lengths, Modulation


def gather(
    function: str,
    x: Tensor,
    modulation: Modulation | None,
    lengths: Lengths | None = None,
    **others: Tensor | None,
) -> dict[str, Tensor | None]:
    try:
        if modulation is not None:
            others |= unpack_modulation(modulation)
        if lengths is not None:
            others["lengths"] = _lengths(lengths, x)
        return others
    except ArgumentError as argument_error:
        raise arguments.error(argument_error, function) from None


def exclusive(**given: object) -> None:
    with arguments.argument_errors("group_norm"):
        checks.exclusive(**given)


def _lengths(values: Lengths, x: Tensor) -> Tensor:
    """Returns the lengths on the input's device, after checking those that are on the CPU."""
    if not isinstance(values, Tensor):
        values = torch.tensor(check_length_list(values), dtype=torch.int64, device="cpu")
    if not isinstance(x, Tensor) or not values.is_cpu:
        return values
    is_well_formed = x.ndim == 3 and values.ndim == 1 and not values.is_complex()
    if is_well_formed and routes.has_values(values):
        check_length_values(values.tolist(), x.shape, 1)
    return values.to(x.device)
