"""Turns Paddle's arguments, and normkit's own keywords, into what a record's check takes."""

import math
from numbers import Integral
from typing import Any

import paddle

from normkit._ops import checks
from normkit._ops.group_norm import unpack_modulation
from normkit._ops.layer_norm import as_shape
from normkit._ops.moments import check_length_list, check_length_values
from normkit.paddle import _conventions
from normkit.paddle._memory import Tensor

_TENSORS = paddle.Tensor, paddle.pir.Value


def modulation(pair: Any) -> tuple[Tensor, Tensor]:
    if pair is None:
        return None, None
    with _conventions.refusals("group_norm"):
        return unpack_modulation(pair)


def residual(function: str, tensor: Tensor) -> Tensor:
    if tensor is None:
        raise TypeError(f"{function}: residual is None, expected a tensor")
    return tensor


@paddle.jit.not_to_static
def lengths(function: str, values: Any, x: Tensor, channel_axis: int) -> Tensor:
    """As a tensor. Values that are on the CPU are checked first."""
    if values is None:
        return None
    with _conventions.refusals(function):
        if not isinstance(values, _TENSORS):
            values = paddle.to_tensor(check_length_list(values), "int64")
        is_readable = paddle.in_dynamic_mode() and values.place.is_cpu_place() and values.ndim == 1
        if is_readable and getattr(x, "ndim", None) == 3 and not values.is_complex():
            check_length_values(values.tolist(), x.shape, channel_axis % 3)
    return values


@paddle.jit.not_to_static
def batch_mode(training: Any, use_global_stats: Any, momentum: Any) -> tuple[Any, float]:
    """Whether the input's statistics are used, and their weight in the running ones."""
    with _conventions.refusals("batch_norm"):
        if use_global_stats is not None:
            training = not checks.flag("use_global_stats", use_global_stats)
        return training, 1 - checks.finite("momentum", momentum)


@paddle.jit.not_to_static
def shaped(normalized_shape: Any, *parameters: Tensor) -> list[Any]:
    """The normalized shape, and the parameters in it. Paddle keeps them flat."""
    shape = as_shape(normalized_shape)
    flat = (
        [math.prod(shape)]
        if isinstance(shape, tuple | list) and all(isinstance(size, Integral) for size in shape)
        else None
    )
    is_flat = [isinstance(p, _TENSORS) and list(p.shape) == flat for p in parameters]
    return [
        shape,
        *(
            p.reshape(list(map(int, shape))) if f else p
            for p, f in zip(parameters, is_flat, strict=True)
        ),
    ]
