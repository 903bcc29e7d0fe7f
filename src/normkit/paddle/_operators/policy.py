"""One row for each operator: all that is particular to it in Paddle."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.nn.utils import weight_norm_hook

from normkit._core.slots import CHANNELS
from normkit._ops import BatchNorm, GroupNorm, InstanceNorm, LayerNorm
from normkit._ops.moments import OverPositions
from normkit._ops.operator import Operator
from normkit.paddle._operators import primitives, written

Tensors = Mapping[str, Tensor]
NativeNorm = Callable[[Any, Tensors], Tensor]
"""Paddle's fused norm with its weight and bias, given the record of its own row."""


class Policy(NamedTuple):
    probe: Callable[[Tensor, Tensor], Tensor]
    """Paddle's operator on a tiny image and a parameter, which shows its dtype under AMP."""
    native: NativeNorm | None = None
    """None where the formula always serves."""
    native_supports: Callable[[Any, Tensors], bool] = lambda op, arrays: True
    as_written: written.Form = written.SAME
    """What a model without normkit holds, where that is quicker than the above."""
    argument_names: Mapping[str, str] = {}
    """Where this operator's differ from Paddle's usual `epsilon` and `dim`."""


def native_norm(op: Operator, arrays: Tensors) -> NativeNorm | None:
    policy = POLICIES[op.name]
    return policy.native if policy.native_supports(op, arrays) else None


def _weight_and_bias(arrays: Tensors) -> tuple[Tensor | None, Tensor | None]:
    """Paddle's operators take both or neither."""
    weight, bias = arrays.get("weight"), arrays.get("bias")
    if weight is None and bias is not None:
        return paddle.ones_like(bias), bias
    if bias is None and weight is not None:
        return weight, paddle.zeros_like(weight)
    return weight, bias


def _data_format(op: OverPositions) -> Literal["NCHW", "NHWC"]:
    return "NCHW" if op.channel_axis == 1 else "NHWC"


def _group_norm(op: GroupNorm, arrays: Tensors) -> Tensor:
    x, (weight, bias) = arrays["x"], _weight_and_bias(arrays)
    if weight is None:  # Without them, Paddle's input gradient is wrong.
        weight = paddle.ones([primitives.sizes_of(x)[op.channel_axis]], x.dtype)
        bias = paddle.zeros_like(weight)
    return F.group_norm(x, op.groups, op.eps, weight, bias, _data_format(op))


def _supports_group_norm(op: OverPositions, arrays: Tensors) -> bool:
    return 3 <= arrays["x"].ndim <= 5 and "lengths" not in arrays


def _instance_norm(op: InstanceNorm, arrays: Tensors) -> Tensor:
    weight, bias = _weight_and_bias(arrays)
    return F.instance_norm(arrays["x"], weight=weight, bias=bias, eps=op.eps)


def _supports_instance_norm(op: InstanceNorm, arrays: Tensors) -> bool:
    return _supports_group_norm(op, arrays) and op.channel_axis == 1


def _batch_norm(op: BatchNorm, arrays: Tensors) -> Tensor:
    weight, bias = _weight_and_bias(arrays)
    return F.batch_norm(
        arrays["x"],
        arrays["running_mean"],
        arrays["running_var"],
        weight,
        bias,
        training=op.training,
        momentum=1 - op.momentum,  # Paddle's is the weight of the old value.
        epsilon=op.eps,
        data_format=_data_format(op),
    )


def _supports_batch_norm(op: BatchNorm, arrays: Tensors) -> bool:
    return arrays["x"].ndim <= 5 and "running_mean" in arrays


def _layer_norm(op: LayerNorm, arrays: Tensors) -> Tensor:
    x = arrays["x"]
    if paddle.in_dynamic_mode() and not x.place.is_cpu_place():
        weight, bias = (p if p is None else p.reshape([-1]) for p in _weight_and_bias(arrays))
        return F.layer_norm(x, op.normalized_shape, weight, bias, op.eps)
    # On the CPU, its input gradient is wrong unless the weight's is asked for too.
    y = F.layer_norm(x, op.normalized_shape, epsilon=op.eps)
    if "weight" in arrays:
        y = y * op.broadcast(CHANNELS, arrays["weight"], y.ndim)
    if "bias" in arrays:
        y = y + op.broadcast(CHANNELS, arrays["bias"], y.ndim)
    return y


def _supports_layer_norm(op: LayerNorm, arrays: Tensors) -> bool:
    return op.channel_axis is None and arrays["x"].ndim > len(op.normalized_shape)


_LAYER_NORM = Policy(
    probe=lambda x, p: F.layer_norm(x, [1], p, p),
    native=_layer_norm,
    native_supports=_supports_layer_norm,
    as_written=written.LAYER_NORM,
)
_RMS_NORM = Policy(probe=lambda x, p: F.rms_norm(x, [1], p)[0], argument_names={"eps": "eps"})

# Paddle's renorm is wrong for p = inf, its RMS norm runs only on some devices, and its other
# operators without a native form here are formulas themselves.
POLICIES = {
    "group_norm": Policy(
        probe=lambda x, p: F.group_norm(x, 1, weight=p, bias=p),
        native=_group_norm,
        native_supports=_supports_group_norm,
        as_written=written.GROUP_NORM,
    ),
    "instance_norm": Policy(
        probe=lambda x, p: F.instance_norm(x, weight=p, bias=p),
        native=_instance_norm,
        native_supports=_supports_instance_norm,
        argument_names={"eps": "eps"},
    ),
    "batch_norm": Policy(
        probe=lambda x, p: F.batch_norm(x, paddle.ones([1]), paddle.ones([1]), p, p),
        native=_batch_norm,
        native_supports=_supports_batch_norm,
    ),
    "layer_norm": _LAYER_NORM,
    "add_layer_norm": _LAYER_NORM,
    "rms_norm": _RMS_NORM,
    "add_rms_norm": _RMS_NORM,
    "normalize": Policy(
        probe=lambda x, p: F.normalize(x),
        as_written=written.NORMALIZE,
        argument_names={"axis": "axis"},
    ),
    "local_response_norm": Policy(
        probe=lambda x, p: F.local_response_norm(x, 1), as_written=written.LOCAL_RESPONSE_NORM
    ),
    "renorm": Policy(
        probe=lambda x, p: paddle.renorm(x, 2.0, 0, 1.0),
        as_written=written.RENORM,
        argument_names={"axis": "axis"},
    ),
    "weight_norm": Policy(
        probe=lambda x, p: weight_norm_hook._weight_norm(x, p, 1), as_written=written.WEIGHT_NORM
    ),
    "spectral_norm": Policy(
        probe=lambda x, p: x / paddle.dot(p, p), as_written=written.SPECTRAL_NORM
    ),
}
