"""The namespace that operators' formulas are written in. Reductions keep their axes.

A size of -1 is unknown until the graph runs.
"""

import math
from typing import Any

import paddle
import paddle.nn.functional as F

from normkit._core.activations import by_function
from normkit.paddle import _memory
from normkit.paddle._memory import Tensor

exp = paddle.exp
sigmoid = F.sigmoid
ones_like = paddle.ones_like
rsqrt = paddle.rsqrt
sign = paddle.sign
mv = paddle.matmul
zeros_like = paddle.zeros_like
vector_norm = paddle.linalg.vector_norm


def activate(name: str, z: Tensor, *parameter: float) -> Tensor:
    return by_function(F, name, z, *parameter)


def at_least(z: Tensor, limit: float) -> Tensor:
    return where(~(z < limit), z, limit)


def at_most(z: Tensor, limit: float) -> Tensor:
    return where(~(z > limit), z, limit)


def normal_distribution(z: Tensor) -> tuple[Tensor, Tensor]:
    return (1 + paddle.erf(z * math.sqrt(0.5))) / 2, paddle.exp(z * z / -2) / math.sqrt(2 * math.pi)


def dtype_name(x: Tensor) -> str:
    return _memory.dtype_name(x.dtype)


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if dtype_name(x) == dtype else x.astype(dtype)


def rounded(x: Tensor, dtype: str) -> Tensor:
    """Its gradient is not rounded."""
    error = constant(cast_like(cast(x, dtype), x) - x)
    return x if dtype_name(x) == dtype else x + where(paddle.isfinite(error), error, 0.0)


def assign(target: Tensor, values: Tensor) -> None:
    with paddle.no_grad():
        paddle.assign(cast_like(values, target), target)


def where(condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
    if isinstance(otherwise, float):
        otherwise = paddle.zeros_like(chosen) + paddle.full([], otherwise, chosen.dtype)
    # `expand_as` stops at rank 8.
    return paddle.where(condition | paddle.zeros_like(chosen, "bool"), chosen, otherwise)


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
