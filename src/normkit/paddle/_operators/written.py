"""The plain forms that a saved program gets, which are as quick as a model without normkit.

They have Paddle's range. Their tensors are of one dtype, and not empty.

Under oneDNN, Paddle Inference may write a quotient or a square over its operand, although others
still read that. So forms that would divide or square their input only multiply it.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from normkit import _ops
from normkit._core.slots import CHANNELS
from normkit.paddle._operators import primitives

Tensors = Mapping[str, Tensor]

_TINY = 2.0**-126  # Under a root, it keeps the gradient of zeros finite.


class Form(NamedTuple):
    """Its functions get the record of their own operator."""

    build: Callable[[Any, Tensors], Tensor]
    supports: Callable[[Any, Tensors], bool] = lambda op, arrays: True
    has_right_gradient: bool = False
    """Whichever gradients are asked for. Only then may a program that is trained hold it."""


def _group_norm(op: _ops.GroupNorm, arrays: Tensors) -> Tensor:
    return F.group_norm(arrays["x"], op.groups, op.eps, arrays["weight"], arrays["bias"])


def _supports_group_norm(op: _ops.GroupNorm, arrays: Tensors) -> bool:
    return arrays["x"].ndim == 2 and "weight" in arrays and "bias" in arrays


def _layer_norm(op: _ops.LayerNorm, arrays: Tensors) -> Tensor:
    def flat(name: str) -> Tensor | None:
        parameter = arrays.get(name)
        return parameter if parameter is None or parameter.ndim == 1 else parameter.flatten()

    return F.layer_norm(arrays["x"], op.normalized_shape, flat("weight"), flat("bias"), op.eps)


def _supports_layer_norm(op: _ops.LayerNorm, arrays: Tensors) -> bool:
    return op.channel_axis is None and arrays["x"].ndim > len(op.normalized_shape)


def _norm(x: Tensor, p: float, axes: list[int]) -> Tensor:
    if p == math.inf:
        return primitives.max(x.abs(), axes)
    powers = x * x if p == 2 else x.abs() ** p
    return primitives.sum(powers, axes).clip(min=_TINY) ** (1 / p)


def _renorm(op: _ops.Renorm, arrays: Tensors) -> Tensor:
    x = arrays["x"]
    norm = _norm(x, op.p, [axis for axis in range(x.ndim) if axis != op.axis])
    return x * (op.max_norm / norm.clip(min=op.max_norm))


def _supports_renorm(op: _ops.Renorm, arrays: Tensors) -> bool:
    return _is_mild(op.p, arrays["x"]) and _TINY < op.max_norm < 1 / _TINY


def _is_mild(p: float, x: Tensor) -> bool:
    """Whether plain powers serve. Paddle rounds a plain number to float32."""
    return x.dtype == paddle.float32 and (1 <= p <= 3 or p == math.inf)


def _normalize(op: _ops.Normalize, arrays: Tensors) -> Tensor:
    x = arrays["x"]
    y = x * _norm(x, op.p, list(op.axis)).clip(min=op.eps).reciprocal()
    if "weight" in arrays:
        y = y * op.broadcast(CHANNELS, arrays["weight"], y.ndim)
    if "bias" in arrays:
        y = y + op.broadcast(CHANNELS, arrays["bias"], y.ndim)
    return y


def _local_response_norm(op: _ops.LocalResponseNorm, arrays: Tensors) -> Tensor:
    x, axis = arrays["x"], op.channel_axis
    reach = op.reach(x.shape[axis])
    margin = reach.before + reach.after
    padded = primitives.pad(x * x, axis, reach.before, reach.after)
    squares = [primitives.trim(padded, axis, front, margin - front) for front in range(margin + 1)]
    return x * paddle.scale(paddle.add_n(squares), op.scale, op.k) ** -op.beta


def _supports_local_response_norm(op: _ops.LocalResponseNorm, arrays: Tensors) -> bool:
    """Paddle rounds plain numbers to float32, and its slices stop at six axes."""
    return arrays["x"].dtype == paddle.float32 and arrays["x"].ndim <= 5


def _weight_norm(op: _ops.WeightNorm, arrays: Tensors) -> Tensor:
    v = arrays["x"]
    g = arrays["gain"].reshape(op.gain_shape(v.shape))
    norm = _norm(v, 2, [axis for axis in range(v.ndim) if axis != op.axis])
    return v * (g * norm.clip(min=1e-12).reciprocal())  # That is Paddle's floor.


def _spectral_norm(op: _ops.SpectralNorm, arrays: Tensors) -> Tensor:
    weight, u, v = arrays["x"], arrays["u"], arrays["v"]
    rows_first = paddle.moveaxis(weight, op.axis, 0) if op.axis else weight
    sigma = paddle.dot(u, paddle.mv(rows_first.reshape([u.shape[0], -1]), v))
    one_if_zero = (sigma == 0).astype(sigma.dtype)  # So that a weight of zeros passes through.
    return weight / (sigma + one_if_zero)


def _has_known_shape(op: object, arrays: Tensors) -> bool:
    return min(arrays["x"].shape, default=0) > 0


SAME = Form(lambda op, arrays: arrays["x"], supports=lambda op, arrays: False)
"""For an operator that is traced as it is written."""

GROUP_NORM = Form(_group_norm, _supports_group_norm)
LAYER_NORM = Form(_layer_norm, _supports_layer_norm)
NORMALIZE = Form(_normalize, lambda op, arrays: _is_mild(op.p, arrays["x"]))
LOCAL_RESPONSE_NORM = Form(
    _local_response_norm, _supports_local_response_norm, has_right_gradient=True
)
RENORM = Form(_renorm, _supports_renorm)
WEIGHT_NORM = Form(_weight_norm, _has_known_shape, has_right_gradient=True)
SPECTRAL_NORM = Form(_spectral_norm, _has_known_shape, has_right_gradient=True)
