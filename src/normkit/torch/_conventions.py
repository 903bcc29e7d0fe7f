"""What PyTorch's users expect of a call: its errors, and its result's strides and dtype."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._ops import layout
from normkit._ops.checks import ArraySpec, Refusal
from normkit._ops.layout import Order, Shape
from normkit._ops.operator import Operator

_NAMES = {"x": "input", "axis": "dim", "max_norm": "maxnorm"}


class ArgumentValueError(ValueError, RuntimeError):
    """PyTorch raises RuntimeError for the same mistakes, and its users catch that."""


class ArgumentTypeError(TypeError, RuntimeError):
    pass


def error(refusal: Refusal, function: str) -> Exception:
    kind = ArgumentTypeError if refusal.wrong_type else ArgumentValueError
    return kind(refusal.message(function, _NAMES))


def describe(name: str, tensor: Any) -> ArraySpec | None:
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise Refusal(name, f"is a {type(tensor).__name__}", "a tensor", wrong_type=True)
    if tensor.layout != torch.strided or tensor.is_nested:
        found = "is nested" if tensor.is_nested else f"has layout {tensor.layout}"
        raise Refusal(name, found, "a dense tensor", wrong_type=True)
    return ArraySpec(tuple(tensor.shape), dtype_name(tensor.dtype), str(tensor.device))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check(record: Any, tensors: Sequence[Any], attributes: Sequence[Any]) -> Operator:
    try:
        specs = [describe(*named) for named in zip(record.arrays, tensors, strict=True)]
        op: Operator = record.check(*specs, *attributes)
    except Refusal as refusal:
        raise error(refusal, record.name) from None
    return op


def output_order(name: str, shape: Shape, strides: Sequence[int]) -> Order:
    order = layout.memory_order(shape, strides)
    if name == "local_response_norm":
        return order
    contiguous = layout.contiguous_order(shape)
    if name == "group_norm" and len(shape) in (4, 5) and order != contiguous:
        channels_last = (0, *contiguous[2:], 1)
        if [a for a in order if shape[a] != 1] == [a for a in channels_last if shape[a] != 1]:
            return channels_last
    return contiguous


def autocast_widens(name: str, x: Any) -> bool:
    """Whether autocast is on and would run PyTorch's own operator in float32."""
    if not isinstance(x, Tensor) or x.dtype == torch.float64 or name == "weight_norm":
        return False
    device = x.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return False
    return device != "cpu" or (name == "local_response_norm" and x.ndim > 3)
