"""Writes each operator in Paddle's own operators, and says which calls each such form supports.

A form gets its operator's record, and tensors that have one dtype and are not empty.

Under oneDNN, Paddle Inference may write a quotient or a square over its operand, although others
still read that. So forms that would divide or square their input only multiply it.
"""

import math
from collections.abc import Mapping
from typing import Literal

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from normkit import _ops
from normkit._core.slots import CHANNELS
from normkit._ops.moments import OverPositions
from normkit.paddle._operators import primitives

Tensors = Mapping[str, Tensor]

_TINY = 2.0**-126  # This floor under a root keeps the gradient of zeros finite.
_WEIGHT_NORM_FLOOR = 1e-12  # Paddle's weight norm has the same floor.


def group_norm(op: _ops.GroupNorm, arrays: Tensors) -> Tensor:
    x, (weight, bias) = arrays["x"], _weight_and_bias(arrays)
    if weight is None:  # Without a weight and a bias, Paddle's input gradient is wrong.
        weight = paddle.ones([primitives.sizes_of(x)[op.channel_axis]], x.dtype)
        bias = paddle.zeros_like(weight)
    return F.group_norm(x, op.groups, op.eps, weight, bias, data_format(op))


def has_unpadded_positions(op: OverPositions, arrays: Tensors) -> bool:
    return arrays["x"].ndim > 2 and "lengths" not in arrays


def is_matrix_with_parameters(op: _ops.GroupNorm, arrays: Tensors) -> bool:
    return arrays["x"].ndim == 2 and "weight" in arrays and "bias" in arrays


def instance_norm(op: _ops.InstanceNorm, arrays: Tensors) -> Tensor:
    weight, bias = _weight_and_bias(arrays)
    return F.instance_norm(arrays["x"], weight=weight, bias=bias, eps=op.eps)


def supports_instance_norm(op: _ops.InstanceNorm, arrays: Tensors) -> bool:
    return has_unpadded_positions(op, arrays) and op.channel_axis == 1


def batch_norm(op: _ops.BatchNorm, arrays: Tensors) -> Tensor:
    weight, bias = _weight_and_bias(arrays)
    return F.batch_norm(
        arrays["x"],
        arrays["running_mean"],
        arrays["running_var"],
        weight,
        bias,
        training=op.training,
        momentum=1 - op.momentum,  # Paddle's momentum is the weight of the old value.
        epsilon=op.eps,
        data_format=data_format(op),
    )


def has_running_statistics(op: _ops.BatchNorm, arrays: Tensors) -> bool:
    return "running_mean" in arrays


def layer_norm(op: _ops.LayerNorm, arrays: Tensors) -> Tensor:
    parameters = arrays.get("weight"), arrays.get("bias")
    if paddle.in_dynamic_mode():  # A saved program must hold only the model's own parameters.
        parameters = _weight_and_bias(arrays)
    weight, bias = (p if p is None or p.ndim == 1 else p.flatten() for p in parameters)
    return F.layer_norm(arrays["x"], op.normalized_shape, weight, bias, op.eps)


def layer_norm_then_affine(op: _ops.LayerNorm, arrays: Tensors) -> Tensor:
    """Keeps the weight and the bias out of Paddle's operator.

    On the CPU, that operator's input gradient is wrong unless the weight's is asked for too.
    """
    return _affine(op, layer_norm(op, {"x": arrays["x"]}), arrays)


def is_over_last_axes(op: _ops.LayerNorm, arrays: Tensors) -> bool:
    return op.channel_axis is None and arrays["x"].ndim > len(op.normalized_shape)


def is_over_last_axes_on_gpu(op: _ops.LayerNorm, arrays: Tensors) -> bool:
    is_on_gpu = paddle.in_dynamic_mode() and not arrays["x"].place.is_cpu_place()
    return is_on_gpu and is_over_last_axes(op, arrays)


