"""Answers without a kernel, from Paddle's own operators."""

from collections.abc import Sequence

import paddle
import paddle.nn.functional as F

from normkit._ops.group_norm import GroupNorm
from normkit._ops.operator import Operator
from normkit._ops.weight_norm import WeightNorm
from normkit.paddle import _primitives
from normkit.paddle._memory import Tensor, dtype_name


def _widened(op: Operator, tensors: Sequence[Tensor]) -> list[Tensor]:
    dtype = op.compute_dtype(dtype_name(tensors[0].dtype))
    return [t if t is None or dtype_name(t.dtype) == dtype else t.astype(dtype) for t in tensors]


def formula(op: Operator, tensors: Sequence[Tensor]) -> Tensor:
    x, *parameters = _widened(op, tensors)
    if 0 in x.shape:  # Nothing to compute, but every parameter gets its zero gradient.
        y = x + sum(p.sum() * 0 for p in parameters if p is not None)
    else:
        y = op.formula(_primitives, x, *parameters)
    return _primitives.cast_like(y, tensors[0])


def native(op: Operator, tensors: Sequence[Tensor]) -> Tensor:
    """For static graphs and GPUs. Of Paddle's fused operators, only group norm is of use.

    Its renorm is wrong for p = inf, and its LRN and weight norm are formulas themselves.
    """
    if not isinstance(op, GroupNorm) or not 3 <= tensors[0].ndim <= 5 or 0 in tensors[0].shape:
        return formula(op, tensors)
    x, weight, bias = _widened(op, tensors)
    if weight is None and bias is not None:
        weight = paddle.ones_like(bias)
    if bias is None and weight is not None:
        bias = paddle.zeros_like(weight)
    y = F.group_norm(x, op.groups, op.eps, weight, bias, "NCHW" if op.channel_axis == 1 else "NHWC")
    return _primitives.cast_like(_primitives.activate(y, op.activation), tensors[0])


def initial_gain(op: WeightNorm, weight: Tensor) -> Tensor:
    """The g that leaves `weight` unchanged, shaped to broadcast against it."""
    (widened,) = _widened(op, [weight])
    return _primitives.cast_like(op.squared_norm(_primitives, widened).sqrt(), weight)


def gradients(op: Operator, tensors: Sequence[Tensor], dy: Tensor) -> list[Tensor]:
    """A backward pass that can itself be differentiated. A nested `paddle.grad` would crash."""
    found = op.gradient_formula(_primitives, *_widened(op, [dy, *tensors]))
    return [
        t if t is None else _primitives.cast_like(gradient.reshape(t.shape), t)
        for t, gradient in zip(tensors, found, strict=True)
    ]
