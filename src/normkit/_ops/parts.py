"""Group norm's statistics, gathered from one part of an image after another."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

from normkit._core.arrays import ArrayT
from normkit._core.layout import CollapsedShape
from normkit._core.problem import Moments
from normkit._core.slots import ArraySpec, Specs
from normkit._ops import checks
from normkit._ops.checks import ArgumentError
from normkit._ops.group_norm import GroupNorm
from normkit._ops.moments import OverPositions, join
from normkit._ops.namespace import TensorT


class GroupStatistics(NamedTuple, Generic[ArrayT]):
    """The statistics so far. `mean` and the biased `variance` are float64, and `(N, groups)`."""

    size: int  # Each group has had this many values.
    mean: ArrayT
    variance: ArrayT


@dataclass(frozen=True)
class GroupNormOfPart(GroupNorm):
    """A part's statistics must be moments, which can be joined, even if it has no positions."""

    def reduction(self, arrays: Specs, collapsed: CollapsedShape) -> Moments:
        return self.moments(collapsed)


class Extents(NamedTuple):
    shape: tuple[int, int]  # A part's means are (samples or 1, groups).
    size: int  # Each is the mean of this many values.


def extents(op: OverPositions, shape: Sequence[int]) -> Extents:
    axis = op.channel_axis
    samples, channels = shape[0], shape[axis]
    groups = op.group_count(channels) if channels else 0
    positions = math.prod(shape[1:axis]) * math.prod(shape[axis + 1 :])
    size = positions * channels // max(groups, 1)
    return Extents((1, groups), size * samples) if op.pooled else Extents((samples, groups), size)


def check(
    name: str,
    statistics: object,
    x: ArraySpec,
    shape: tuple[int, int],
    describe: Callable[[str, ArrayT], ArraySpec | None],
) -> None:
    """Requires that the user's statistics have this shape, and are on the input's device."""
    if not isinstance(statistics, GroupStatistics):
        found = f"is a {type(statistics).__name__}"
        raise ArgumentError(name, found, "the result of group_statistics", wrong_type=True)
    checks.integer(f"{name}.size", statistics.size, minimum=0)
    for field in "mean", "variance":
        spec = describe(f"{name}.{field}", getattr(statistics, field))
        checks.beside(f"{name}.{field}", checks.float_array(f"{name}.{field}", spec), x, shape)


def extend(
    previous: GroupStatistics[TensorT] | None,
    size: int,
    measured: TensorT,
    stack: Callable[[list[TensorT]], TensorT],
) -> GroupStatistics[TensorT]:
    """Adds one more part, whose (mean, variance) lie on the last axis of `measured`."""
    part = GroupStatistics(size, mean=measured[..., 0], variance=measured[..., 1])
    if previous is None:
        return part
    means = stack([previous.mean, part.mean])
    variances = stack([previous.variance, part.variance])
    sizes = means * 0
    sizes[0], sizes[1] = previous.size, size
    mean, variance = join(sizes, means, variances)
    return GroupStatistics(previous.size + size, mean, variance)
