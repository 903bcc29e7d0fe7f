"""A convolution with weights that oneDNN has packed, and a shortcut and an activation after it."""

import ctypes
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit.torch import _private
from normkit.torch._kernels import screened
from normkit.torch._kernels.screened import Geometry

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_MOST_SIZES = 256  # A weight remembers which copy suits this many inputs.
_COMPARED_BYTES = 4096
# PyTorch's operators end in these arguments. Their activations lose NaNs, so none is asked for.
_ALONE, _WITH_SUM = ("none", (), ""), ("add", None, None, (), None)

InPlace = Callable[[Tensor], Tensor]
"""A function that changes its argument, and returns it."""


class Weight:
    """A convolution's weight, with one copy in each layout that its inputs have needed.

    oneDNN chooses a layout by the input's size and the thread count. Given any other, it reorders
    the weight in each call, and from one packed layout to another it does so very slowly.
    """

    def __init__(self, weight: Tensor, geometry: Geometry) -> None:
        self.geometry, self.dtype = geometry, weight.dtype
        self.settings = geometry.padding, geometry.stride, geometry.dilation, geometry.groups
        """This is the geometry again, as the arguments of oneDNN's operators."""
        self._latest = _planar_copy(weight)
        """The next copy is made from this one, so no planar weight is kept just for that."""
        self._copies: dict[bytes | None, Tensor] = {}
        self._by_size: dict[tuple[torch.Size, int], Tensor] = {}

    def for_input(self, x: Tensor) -> Tensor:
        """Returns a packed copy if oneDNN may run this call, and otherwise a planar one.

        Dynamo's guards cover none of the conditions.
        """
        if not torch.backends.mkldnn.enabled or _private.has_tangents((x, self._latest)):
            return self._planar()
        size = x.shape, torch.get_num_threads()
        weight = self._by_size.get(size)
        if weight is None:
            if len(self._by_size) >= _MOST_SIZES:
                self._by_size.clear()
            is_screened = screened.covers(self.geometry, x.shape)
            weight = self._by_size[size] = self._packed(x.shape) if is_screened else self._planar()
        return weight

    def _packed(self, input_shape: torch.Size) -> Tensor:
        weight = _private.onednn.pack(self._unpacked(), *self.settings, input_shape)
        return self._keep(_layout_of(weight), weight)

    def _planar(self) -> Tensor:
        weight = self._copies.get(None)
        return self._keep(None, _planar_copy(self._unpacked())) if weight is None else weight

    def _unpacked(self) -> Tensor:
        return self._latest.to_dense().reshape(self.geometry.weight)

    def _keep(self, layout: bytes | None, weight: Tensor) -> Tensor:
        """Returns the first copy that any thread has made in this layout."""
        self._latest = kept = self._copies.setdefault(layout, weight)
        return kept


def _layout_of(packed: Tensor) -> bytes:
    """Returns bytes from all over a packed weight, which tell its layouts apart.

    oneDNN's descriptors cannot, since they are serialized with uninitialized padding. A mistake
    here would cost a reorder, and change no result.
    """
    count = _private.onednn.bytes_in(packed)
    memory = (ctypes.c_char * count).from_address(_private.onednn.address_of(packed))
    return bytes(memoryview(memory)[:: count // _COMPARED_BYTES | 1])


def _planar_copy(tensor: Tensor) -> Tensor:
    """Only a copy settles the strides of axes of size 1."""
    return tensor.clone(memory_format=torch.contiguous_format)


class Packed(NamedTuple):
    """A convolution with all that it needs but its input and its shortcut."""

    weight: Weight
    bias: Tensor | None
    unfolded: InPlace | None
    """These steps run before the shortcut, if the weight could not take them in."""
    activation: InPlace | None


def is_available(dtype: torch.dtype) -> bool:
    is_on = _private.onednn.is_complete and bool(torch.backends.mkldnn.enabled)
    return is_on and screened.covers_processor(dtype) and _private.onednn.computes_in(dtype)


def pack(
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    unfolded: InPlace | None = None,
    activation: InPlace | None = None,
) -> Packed:
    """Copies the weight and the bias. The weight is packed once an input shows which layout."""
    bias = None if bias is None else _planar_copy(bias)
    return Packed(Weight(weight, geometry), bias, unfolded, activation)


def packed_convolution(x: Tensor, packed: Packed, shortcut: Tensor | None = None) -> Tensor:
    """Convolves x in any layout. The result is new memory, and channels-last if oneDNN ran."""
    copies, bias, unfolded, activation = packed
    weight, settings = copies.for_input(x), copies.settings
    if x.dtype != copies.dtype:  # Autocast does not know the operator.
        x = x.to(copies.dtype)
    if not weight.is_mkldnn:
        padding, stride, dilation, groups = settings
        convolve = F.conv2d if x.ndim == 4 else F.conv3d
        y = convolve(_planar_copy(x), weight, bias, stride, padding, dilation, groups)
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
    copies, bias, _, activation = packed
    weight, settings = copies.for_input(x), copies.settings
    if not (weight.is_mkldnn and _adds_in_onednn(x, packed, shortcut)):
        return packed_convolution(x, packed, shortcut)
    y = _private.onednn.convolve_into(shortcut, x, weight, bias, *settings, *_WITH_SUM)
    return y if activation is None else activation(y)


def _adds_in_onednn(x: Tensor, packed: Packed, shortcut: Tensor) -> bool:
    """Returns whether oneDNN may add the shortcut itself.

    With groups, or with a tensor that could be planar, its operator can fail in 16 bits.
    """
    is_plain = packed.weight.geometry.groups == 1 and packed.unfolded is None
    return is_plain and x.dtype == shortcut.dtype and all(map(_is_only_last, (x, shortcut)))


def _is_only_last(tensor: Tensor) -> bool:
    is_last = tensor.is_contiguous(memory_format=_CHANNELS_LAST[tensor.ndim])
    return is_last and not tensor.is_contiguous()
