"""What layer norm, RMS norm and `normalize` share: statistics for each position."""

import math
from abc import abstractmethod
from collections.abc import Sequence

from normkit._core.layout import Fold, Order, Shape
from normkit._core.slots import CELLS, CHANNELS, ELEMENTS, Array, Arrays, Specs
from normkit._ops import checks
from normkit._ops.chained import Chained


class OverChannels(Chained):
    @abstractmethod
    def axes(self, rank: int) -> list[int]:
        """Those that are reduced, rising. To the kernels they are the channels."""

    def shapes(self, role: str, x: Shape) -> Sequence[Shape]:
        axes = self.axes(len(x))
        sizes = tuple(x[axis] for axis in axes)
        if role == CHANNELS:
            return [sizes]
        kept = tuple(size if a in (0, *axes) else 1 for a, size in enumerate(x))
        return [x] if 0 in axes else [(x[0], *sizes), kept, x]

    def role(self, name: str, arrays: Arrays) -> str:
        role = self.slots[name].role
        has_elements = role == CELLS and checks.matches(arrays[name].shape, arrays["x"].shape)
        return ELEMENTS if has_elements else role

    def broadcast(self, role: str, array: Array, rank: int) -> Array:
        if array.ndim == rank:
            return array
        shape, kept = [1] * rank, [0] * (role == CELLS) + self.axes(rank)
        for axis, size in zip(kept, array.shape, strict=True):
            shape[axis] = size
        return array.reshape(shape)

    def fold(self, arrays: Specs, order: Order) -> Fold | None:
        shape = arrays["x"].shape
        axes = [axis for axis in self.axes(len(shape)) if shape[axis] != 1]
        moving = [axis for axis in order if shape[axis] != 1]
        first = moving.index(axes[0]) if axes else len(moving)
        if moving[first : first + len(axes)] != axes:
            return None
        before, within, after = (
            math.prod([shape[axis] for axis in part])
            for part in (moving[:first], axes, moving[first + len(axes) :])
        )
        if all(self.role(name, arrays) != CELLS for name in arrays):
            return Fold(before, 1, within, after) if after != 1 else Fold(1, before, within, 1)
        # Each sample has coefficients of its own, so it must be one run of memory.
        if shape[0] != 1 and moving[0] != 0:
            return None
        if after != 1:
            return Fold(before, 1, within, after) if before == shape[0] else None
        return Fold(shape[0], before // shape[0] if shape[0] != 0 else 0, within, 1)

    def readable_order(self, shape: Shape) -> Order:
        axes = self.axes(len(shape))
        return (*(axis for axis in range(len(shape)) if axis not in axes), *axes)
