"""One row for each operator: all that is particular to it in Paddle."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import paddle
import paddle.nn.functional as F
from paddle.nn.utils import weight_norm_hook

from normkit._core.slots import CHANNELS, Arrays
from normkit.paddle._memory import Tensor


class Policy(NamedTuple):
    own: Callable[[Tensor, Tensor], Tensor]  # Paddle's, on an image of one channel and a parameter
    stock: Callable[[Any, Arrays], Tensor] | None = None  # the norm, with its weight and bias
    has_stock: Callable[[Any, Arrays], bool] = lambda op, arrays: True  # or else the formula serves
    names: Mapping[str, str] = {}  # of arguments, where Paddle is not consistent


def _both(arrays: Arrays) -> tuple[Tensor, Tensor]:
    weight, bias = arrays.get("weight"), arrays.get("bias")
    if weight is None and bias is not None:
        return paddle.ones_like(bias), bias
    return weight, paddle.zeros_like(weight) if bias is None and weight is not None else bias


def _data_format(op: Any) -> Any:
    return "NCHW" if op.channel_axis == 1 else "NHWC"


def _group_norm(op: Any, arrays: Arrays) -> Tensor:
    return F.group_norm(arrays["x"], op.groups, op.eps, *_both(arrays), _data_format(op))


def _instance_norm(op: Any, arrays: Arrays) -> Tensor:
    return F.instance_norm(arrays["x"], None, None, *_both(arrays), eps=op.eps)


def _batch_norm(op: Any, arrays: Arrays) -> Tensor:
    running = arrays["running_mean"], arrays["running_var"]
    settings = op.training, 1 - op.momentum, op.eps, _data_format(op)
    return F.batch_norm(arrays["x"], *running, *_both(arrays), *settings)


def _layer_norm(op: Any, arrays: Arrays) -> Tensor:
    x = arrays["x"]
    if paddle.in_dynamic_mode() and not x.place.is_cpu_place():
        weight, bias = (p if p is None else p.reshape([-1]) for p in _both(arrays))
        return F.layer_norm(x, op.normalized_shape, weight, bias, op.eps)
    # On the CPU, its input gradient is wrong unless the weight's is asked for too.
    y = F.layer_norm(x, op.normalized_shape, epsilon=op.eps)
    y = y * op.broadcast(CHANNELS, arrays["weight"], y.ndim) if "weight" in arrays else y
    return y + op.broadcast(CHANNELS, arrays["bias"], y.ndim) if "bias" in arrays else y


def _has_positions(op: Any, arrays: Arrays) -> bool:
    return 3 <= arrays["x"].ndim <= 5 and "lengths" not in arrays


_EPS = {"eps": "eps"}
_LAYER = Policy(
    lambda x, p: F.layer_norm(x, [1], p, p),
    _layer_norm,
    lambda op, a: op.channel_axis is None and a["x"].ndim > len(op.normalized_shape),
)
_RMS = Policy(lambda x, p: F.rms_norm(x, [1], p)[0], names=_EPS)

# Paddle's renorm is wrong for p = inf, its RMS norm runs only on some devices, and its other
# operators without a stock form here are formulas themselves.
POLICIES = {
    "group_norm": Policy(
        lambda x, p: F.group_norm(x, 1, weight=p, bias=p), _group_norm, _has_positions
    ),
    "instance_norm": Policy(
        lambda x, p: F.instance_norm(x, weight=p, bias=p),
        _instance_norm,
        lambda op, a: _has_positions(op, a) and op.channel_axis == 1,
        _EPS,
    ),
    "batch_norm": Policy(
        lambda x, p: F.batch_norm(x, paddle.ones([1]), paddle.ones([1]), p, p),
        _batch_norm,
        lambda op, a: a["x"].ndim <= 5 and "running_mean" in a,
    ),
    "layer_norm": _LAYER,
    "add_layer_norm": _LAYER,
    "rms_norm": _RMS,
    "add_rms_norm": _RMS,
    "normalize": Policy(lambda x, p: F.normalize(x), names={"axis": "axis"}),
    "local_response_norm": Policy(lambda x, p: F.local_response_norm(x, 1)),
    "renorm": Policy(lambda x, p: paddle.renorm(x, 2.0, 0, 1.0), names={"axis": "axis"}),
    "weight_norm": Policy(lambda x, p: weight_norm_hook._weight_norm(x, p, 1)),
    "spectral_norm": Policy(lambda x, p: x / paddle.dot(p, p)),
}
