"""The namespace that operators' formulas are written in, from operators that Paddle can
differentiate twice. Reductions keep their axes. A size of -1 is unknown until the graph runs.
"""

import math
from typing import Any

import paddle
import paddle.nn.functional as F

from normkit.paddle._memory import Tensor

rsqrt = paddle.rsqrt
sign = paddle.sign


class _Erf(paddle.autograd.PyLayer):
    """Paddle's own has no second derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:  # type: ignore[override]
        ctx.save_for_backward(x)
        return paddle.erf(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:  # type: ignore[override]
        (x,) = ctx.saved_tensor()
        return dy * paddle.exp(-x * x) * (2 / math.sqrt(math.pi))


def activate(x: Tensor, name: str | None) -> Tensor:
    if name == "gelu":
        erf = _Erf.apply if paddle.in_dynamic_mode() else paddle.erf
        return x * (1 + erf(x * math.sqrt(0.5))) / 2
    if name == "gelu_tanh":
        return x * (1 + paddle.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2
    if name == "mish":
        return x * paddle.tanh(F.softplus(x))
    return x if name is None else getattr(F, name)(x)


def where(condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
    if isinstance(otherwise, float):
        otherwise = paddle.full_like(chosen, otherwise)
    return paddle.where(condition.expand_as(chosen), chosen, otherwise)


def constant(x: Tensor) -> Tensor:
    return x.detach()


def cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x.astype(model.dtype)


def _sizes(x: Tensor) -> list[Any]:
    return [paddle.shape(x)[axis] if size < 0 else size for axis, size in enumerate(x.shape)]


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
