"""The namespace that operators' formulas are written in. Reductions keep their axes.

A size of -1 is unknown until the graph runs.
"""

import math
from typing import Any

import paddle
import paddle.nn.functional as F

from normkit.paddle._memory import Tensor

rsqrt = paddle.rsqrt
sign = paddle.sign
mv = paddle.matmul
zeros_like = paddle.zeros_like
vector_norm = paddle.linalg.vector_norm


def activate(x: Tensor, name: str | None) -> Tensor:
    if name == "gelu_tanh":
        return F.gelu(x, approximate=True)
    return x if name is None else getattr(F, name)(x)


def activation_slope(z: Tensor, name: str) -> Tensor:
    if name == "relu":
        return cast_like(z > 0, z)
    if name == "silu":
        gate = F.sigmoid(z)
        gate_slope = gate * (1 - gate)
    elif name == "gelu":
        gate = (1 + paddle.erf(z * math.sqrt(0.5))) / 2
        gate_slope = paddle.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    elif name == "gelu_tanh":
        gate = F.sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z * z * z))
        gate_slope = gate * (1 - gate) * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * z * z)
    else:
        gate = paddle.tanh(F.softplus(z))
        gate_slope = (1 - gate * gate) * F.sigmoid(z)
    return gate + z * gate_slope


def where(condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
    if isinstance(otherwise, float):
        otherwise = paddle.full_like(chosen, otherwise)
    return paddle.where(condition.expand_as(chosen), chosen, otherwise)


def power(x: Tensor, exponent: float) -> Tensor:
    """Paddle rounds a plain number to float32, whatever the tensor's dtype."""
    return paddle.pow(x, paddle.full([], exponent, x.dtype))


def constant(x: Tensor) -> Tensor:
    return x.detach()


def cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x if x.dtype == model.dtype else x.astype(model.dtype)


def _sizes(x: Tensor) -> list[Any]:
    return [paddle.shape(x)[axis] if size < 0 else size for axis, size in enumerate(x.shape)]


def count(x: Tensor) -> Tensor:
    return math.prod(x.shape) if min(x.shape) >= 0 else cast_like(paddle.numel(x), x)


def indices(x: Tensor, axis: int) -> Tensor:
    return paddle.arange(_sizes(x)[axis])


def reshape_like(x: Tensor, model: Tensor) -> Tensor:
    return x.reshape(_sizes(model))


def split_axis(x: Tensor, axis: int, parts: int) -> Tensor:
    sizes = _sizes(x)
    return x.reshape([*sizes[:axis], parts, sizes[axis] // parts, *sizes[axis + 1 :]])


def pad(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    widths = [0] * (2 * x.ndim)
    widths[2 * axis : 2 * axis + 2] = before, after
    return paddle._C_ops.pad(x, widths, 0.0)


def trim(x: Tensor, axis: int, front: int, back: int) -> Tensor:
    return paddle.slice(x, [axis], [front], [-back or 2**31 - 1])


# To Paddle an empty list means every axis.
def sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True) if axes else x


def mean(x: Tensor, axes: list[int]) -> Tensor:
    return x.mean(axes, keepdim=True) if axes else x


def max(x: Tensor, axes: list[int]) -> Tensor:
    return x.max(axes, keepdim=True) if axes else x
