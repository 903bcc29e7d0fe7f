"""A convolution whose weight oneDNN has packed once, with a shortcut and an activation after it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.torch import _private
from normkit.torch._kernels import screened
from normkit.torch._kernels.screened import Geometry

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# PyTorch's operators end in these arguments. Their activations lose NaNs, so none is asked for.
_ALONE, _WITH_SUM = ("none", (), ""), ("add", None, None, (), None)

InPlace = Callable[[Tensor], Tensor]
"""A function that changes its argument, and returns it."""


class Packed(NamedTuple):
    """A convolution with all that it needs but its input and its shortcut."""

    weight: Tensor
    bias: Tensor | None
    geometry: Geometry
    unfolded: InPlace | None
    """These steps run before the shortcut, if the weight could not take them in."""
    activation: InPlace | None
    settings: tuple[object, ...]
    """This is the geometry again, as the arguments of oneDNN's operators."""


def is_available(dtype: torch.dtype) -> bool:
    is_on = _private.onednn.is_complete and bool(torch.backends.mkldnn.enabled)
    return is_on and screened.covers_processor(dtype) and _private.onednn.computes_in(dtype)


def pack(
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    input_shape: Sequence[int],
    unfolded: InPlace | None = None,
    activation: InPlace | None = None,
) -> Packed:
    """Packs the weight for inputs of about this shape. For others, oneDNN may reorder it."""
    settings = geometry.padding, geometry.stride, geometry.dilation, geometry.groups
    if not _private.is_dual(weight):  # A packed tensor cannot carry a tangent.
        weight = _private.onednn.pack(weight.contiguous(), *settings, input_shape)
    bias = None if bias is None else bias.clone(memory_format=torch.contiguous_format)
    return Packed(weight, bias, geometry, unfolded, activation, settings)


def packed_convolution(x: Tensor, packed: Packed, shortcut: Tensor | None = None) -> Tensor:
    """Convolves x in any layout. The result is new memory, and channels-last if oneDNN ran."""
    weight, bias, _, unfolded, activation, settings = packed
    if x.dtype != weight.dtype:  # Autocast does not know the operator.
        x = x.to(weight.dtype)
    if not _takes_onednn(x, packed):
        y = _planar_convolution(x, packed)
    elif shortcut is not None and _adds_in_onednn(x, packed, shortcut):
        y = _private.onednn.convolve_and_add(x, shortcut, weight, bias, *settings, *_WITH_SUM)
        shortcut = None
    else:
        y = _private.onednn.convolve(x, weight, bias, *settings, *_ALONE)
    if unfolded is not None:
        y = unfolded(y)
    if shortcut is not None:
        y = y.add_(shortcut)
    return y if activation is None else activation(y)


def packed_convolution_into(x: Tensor, packed: Packed, shortcut: Tensor) -> Tensor:
    """Computes what `packed_convolution` does, but may write the result over the shortcut."""
    weight, bias, _, _, activation, settings = packed
    if not (_takes_onednn(x, packed) and _adds_in_onednn(x, packed, shortcut)):
        return packed_convolution(x, packed, shortcut)
    y = _private.onednn.convolve_into(shortcut, x, weight, bias, *settings, *_WITH_SUM)
    return y if activation is None else activation(y)


def _takes_onednn(x: Tensor, packed: Packed) -> bool:
    """Returns whether oneDNN may run this call. Dynamo's guards cover none of the conditions."""
    return (
        bool(torch.backends.mkldnn.enabled)
        and not _private.has_tangents([x, packed.weight])
        and screened.covers(packed.geometry, x.shape)
    )


def _adds_in_onednn(x: Tensor, packed: Packed, shortcut: Tensor) -> bool:
    """Returns whether oneDNN may add the shortcut itself.

    With groups, or with a tensor that could be planar, its operator can fail in 16 bits.
    """
    is_plain = packed.geometry.groups == 1 and packed.unfolded is None
    return is_plain and x.dtype == shortcut.dtype and all(map(_is_only_last, (x, shortcut)))


def _is_only_last(tensor: Tensor) -> bool:
    is_last = tensor.is_contiguous(memory_format=_CHANNELS_LAST[tensor.ndim])
    return is_last and not tensor.is_contiguous()


def _planar_convolution(x: Tensor, packed: Packed) -> Tensor:
    """Runs PyTorch's usual convolution. Only a copy settles the strides of axes of size 1."""
    geometry, convolve = packed.geometry, F.conv2d if x.ndim == 4 else F.conv3d
    weight = packed.weight.to_dense().reshape(geometry.weight)
    x, weight = (each.clone(memory_format=torch.contiguous_format) for each in (x, weight))
    return convolve(
        x,
        weight,
        packed.bias,
        geometry.stride,
        geometry.padding,
        geometry.dilation,
        geometry.groups,
    )
