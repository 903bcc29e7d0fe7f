"""A convolution whose weight oneDNN has packed once, with a shortcut and an activation after it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normkit.torch import _private

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank
_BYTES_PER_THREAD = 2**21  # about a core's own cache


class Geometry(NamedTuple):
    padding: Sequence[int]
    stride: Sequence[int]
    dilation: Sequence[int]
    groups: int


class Activation(NamedTuple):
    """In oneDNN's terms."""

    name: str = "none"
    numbers: Sequence[float] = ()
    algorithm: str = ""


class Packed(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype
    layout: torch.memory_format
    settings: tuple[object, ...]  # the operator's last arguments


Layer = tuple[Packed] | tuple[Packed, Tensor]
"""A convolution, and any shortcut."""


def is_available(dtype: torch.dtype) -> bool:
    if not (_private.onednn.is_complete and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or _private.onednn.computes_in(dtype)


def pack(
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    activation: Activation,
    has_shortcut: bool,
    input_shape: Sequence[int],
) -> Packed:
    """For inputs of about this shape. With others, oneDNN may reorder the weight in each call."""
    packed = _private.onednn.pack(weight.contiguous(), *geometry, input_shape)
    after: tuple[object, ...] = activation
    if has_shortcut:
        after = "add", None, None if activation.name == "none" else activation.name, (), None
    bias = None if bias is None else bias.clone(memory_format=torch.contiguous_format)
    return Packed(packed, bias, weight.dtype, _CHANNELS_LAST[weight.ndim], (*geometry, *after))


def packed_convolution(x: Tensor, packed: Packed, shortcut: Tensor | None = None) -> Tensor:
    """It takes any layout, and returns new channels-last memory."""
    weight, bias, dtype, _, settings = packed
    if x.dtype != dtype:  # Autocast does not know the operator.
        x = x.to(dtype)
    if shortcut is None:
        return _private.onednn.convolve(x, weight, bias, *settings)
    return _private.onednn.convolve_and_add(x, shortcut, weight, bias, *settings)


def packed_convolution_into(x: Tensor, packed: Packed, shortcut: Tensor) -> Tensor:
    """It may write over the shortcut."""
    weight, bias, dtype, layout, settings = packed
    if x.dtype == dtype and _is_only_in(x, layout) and _is_only_in(shortcut, layout):
        return _private.onednn.convolve_into(shortcut, x, weight, bias, *settings)
    return packed_convolution(x, packed, shortcut)


def packed_block(x: Tensor, layers: Sequence[Layer], growth: float) -> Tensor:
    """Convolutions in a row, whose largest result is about `growth` times as large as x."""
    count, (first, *_) = len(x), layers[0]
    sample_bytes = growth * x.numel() / count * first.dtype.itemsize
    step = max(1, int(_BYTES_PER_THREAD * torch.get_num_threads() / sample_bytes))
    if step >= count:
        return _on_samples(x, layers, None)
    parts = [_on_samples(x, layers, slice(start, start + step)) for start in range(0, count, step)]
    shape = count, *parts[0].shape[1:]
    y = torch.empty(shape, dtype=first.dtype, device=x.device, memory_format=first.layout)
    for whole, part in zip(y.split(step), parts, strict=True):
        whole.copy_(part)
    return y


def _on_samples(x: Tensor, layers: Sequence[Layer], samples: slice | None) -> Tensor:
    y = x if samples is None else x[samples]
    for packed, *shortcut in layers:
        y = packed_convolution(y, packed, *(s if samples is None else s[samples] for s in shortcut))
    return y


def _is_only_in(tensor: Tensor, layout: torch.memory_format) -> bool:
    """With a tensor that could be planar, the operator takes a way that fails in 16 bits."""
    return tensor.is_contiguous(memory_format=layout) and not tensor.is_contiguous()
