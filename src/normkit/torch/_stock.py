"""Each operator as a user writes it with PyTorch alone."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._ops.operator import Operator
from normkit.torch import _primitives


def call(op: Operator, *tensors: Any) -> Any:
    return _BY_NAME[op.name](op, *tensors)


def group_norm(
    op: Any, x: Tensor, weight: Any, bias: Any, scale: Any, shift: Any, _: Any
) -> Tensor:
    y = torch.group_norm(x, op.groups, weight, bias, op.eps)
    return _primitives.activate(op.modulate(y, scale, shift), op.activation)


def instance_norm(op: Any, x: Tensor, weight: Any, bias: Any, _: Any, *running: Any) -> Tensor:
    operator = torch.batch_norm if op.pooled else torch.instance_norm
    settings = op.training, op.momentum, op.eps, torch.backends.cudnn.enabled
    y = operator(x, weight, bias, running[0], running[1], *settings)
    return _primitives.activate(y, op.activation)


def layer_norm(op: Any, x: Tensor, weight: Any, bias: Any, residual: Any) -> Any:
    total = x if residual is None else x + residual
    last = total if op.channel_axis is None else total.movedim(op.channel_axis, -1)
    if op.centered:
        y = F.layer_norm(last, op.normalized_shape, weight, bias, op.eps)
    else:
        y = F.rms_norm(last, op.normalized_shape, weight, op.eps)
    y = y if op.channel_axis is None else y.movedim(-1, op.channel_axis)
    return y if residual is None else (y, total)


def hand_written_rms_norm(op: Any, x: Tensor, weight: Tensor, *_: None) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + op.eps)).to(x.dtype)


def local_response_norm(op: Any, x: Tensor) -> Tensor:
    if x.is_cpu and x.itemsize == 2:  # PyTorch has no 16-bit LRN there, so its users widen.
        return local_response_norm(op, x.float()).to(x.dtype)
    return F.local_response_norm(x, op.size, op.alpha, op.beta, op.k)


def renorm(op: Any, x: Tensor) -> Tensor:
    return torch.renorm(x, op.p, op.axis, op.max_norm)


def weight_norm(op: Any, v: Tensor, g: Tensor) -> Tensor:
    return torch._weight_norm(v, g, -1 if op.axis is None else op.axis)


def spectral_norm(op: Any, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
    matrix = weight.movedim(op.axis, 0).reshape(len(u), len(v))
    return weight / torch.dot(u, torch.mv(matrix, v))


_BY_NAME: dict[str, Callable[..., Any]] = {
    "group_norm": group_norm,
    "instance_norm": instance_norm,
    "batch_norm": instance_norm,
    "layer_norm": layer_norm,
    "rms_norm": layer_norm,
    "hand_written_rms_norm": hand_written_rms_norm,
    "local_response_norm": local_response_norm,
    "renorm": renorm,
    "weight_norm": weight_norm,
    "spectral_norm": spectral_norm,
}
