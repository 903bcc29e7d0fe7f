"""Computes each norm, with its weight and bias, as a user writes it with PyTorch alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit import _ops
from normkit._core.slots import CHANNELS
from normkit.torch import _private
from normkit.torch._operators.aliases import Tensors


def _affine(arrays: Tensors) -> tuple[Tensor | None, Tensor | None]:
    weight, bias = arrays.get("weight"), arrays.get("bias")
    # PyTorch's backward fails on a bias without a weight.
    if weight is None and bias is not None:
        weight = torch.ones_like(bias)
    return weight, bias


def group_norm(op: _ops.GroupNorm, arrays: Tensors) -> Tensor:
    return torch.group_norm(arrays["x"], op.groups, *_affine(arrays), op.eps)


def instance_norm(op: _ops.InstanceNorm, arrays: Tensors) -> Tensor:
    operator = torch.batch_norm if op.pooled else torch.instance_norm
    weight, bias = _affine(arrays)
    mean, variance = arrays.get("running_mean"), arrays.get("running_var")
    return operator(
        arrays["x"],
        weight,
        bias,
        mean,
        variance,
        op.training,
        op.momentum,
        op.eps,
        torch.backends.cudnn.enabled,
    )


def layer_norm(op: _ops.LayerNorm, arrays: Tensors) -> Tensor:
    x, axis, (weight, bias) = arrays["x"], op.channel_axis, _affine(arrays)
    last = x if axis is None else x.movedim(axis, -1)
    if op.centered:
        y = F.layer_norm(last, list(op.normalized_shape), weight, bias, op.eps)
    else:
        y = F.rms_norm(last, list(op.normalized_shape), weight, op.eps)
        y = y if bias is None else y + bias
    return y if axis is None else y.movedim(-1, axis)


def normalize(op: _ops.Normalize, arrays: Tensors) -> Tensor:
    y = F.normalize(arrays["x"], op.p, op.axis or 0, op.eps)  # type: ignore[arg-type]
    y = y * op.broadcast(CHANNELS, arrays["weight"], y.ndim) if "weight" in arrays else y
    return y + op.broadcast(CHANNELS, arrays["bias"], y.ndim) if "bias" in arrays else y


def local_response_norm(op: _ops.LocalResponseNorm, arrays: Tensors) -> Tensor:
    x = arrays["x"]
    wide = x.float() if x.is_cpu and x.itemsize == 2 else x  # PyTorch has no 16-bit LRN there.
    return F.local_response_norm(wide, op.size, op.alpha, op.beta, op.k).to(x.dtype)


def renorm(op: _ops.Renorm, arrays: Tensors) -> Tensor:
    return torch.renorm(arrays["x"], op.p, op.axis, op.max_norm)


def weight_norm(op: _ops.WeightNorm, arrays: Tensors) -> Tensor:
    axis = -1 if op.axis is None else op.axis
    return _private.fused_weight_norm(arrays["x"], arrays["gain"], axis)


def spectral_norm(op: _ops.SpectralNorm, arrays: Tensors) -> Tensor:
    weight, u, v = arrays["x"], arrays["u"], arrays["v"]
    return weight / torch.dot(u, torch.mv(weight.movedim(op.axis, 0).reshape(len(u), len(v)), v))
