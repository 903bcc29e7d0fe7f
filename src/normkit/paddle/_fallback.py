"""Answers without a kernel, from Paddle's own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
import paddle.nn.functional as F

from normkit._ops.batch_norm import InstanceNorm
from normkit._ops.checks import FLOAT_DTYPES
from normkit._ops.operator import Operator
from normkit._ops.weight_norm import WeightNorm
from normkit.paddle import _primitives
from normkit.paddle._memory import Tensor, dtype_name


def _widened(op: Operator, tensors: Sequence[Tensor]) -> list[Tensor]:
    dtype = op.compute_dtype(dtype_name(tensors[0].dtype))

    def widen(tensor: Tensor) -> Tensor:
        wanted = dtype if dtype_name(tensor.dtype) in FLOAT_DTYPES else "int64"
        return tensor if dtype_name(tensor.dtype) == wanted else tensor.astype(wanted)

    return [tensor if tensor is None else widen(tensor) for tensor in tensors]


def formula(op: Operator, tensors: Sequence[Tensor]) -> Tensor:
    x, *parameters = _widened(op, tensors)
    if 0 in x.shape:  # Nothing to compute, but every parameter gets its zero gradient.
        y = x + sum(_primitives.cast_like(p.sum() * 0, x) for p in parameters if p is not None)
        return _primitives.cast_like(y, tensors[0])
    if isinstance(op, InstanceNorm) and op.training and tensors[-1] is not None:
        with paddle.no_grad():
            updates = op.running_formula(_primitives, x, *parameters)
            for running, new in zip(tensors[-2:], updates, strict=True):
                paddle.assign(_primitives.cast_like(new, running), running)
    return _primitives.cast_like(op.formula(_primitives, x, *parameters), tensors[0])


def native(op: Operator, tensors: Sequence[Tensor]) -> Tensor:
    """For static graphs and GPUs: Paddle's fused operator, where it has a sound one.

    Its renorm is wrong for p = inf, its RMS norm runs only on some devices, and its LRN, weight
    norm and spectral norm are formulas themselves.
    """
    fused = _FUSED.get(op.name)
    if op.name == "batch_norm" and all(
        dtype_name(t.dtype).endswith(("32", "64")) for t in tensors[-2:] if t is not None
    ):
        fused = _batch_norm  # 16-bit running statistics would be widened, and the update lost.
    y = fused(op, *_widened(op, tensors)) if fused and 0 not in tensors[0].shape else None
    if y is None:
        return formula(op, tensors)
    return _primitives.cast_like(
        _primitives.activate(y, getattr(op, "activation", None)), tensors[0]
    )


def _both(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    if weight is None and bias is not None:
        return paddle.ones_like(bias), bias
    return weight, paddle.zeros_like(weight) if bias is None and weight is not None else bias


def _data_format(op: Any) -> Any:
    return "NCHW" if op.channel_axis == 1 else "NHWC"


def _group_norm(op: Any, x: Tensor, weight: Tensor, bias: Tensor, *extras: Tensor) -> Tensor:
    scale, shift, lengths = extras
    if not 3 <= x.ndim <= 5 or lengths is not None:
        return None
    weight, bias = _both(weight, bias)
    y = F.group_norm(x, op.groups, op.eps, weight, bias, _data_format(op))
    return op.modulate(y, scale, shift)


def _instance_norm(op: Any, x: Tensor, weight: Tensor, bias: Tensor, *extras: Tensor) -> Tensor:
    if not 3 <= x.ndim <= 5 or extras[0] is not None or op.channel_axis != 1:
        return None
    return F.instance_norm(x, None, None, *_both(weight, bias), eps=op.eps)


def _batch_norm(
    op: Any, x: Tensor, weight: Tensor, bias: Tensor, _: None, *running: Tensor
) -> Tensor:
    if x.ndim > 5 or running[0] is None:
        return None
    settings = op.training, 1 - op.momentum, op.eps, _data_format(op)
    return F.batch_norm(x, running[0], running[1], *_both(weight, bias), *settings)


def _layer_norm(op: Any, x: Tensor, weight: Tensor, bias: Tensor, _: None) -> Tensor:
    if op.channel_axis is not None or x.ndim == len(op.normalized_shape):
        return None
    if not paddle.in_dynamic_mode() or x.place.is_cpu_place():
        # On the CPU, its input gradient is wrong unless the weight's is asked for too.
        return op.affine(F.layer_norm(x, op.normalized_shape, epsilon=op.eps), weight, bias)
    weight, bias = (p if p is None else p.reshape([-1]) for p in _both(weight, bias))
    return F.layer_norm(x, op.normalized_shape, weight, bias, op.eps)


_FUSED: dict[str, Callable[..., Tensor]] = {
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
}


def initial_gain(op: WeightNorm, weight: Tensor) -> Tensor:
    """The g that leaves `weight` unchanged, shaped to broadcast against it."""
    (widened,) = _widened(op, [weight])
    return _primitives.cast_like(op.squared_norm(_primitives, widened).sqrt(), weight)


def gradients(
    op: Operator, saved: Sequence[Tensor], statistics: Tensor, dy: Tensor
) -> list[Tensor]:
    """A backward pass that can itself be differentiated. A nested `paddle.grad` would crash."""
    tensors = op.restored([*saved, *(None for _ in op.forward_only)], statistics)
    found = op.gradient_formula(_primitives, *_widened(op, [dy, *tensors]))
    return [
        None
        if t is None or gradient is None
        else _primitives.cast_like(gradient.reshape(t.shape), t)
        for t, gradient in zip(tensors, found, strict=True)
    ]
