"""Upsamples and concatenates a layer's sources, and takes the gradient of that back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._core.convolution import SOURCES
from normkit._core.layout import Shape
from normkit._ops.convolution import Convolution
from normkit.torch._operators.aliases import Tensors


def join(op: Convolution, tensors: Tensors) -> Tensor:
    parts = [
        F.interpolate(tensors[name], scale_factor=factors)
        if max(factors, default=1) > 1
        else tensors[name]
        for name, factors in zip(SOURCES, op.upsampling, strict=False)
    ]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def sum_of_copies(gradient: Tensor, factors: Shape) -> Tensor:
    """Returns the gradient of a source, from that of its upsampled form."""
    if max(factors, default=1) == 1:
        return gradient
    last = gradient.movedim(1, -1)
    for axis, factor in reversed(list(enumerate(factors, 1))):
        last = last.unflatten(axis, (-1, factor))
    return last.sum(tuple(range(2, last.ndim - 1, 2))).movedim(-1, 1)
