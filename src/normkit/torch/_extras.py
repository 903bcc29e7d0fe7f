"""Turns normkit's own keyword arguments into tensors for a record's check."""

from typing import Any

import torch
from torch import Tensor

from normkit._ops import checks
from normkit._ops.checks import Refusal
from normkit._ops.group_norm import unpack_modulation
from normkit._ops.moments import check_length_list, check_length_values
from normkit.torch import _conventions, _routes


def modulation(pair: Any) -> tuple[Any, Any]:
    try:
        return unpack_modulation(pair)
    except Refusal as refusal:
        raise _conventions.error(refusal, "group_norm") from None


def exclusive(**arguments: Any) -> None:
    with _conventions.refusals("group_norm"):
        checks.exclusive(**arguments)


def residual(function: str, tensor: Any) -> Any:
    if tensor is None:
        raise _conventions.error(Refusal("residual", "is None", "a tensor", True), function)
    return tensor


def lengths(function: str, values: Any, x: Any) -> Any:
    """On the input's device. Values that are on the CPU are checked first."""
    try:
        if not isinstance(values, Tensor):
            values = torch.tensor(check_length_list(values), dtype=torch.int64, device="cpu")
        if not isinstance(x, Tensor) or not values.is_cpu:
            return values
        is_well_formed = x.ndim == 3 and values.ndim == 1 and not values.is_complex()
        if is_well_formed and _routes.choose([values]) in (_routes.KERNEL, _routes.NO_KERNEL):
            check_length_values(values.tolist(), x.shape, 1)
    except Refusal as refusal:
        raise _conventions.error(refusal, function) from None
    return values.to(x.device)
