"""What a graph calls at the edges of a channels-last region, and for convolutions within it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._core import layout
from normkit._core.conforming import Conformer
from normkit._core.layout import Order, Shape
from normkit._core.problem import Operand
from normkit._core.slots import ELEMENTS
from normkit.torch._kernels import planning, routes
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._operators.arguments import dtype_name

Sizes = int | Sequence[int]


def relayout(input: Tensor, order: Order) -> Tensor:
    """With exactly the dense strides of this order. The gradient goes back in the input's order."""
    if input.stride() == layout.dense_strides(input.shape, order):
        return input
    if routes.choose(input, [input]) is not routes.KERNEL:
        copy = input.permute(order).clone(memory_format=torch.contiguous_format)
        return copy.permute([order.index(axis) for axis in range(input.ndim)])
    if input.requires_grad and torch.is_grad_enabled():
        return _Relayout.apply(input, order)
    return _copy(input, order)


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, order: Order) -> Tensor:
        ctx.order = layout.memory_order(input.shape, input.stride())
        return _copy(input, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return relayout(gradient, ctx.order), None


def _copy(input: Tensor, order: Order) -> Tensor:
    shape = tuple(input.shape)
    wanted = Operand(ELEMENTS, shape, layout.dense_strides(shape, order), dtype_name(input.dtype))
    if layout.same_layout(shape, input.stride(), wanted.strides):  # Only axes of size 1 differ.
        return TorchMemory(input.device).copy(input, *wanted.form)
    return _conformer(input.device, input.stride(), wanted).conform(input, wanted)


@functools.lru_cache(maxsize=256)
def _conformer(device: torch.device, strides: Shape, wanted: Operand) -> Conformer[Tensor, object]:
    """It keeps the transposing kernel for these strides."""
    return Conformer(TorchMemory(device), planning.kernels_for(device))


def with_planar_gradient(input: Tensor) -> Tensor:
    """A contiguous weight. A channels-last convolution would give its gradient that layout."""
    return input.reshape(-1).view(input.shape) if input.requires_grad else input


def _as_image(sequence: Tensor) -> Tensor:
    """Of one row, and channels-last if the sequence is."""
    return sequence.mT.unsqueeze(1).permute(0, 3, 1, 2)


def _pair(first: int, second: Sizes) -> tuple[int, int]:
    return first, second[0] if isinstance(second, Sequence) else second


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """PyTorch's own would first make the input planar."""
    paddings = padding if isinstance(padding, str) else _pair(0, padding)
    strides, dilations = _pair(1, stride), _pair(1, dilation)
    image = F.conv2d(
        _as_image(input), weight[:, :, None], bias, strides, paddings, dilations, groups
    )
    return image.squeeze(2)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    steps = _pair(1, stride), _pair(0, padding), _pair(0, output_padding)
    image = F.conv_transpose2d(
        _as_image(input), weight[:, :, None], bias, *steps, groups, _pair(1, dilation)
    )
    return image.squeeze(2)
