"""Turns Paddle's arguments, and normkit's own keywords, into what a record's check takes."""

import math
from numbers import Integral
from typing import Any

import paddle

from normkit._ops import checks
from normkit._ops.chained import unpack_modulation
from normkit._ops.layer_norm import as_shape
from normkit._ops.moments import check_length_list, check_length_values
from normkit.paddle import _conventions
from normkit.paddle._memory import Tensor

_TENSORS = paddle.Tensor, paddle.pir.Value


@paddle.jit.not_to_static
def modulation(function: str, pair: Any) -> dict[str, Tensor]:
    if pair is None:
        return {}
    with _conventions.refusals(function):
        return unpack_modulation(pair)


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
def shaped(normalized_shape: Any, **parameters: Tensor) -> tuple[Any, dict[str, Tensor]]:
    """The normalized shape, and the parameters in it. Paddle keeps them flat."""
    shape = as_shape(normalized_shape)
    flat = (
        [math.prod(shape)]
        if isinstance(shape, tuple | list) and all(isinstance(size, Integral) for size in shape)
        else None
    )
    for name, parameter in parameters.items():
        if isinstance(parameter, _TENSORS) and list(parameter.shape) == flat:
            parameters[name] = parameter.reshape(list(map(int, shape)))
    return shape, parameters
