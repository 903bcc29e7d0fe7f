"""Turns Paddle's arguments, and normkit's own keywords, into what a record's check takes."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import paddle
from paddle import Tensor

from normkit._ops import checks
from normkit._ops.keywords import unpack_modulation
from normkit._ops.layer_norm import as_shape
from normkit._ops.moments import check_length_list, check_length_values
from normkit.paddle._operators.arguments import argument_errors

_TENSORS = Tensor, paddle.pir.Value


def modulation(function: str, pair: Sequence[Tensor] | None) -> dict[str, Tensor]:
    """Returns the modulation's pair as the tensors "scale" and "shift"."""
    if pair is None:
        return {}
    with argument_errors(function):
        return unpack_modulation(pair)


def lengths(
    function: str, values: Tensor | Sequence[int] | None, x: Tensor, channel_axis: int
) -> Tensor | None:
    """Returns the lengths as a tensor, after checking those that are on the CPU."""
    if values is None:
        return None
    with argument_errors(function):
        if not isinstance(values, _TENSORS):
            values = paddle.to_tensor(check_length_list(values), "int64")
        is_readable = paddle.in_dynamic_mode() and values.place.is_cpu_place() and values.ndim == 1
        if is_readable and getattr(x, "ndim", None) == 3 and not values.is_complex():
            listed: Any = values.tolist()
            check_length_values(listed, x.shape, channel_axis % 3)
    return values


def batch_mode(training: bool, use_global_stats: object, momentum: object) -> tuple[bool, float]:
    """Returns whether the input's statistics are used, and their weight in the running ones."""
    if use_global_stats is None and type(momentum) is float and math.isfinite(momentum):
        return training, 1 - momentum  # The checks below would take a tenth of a small call.
    with argument_errors("batch_norm"):
        if use_global_stats is not None:
            training = not checks.flag("use_global_stats", use_global_stats)
        return training, 1 - checks.finite("momentum", momentum)


def unflattened(
    normalized_shape: object, **parameters: Tensor | None
) -> tuple[object, dict[str, Tensor | None]]:
    """Returns the normalized shape, and Paddle's flat parameters reshaped to it."""
    shape = as_shape(normalized_shape)
    if not isinstance(shape, tuple | list) or len(shape) == 1:
        return shape, parameters
    if not all(isinstance(n, Integral) for n in shape):
        return shape, parameters  # The record's check will say what is wrong.
    flat_shape = [math.prod(shape)]
    for name, parameter in parameters.items():
        if isinstance(parameter, _TENSORS) and list(parameter.shape) == flat_shape:
            parameters[name] = parameter.reshape(list(map(int, shape)))
    return shape, parameters
