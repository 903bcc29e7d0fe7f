"""Each norm, with its weight and bias, as a user writes it with PyTorch alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._core.slots import CHANNELS, Arrays
from normkit.torch import _private


def _affine(arrays: Arrays) -> tuple[Any, Any]:
    weight, bias = arrays.get("weight"), arrays.get("bias")
    # PyTorch's backward fails on a bias without a weight.
    return torch.ones_like(bias) if weight is None and bias is not None else weight, bias


def group_norm(op: Any, arrays: Arrays) -> Tensor:
    return torch.group_norm(arrays["x"], op.groups, *_affine(arrays), op.eps)


def instance_norm(op: Any, arrays: Arrays) -> Tensor:
    operator: Any = torch.batch_norm if op.pooled else torch.instance_norm
    running = arrays.get("running_mean"), arrays.get("running_var")
    settings = op.training, op.momentum, op.eps, torch.backends.cudnn.enabled
    return operator(arrays["x"], *_affine(arrays), *running, *settings)


def layer_norm(op: Any, arrays: Arrays) -> Tensor:
    x, axis, (weight, bias) = arrays["x"], op.channel_axis, _affine(arrays)
    last = x if axis is None else x.movedim(axis, -1)
    if op.centered:
        y = F.layer_norm(last, op.normalized_shape, weight, bias, op.eps)
    else:
        y = F.rms_norm(last, op.normalized_shape, weight, op.eps)
        y = y if bias is None else y + bias
    return y if axis is None else y.movedim(-1, axis)


def normalize(op: Any, arrays: Arrays) -> Tensor:
    y = F.normalize(arrays["x"], op.p, op.axis or 0, op.eps)
    y = y * op.broadcast(CHANNELS, arrays["weight"], y.ndim) if "weight" in arrays else y
    return y + op.broadcast(CHANNELS, arrays["bias"], y.ndim) if "bias" in arrays else y


def local_response_norm(op: Any, arrays: Arrays) -> Tensor:
    x = arrays["x"]
    wide = x.float() if x.is_cpu and x.itemsize == 2 else x  # PyTorch has no 16-bit LRN there.
    return F.local_response_norm(wide, op.size, op.alpha, op.beta, op.k).to(x.dtype)


def renorm(op: Any, arrays: Arrays) -> Tensor:
    return torch.renorm(arrays["x"], op.p, op.axis, op.max_norm)


def weight_norm(op: Any, arrays: Arrays) -> Tensor:
    axis = -1 if op.axis is None else op.axis
    return _private.fused_weight_norm(arrays["x"], arrays["gain"], axis)


def spectral_norm(op: Any, arrays: Arrays) -> Tensor:
    weight, u, v = arrays["x"], arrays["u"], arrays["v"]
    return weight / torch.dot(u, torch.mv(weight.movedim(op.axis, 0).reshape(len(u), len(v)), v))
