"""Upsamples and concatenates a layer's sources, and takes the gradient of that back."""

from collections.abc import Collection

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


def share_out(
    op: Convolution, gradient: Tensor, tensors: Tensors, needed: Collection[str]
) -> dict[str, Tensor]:
    """Returns the gradients of those sources that need one, from that of the joined sources."""
    names = SOURCES[: len(op.upsampling)]
    parts = (
        gradient.split([tensors[name].shape[1] for name in names], 1) if names[1:] else [gradient]
    )
    return {
        name: _summed(part, factors) if max(factors, default=1) > 1 else part
        for name, part, factors in zip(names, parts, op.upsampling, strict=True)
        if name in needed
    }


def _summed(gradient: Tensor, factors: Shape) -> Tensor:
    """Adds up the copies of each value. The result is channels-last."""
    last = gradient.movedim(1, -1)
    for axis, factor in reversed(list(enumerate(factors, 1))):
        last = last.unflatten(axis, (-1, factor))
    return last.sum(tuple(range(2, last.ndim - 1, 2))).movedim(-1, 1)
