"""The namespace that operators' formulas are written in. Reductions keep their axes.

A size of -1 is unknown until the graph runs.
"""

import math
import sys

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from normkit._core.activations import by_formula, by_function
from normkit.paddle._operators import dtypes

sigmoid = F.sigmoid
tanh = paddle.tanh
rsqrt = paddle.rsqrt
sign = paddle.sign
mv = paddle.matmul
zeros_like = paddle.zeros_like
vector_norm = paddle.linalg.vector_norm


def activate(name: str, z: Tensor, *parameter: Tensor | float) -> Tensor:
    y = by_function(F, name, z, *parameter)
    if name == "elu":  # Paddle's own subtracts 1 from e^z, which cancels just below zero.
        return where(z < 0, by_formula(sys.modules[__name__], name, z, *parameter), y)
    return y


def at_least(z: Tensor, limit: float) -> Tensor:
    return where(~(z < limit), z, limit)


def at_most(z: Tensor, limit: float) -> Tensor:
    return where(~(z > limit), z, limit)


def exp2(z: Tensor) -> Tensor:
    return paddle.exp(z * math.log(2))


def normal_cdf(z: Tensor) -> Tensor:
    return (1 + paddle.erf(z * math.sqrt(0.5))) / 2


def number_like(model: Tensor, number: float) -> Tensor:
    return paddle.full([], number, model.dtype)


def dtype_name(x: Tensor) -> str:
    return dtypes.dtype_name(x.dtype)


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if dtype_name(x) == dtype else x.astype(dtype)  # type: ignore[arg-type]


def rounded(x: Tensor, dtype: str) -> Tensor:
    """Rounds the values to `dtype`, but keeps their own dtype and leaves the gradient exact."""
    error = constant(cast_like(cast(x, dtype), x) - x)
    return x if dtype_name(x) == dtype else x + where(paddle.isfinite(error), error, 0.0)


def assign(target: Tensor, values: Tensor) -> None:
    with paddle.no_grad():
        paddle.assign(cast_like(values, target), target)


def where(condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
    if isinstance(chosen, float):
        return where(~condition, otherwise, chosen)
    if isinstance(otherwise, float):
        otherwise = paddle.zeros_like(chosen) + paddle.full([], otherwise, chosen.dtype)
    # The `|` broadcasts the condition, since `expand_as` stops at rank 8.
    return paddle.where(condition | paddle.zeros_like(chosen, "bool"), chosen, otherwise)


def power(x: Tensor, exponent: float) -> Tensor:
    """Passes the exponent as a tensor, since Paddle would round a plain number to float32."""
    return paddle.pow(x, paddle.full([], exponent, x.dtype))


def constant(x: Tensor) -> Tensor:
    return x.detach()


def cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x if x.dtype == model.dtype else x.astype(model.dtype)


def sizes_of(x: Tensor) -> list[int | Tensor]:
    """Returns the size of each axis, as a tensor where it is unknown."""
    return [paddle.shape(x)[axis] if size < 0 else size for axis, size in enumerate(x.shape)]


def count(x: Tensor) -> int | Tensor:
    return math.prod(x.shape) if min(x.shape) >= 0 else cast_like(paddle.numel(x), x)


def indices(x: Tensor, axis: int) -> Tensor:
    return paddle.arange(sizes_of(x)[axis])


def reshape_like(x: Tensor, model: Tensor) -> Tensor:
    return x.reshape(sizes_of(model))


def split_axis(x: Tensor, axis: int, parts: int) -> Tensor:
    sizes = sizes_of(x)
    return x.reshape([*sizes[:axis], parts, sizes[axis] // parts, *sizes[axis + 1 :]])


def pad(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Pads an axis with zeros. In Paddle Inference, oneDNN's `pad` would write out of bounds."""
    zeros = paddle.zeros_like(paddle.slice(x, [axis], [0], [1]))  # oneDNN may permute a `shape`.
    return paddle.concat([*[zeros] * before, x, *[zeros] * after], axis)


def trim(x: Tensor, axis: int, front: int, back: int) -> Tensor:
    end = -back if back else 2**31 - 1  # The size may be unknown, and Paddle clips the end to it.
    return paddle.slice(x, [axis], [front], [end])


# To Paddle an empty list means every axis.
def sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True) if axes else x


def mean(x: Tensor, axes: list[int]) -> Tensor:
    return x.mean(axes, keepdim=True) if axes else x


def max(x: Tensor, axes: list[int]) -> Tensor:
    return x.max(axes, keepdim=True) if axes else x