def normalize(op: _ops.Normalize, arrays: Tensors) -> Tensor:
    x = arrays["x"]
    return _affine(op, x * _norm(x, op.p, list(op.axis)).clip(min=op.eps).reciprocal(), arrays)


def has_mild_powers(op: _ops.Normalize | _ops.Renorm, arrays: Tensors) -> bool:
    return fits_float32(op, arrays) and (1 <= op.p <= 3 or op.p == math.inf)


def renorm(op: _ops.Renorm, arrays: Tensors) -> Tensor:
    """Computes renorm without `paddle.renorm`, which is wrong for p = inf."""
    x = arrays["x"]
    norm = _norm(x, op.p, [axis for axis in range(x.ndim) if axis != op.axis])
    return x * (op.max_norm / norm.clip(min=op.max_norm))


def supports_renorm(op: _ops.Renorm, arrays: Tensors) -> bool:
    return has_mild_powers(op, arrays) and _TINY < op.max_norm < 1 / _TINY


def local_response_norm(op: _ops.LocalResponseNorm, arrays: Tensors) -> Tensor:
    x, axis = arrays["x"], op.channel_axis
    reach = op.reach(x.shape[axis])
    margin = reach.before + reach.after
    padded = primitives.pad(x * x, axis, reach.before, reach.after)
    squares = [primitives.trim(padded, axis, front, margin - front) for front in range(margin + 1)]
    return x * paddle.scale(paddle.add_n(squares), op.scale, op.k) ** -op.beta


def fits_float32(op: object, arrays: Tensors) -> bool:
    """Tells whether the call can bear that Paddle rounds Python's numbers to float32."""
    return arrays["x"].dtype != paddle.float64


def weight_norm(op: _ops.WeightNorm, arrays: Tensors) -> Tensor:
    v = arrays["x"]
    g = arrays["gain"].reshape(op.gain_shape(v.shape))
    norm = _norm(v, 2, [axis for axis in range(v.ndim) if axis != op.axis])
    return v * (g * norm.clip(min=_WEIGHT_NORM_FLOOR).reciprocal())


def spectral_norm(op: _ops.SpectralNorm, arrays: Tensors) -> Tensor:
    weight, u, v = arrays["x"], arrays["u"], arrays["v"]
    rows_first = paddle.moveaxis(weight, op.axis, 0) if op.axis else weight
    sigma = paddle.dot(u, paddle.mv(rows_first.reshape([u.shape[0], -1]), v))
    one_if_zero = (sigma == 0).astype(sigma.dtype)  # A weight of zeros then passes through.
    return weight / (sigma + one_if_zero)


def has_known_shape(op: object, arrays: Tensors) -> bool:
    return min(arrays["x"].shape, default=0) > 0


def data_format(op: OverPositions | _ops.LocalResponseNorm) -> Literal["NCHW", "NHWC"]:
    return "NCHW" if op.channel_axis == 1 else "NHWC"


def _weight_and_bias(arrays: Tensors) -> tuple[Tensor | None, Tensor | None]:
    """Returns both parameters or neither, as Paddle's operators take them."""
    weight, bias = arrays.get("weight"), arrays.get("bias")
    if weight is None and bias is not None:
        return paddle.ones_like(bias), bias
    if bias is None and weight is not None:
        return weight, paddle.zeros_like(weight)
    return weight, bias


def _affine(op: _ops.LayerNorm | _ops.Normalize, y: Tensor, arrays: Tensors) -> Tensor:
    if "weight" in arrays:
        y = y * op.broadcast(CHANNELS, arrays["weight"], y.ndim)
    if "bias" in arrays:
        y = y + op.broadcast(CHANNELS, arrays["bias"], y.ndim)
    return y


def _norm(x: Tensor, p: float, axes: list[int]) -> Tensor:
    if p == math.inf:
        return primitives.max(x.abs(), axes)
    powers = x * x if p == 2 else x.abs() ** p
    return primitives.sum(powers, axes).clip(min=_TINY) ** (1 / p)
