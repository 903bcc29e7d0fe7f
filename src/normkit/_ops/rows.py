"""What layer norm, RMS norm and `normalize` share: statistics for each position."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence

from normkit._core.arrays import Shaped
from normkit._core.layout import CollapsedShape, Order, Shape
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS, Specs
from normkit._ops import checks
from normkit._ops.chained import Chained
from normkit._ops.namespace import TensorT


class OverChannels(Chained):
    """A norm with statistics for each position, over some axes that count as its channels."""

    @abstractmethod
    def axes(self, rank: int) -> list[int]:
        """Those that are reduced, rising. To the kernels they are the channels."""

    def shapes(self, role: str, x: Shape) -> Sequence[Shape]:
        axes = self.axes(len(x))
        sizes = tuple(x[axis] for axis in axes)
        if role == CHANNELS:
            return [sizes]
        # A modulation is (N, *sizes), that with ones for the positions, or as large as the input.
        if 0 in axes:
            return [x]
        with_ones = tuple(size if a in (0, *axes) else 1 for a, size in enumerate(x))
        return [(x[0], *sizes), with_ones, x]

    def role(self, name: str, arrays: Mapping[str, Shaped]) -> str:
        role = self.slots[name].role
        if role == SAMPLE_CHANNELS and checks.matches(arrays[name].shape, arrays["x"].shape):
            return ELEMENTS
        return role

    def broadcast(self, role: str, array: TensorT, rank: int) -> TensorT:
        if array.ndim == rank:
            return array
        own_axes = [0, *self.axes(rank)] if role == SAMPLE_CHANNELS else self.axes(rank)
        shape = [1] * rank
        for axis, size in zip(own_axes, array.shape, strict=True):
            shape[axis] = size
        return array.reshape(shape)

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        shape = arrays["x"].shape
        axes = [axis for axis in self.axes(len(shape)) if shape[axis] != 1]
        moving = [axis for axis in order if shape[axis] != 1]
        first = moving.index(axes[0]) if axes else len(moving)
        end = first + len(axes)
        if moving[first:end] != axes:  # The reduced axes must be adjacent, and in order.
            return None
        before = math.prod([shape[axis] for axis in moving[:first]])
        channels = math.prod([shape[axis] for axis in axes])
        after = math.prod([shape[axis] for axis in moving[end:]])
        planar = CollapsedShape(batch=before, outer=1, channels=channels, inner=after)
        if not self.varies_by_sample(arrays):
            if after != 1:
                return planar
            return CollapsedShape(batch=1, outer=before, channels=channels, inner=1)
        # Each sample has coefficients of its own, so it must be one run of memory.
        samples = shape[0]
        if samples != 1 and moving[0] != 0:
            return None
        if after != 1:
            return planar if before == samples else None
        positions = before // samples if samples != 0 else 0
        return CollapsedShape(batch=samples, outer=positions, channels=channels, inner=1)

    def readable_order(self, shape: Shape) -> Order:
        axes = self.axes(len(shape))
        return (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
