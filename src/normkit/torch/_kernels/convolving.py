"""A graph calls these functions for the convolutions within a channels-last region."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.torch._kernels import screened
from normkit.torch._kernels.screened import Sizes


def with_planar_gradient(input: Tensor) -> Tensor:
    """Returns a view of a contiguous weight, through which its gradient stays contiguous."""
    return input.reshape(-1).view(input.shape) if input.requires_grad else input


def as_image(sequence: Tensor) -> Tensor:
    """Returns an image of one row, which is channels-last if the sequence is."""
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
    """Convolves a sequence as an image, since PyTorch's `conv1d` would first make it planar."""
    paddings = padding if isinstance(padding, str) else _pair(0, padding)
    strides, dilations = _pair(1, stride), _pair(1, dilation)
    image = F.conv2d(
        as_image(input), weight[:, :, None], bias, strides, paddings, dilations, groups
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
        as_image(input), weight[:, :, None], bias, *steps, groups, _pair(1, dilation)
    )
    return image.squeeze(2)


CONVOLUTIONS: dict[str, Callable[..., Tensor]] = {
    "conv1d": conv1d,
    "conv2d": F.conv2d,
    "conv3d": F.conv3d,
    "conv_transpose1d": conv_transpose1d,
    "conv_transpose2d": F.conv_transpose2d,
    "conv_transpose3d": F.conv_transpose3d,
}
"""This maps each of PyTorch's names to a function that keeps an input channels-last."""


def convolve_if_screened(name: str, input: Tensor, weight: Tensor, **given: Any) -> Tensor:
    """Convolves an input of dynamic size, and makes it planar unless that size is screened."""
    steps = given["stride"], given["padding"], given["dilation"]
    geometry = screened.geometry_of(weight.shape, given["groups"], "transpose" in name, *steps)
    if geometry is not None and screened.covers(geometry, input.shape):
        return CONVOLUTIONS[name](input, weight, **given)
    return getattr(F, name)(input.clone(memory_format=torch.contiguous_format), weight, **given)
