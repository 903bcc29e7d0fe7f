"""Layer norm, RMS norm and `normalize` all have statistics for each position."""

import math

from normkit._core.layout import CollapsedShape, Order, Shape
from normkit._core.slots import ELEMENTS, SAMPLE_CHANNELS, Specs
from normkit._ops import roles
from normkit._ops.chained import Chained


class OverChannels(Chained):
    """The axes that such a norm reduces count as its channels."""

    def modulation_forms(self, x: Shape) -> list[tuple[Shape, str]]:
        axes = self.channel_axes(len(x))
        if 0 in axes:
            return [(x, ELEMENTS)]
        flat, with_ones = (x[0], *[x[a] for a in axes]), roles.shape_of(SAMPLE_CHANNELS, x, axes)
        return [(flat, SAMPLE_CHANNELS), (with_ones, SAMPLE_CHANNELS), (x, ELEMENTS)]

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        shape = arrays["x"].shape
        axes = [axis for axis in self.channel_axes(len(shape)) if shape[axis] != 1]
        moving = [axis for axis in order if shape[axis] != 1]
        first = moving.index(axes[0]) if axes else len(moving)
        end = first + len(axes)
        if moving[first:end] != axes:  # The reduced axes must be adjacent, and in order.
            return None
        before = math.prod([shape[axis] for axis in moving[:first]])
        channels = math.prod([shape[axis] for axis in axes])
        after = math.prod([shape[axis] for axis in moving[end:]])
        planar = CollapsedShape(batch=before, outer=1, channels=channels, inner=after)
        if not self.varies_by_sample:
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
        axes = self.channel_axes(len(shape))
        return (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
