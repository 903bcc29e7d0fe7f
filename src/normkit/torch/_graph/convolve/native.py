"""PyTorch's own products, for those of a layer's three in which the kernel would be slower."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._core import layout
from normkit._core.convolution import LayerKind
from normkit._core.layout import Shape
from normkit._ops.convolution import Convolution
from normkit.torch._kernels import screened
from normkit.torch._kernels.convolving import as_image
from normkit.torch._kernels.relayout import relayout

# Channels-last, oneDNN reorders the weight once more, and the input and the result not at all.
# So that layout pays if those have more than this many elements for each weight.
_PER_WEIGHT = 2


class NativeProducts:
    """Convolves inputs of one shape. A sequence becomes an image, which can be channels-last."""

    def __init__(self, op: Convolution, x: Shape, weight: Shape, y: Shape) -> None:
        is_transposed, self._is_sequence = op.kind is LayerKind.TRANSPOSED, len(x) == 3
        padding = [front if is_transposed else min(front, back) for front, back in op.padding]
        output_padding = [front - back if is_transposed else 0 for front, back in op.padding]
        self._zeros = [
            (0, 0) if is_transposed else (front - both, back - both)
            for (front, back), both in zip(op.padding, padding, strict=True)
        ]
        """These are added to the input, since PyTorch pads both sides equally."""
        self._sizes = x[2:]
        self._padded = *x[:2], *(n + sum(z) for n, z in zip(x[2:], self._zeros, strict=True))
        geometry = screened.geometry_of(weight, 1, is_transposed, op.stride, padding, op.dilation)
        assert geometry is not None
        is_screened = screened.covers(geometry, self._padded)
        is_safe = is_screened and screened.covers_processor(torch.float32)
        is_last_quicker = math.prod(x) + math.prod(y) > _PER_WEIGHT * math.prod(weight)
        last, planar = layout.channels_last_order(len(x)), layout.contiguous_order(x)
        self._is_last = is_safe and is_last_quicker
        self._order = last if self._is_last else planar
        ones, zeros = ([1], [0]) if self._is_sequence else ([], [])
        self._settings: tuple[Any, ...] = (
            [*ones, *op.stride],
            [*zeros, *padding],
            [*ones, *geometry.dilation],
            is_transposed,
            [*zeros, *output_padding],
            1,
        )

    def _as_given(self, tensor: Tensor) -> Tensor:
        tensor = relayout(tensor, self._order)
        if not self._is_sequence:
            return tensor
        return as_image(tensor) if self._is_last else tensor.unsqueeze(2)

    def _input(self, x: Tensor) -> Tensor:
        amounts = [amount for pair in reversed(self._zeros) for amount in pair]
        return self._as_given(F.pad(x, amounts) if any(amounts) else x)

    def _weight(self, weight: Tensor) -> Tensor:
        planar = relayout(weight, layout.contiguous_order(weight.shape))
        return planar.unsqueeze(2) if self._is_sequence else planar

    def _as_returned(self, tensor: Tensor) -> Tensor:
        return tensor.squeeze(2) if self._is_sequence else tensor

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.ops.aten.convolution(self._input(x), self._weight(weight), bias, *self._settings)
        return self._as_returned(y)

    def backward(
        self, dy: Tensor, x: Tensor | None, weight: Tensor, needs_dx: bool
    ) -> dict[str, Tensor]:
        """Returns the gradient of "weight" if x is given, and that of "x" if it is needed."""
        if x is None:  # Only the shape and the layout are read.
            empty = torch.empty_permuted(self._padded, self._order, dtype=dy.dtype, device="cpu")
            given = self._as_given(empty)
        else:
            given = self._input(x)
        wanted = [needs_dx, x is not None, False]
        dx, dweight, _ = torch.ops.aten.convolution_backward(
            self._as_given(dy), given, self._weight(weight), None, *self._settings, wanted
        )
        found = {} if x is None else {"weight": self._as_returned(dweight)}
        if needs_dx:
            inside = [slice(z[0], z[0] + n) for n, z in zip(self._sizes, self._zeros, strict=True)]
            found["x"] = self._as_returned(dx)[:, :, *inside]
        return found
