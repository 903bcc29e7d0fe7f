"""Maps and sums: expressions without a norm. The `torch.compile` back end builds their calls."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from normkit._core.fusion import Fusion
from normkit._core.layout import CollapsedShape, Order, Shape
from normkit._core.problem import NoNorm
from normkit._core.slots import CHANNELS, POSITIONS, SAMPLE_CHANNELS, Specs
from normkit._ops import checks, roles
from normkit._ops.chained import Standardized
from normkit._ops.checks import ArgumentError
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.rows import OverChannels


@dataclass(frozen=True)
class Map(OverChannels):
    """Computes y = after(x, operands). Its channels are any adjacent axes that suit them."""

    axis: tuple[int, ...]

    name = "map"
    has_norm = False

    @classmethod
    def check_norm(cls, arrays: Specs, *, axis: Sequence[object]) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=1)
        if 0 in x.shape:
            raise ArgumentError("x", f"has shape {x.shape}", "at least one element")
        axes = tuple(checks.axis("axis", each, len(x.shape)) for each in axis)
        if any(each != axes[0] + index for index, each in enumerate(axes)):
            raise ArgumentError("axis", f"is {axes}", "adjacent axes, rising")
        return cls(axis=axes)

    def channel_axes(self, rank: int) -> list[int]:
        return list(self.axis)

    def collapse(self, arrays: Specs, order: Order) -> CollapsedShape | None:
        found = super().collapse(arrays, order)
        if found is None or found.channels != 1:
            return found
        # One channel is planar too, and then its rows are long.
        return found._replace(outer=1, inner=found.outer * found.inner)

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> NoNorm:
        return NoNorm()

    def standardize(
        self, xp: Namespace[TensorT], h: TensorT, arrays: Mapping[str, TensorT]
    ) -> Standardized[TensorT]:
        return Standardized(h, lambda g: g)  # No expression reads either.


@dataclass(frozen=True)
class Sum(Map):
    """Sums a map to one value for each channel, each sample and channel, or each position."""

    keeps: str = CHANNELS  # The result has this role, and the input's rank.

    name = "sum"
    offers_inplace = False

    @classmethod
    def check_norm(cls, arrays: Specs, *, axis: Sequence[object], keeps: object = CHANNELS) -> Self:
        role = checks.choice("keeps", keeps, (CHANNELS, SAMPLE_CHANNELS, POSITIONS))
        return dataclasses.replace(super().check_norm(arrays, axis=axis), keeps=role)

    @property
    def result_role(self) -> str:
        return self.keeps

    def result_shape(self, x: Shape) -> Shape:
        return roles.shape_of(self.keeps, x, self.axis)

    def formula(
        self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT], fusion: Fusion
    ) -> dict[str, TensorT]:
        terms = super().formula(xp, arrays, fusion)["y"]
        shape = self.result_shape(tuple(terms.shape))
        return {"y": xp.sum(terms, [axis for axis, size in enumerate(shape) if size == 1])}

    def upstream(self, xp: Namespace[TensorT], arrays: Mapping[str, TensorT]) -> TensorT:
        return xp.zeros_like(arrays["x"]) + arrays["dy"]
