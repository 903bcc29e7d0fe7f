"""Group norm's statistics, gathered from one part of an image after another."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from normkit._core.layout import Fold
from normkit._core.problem import Moments
from normkit._core.slots import Array, ArraySpec, Specs
from normkit._ops import checks
from normkit._ops.checks import Refusal
from normkit._ops.group_norm import GroupNorm
from normkit._ops.moments import OverPositions, join


class GroupStatistics(NamedTuple):
    """Each sample's groups so far. `mean` and the biased `variance` are float64, `(N, groups)`."""

    size: int  # the values that a group has had
    mean: Array
    variance: Array


@dataclass(frozen=True)
class GroupNormOfPart(GroupNorm):
    """A part's statistics must be moments, which can be joined, even if it has no positions."""

    def reduction(self, arrays: Specs, fold: Fold) -> Moments:
        return self.moments(fold)


def extents(op: OverPositions, shape: Sequence[int]) -> tuple[tuple[int, int], int]:
    """The shape of a part's means, and the number of values behind each."""
    channels, axis = shape[op.channel_axis], op.channel_axis
    groups = op.group_count(channels) if channels else 0
    count = math.prod(shape[1:axis]) * math.prod(shape[axis + 1 :]) * channels // max(groups, 1)
    return ((1, groups), count * shape[0]) if op.pooled else ((shape[0], groups), count)


def check(
    name: str, statistics: Any, x: Any, shape: tuple[int, int], describe: Callable[..., Any]
) -> None:
    if not isinstance(statistics, GroupStatistics):
        found = f"is a {type(statistics).__name__}"
        raise Refusal(name, found, "the result of group_statistics", wrong_type=True)
    checks.integer(f"{name}.size", statistics.size, minimum=0)
    for field in "mean", "variance":
        spec: ArraySpec | None = describe(f"{name}.{field}", getattr(statistics, field))
        checks.beside(f"{name}.{field}", checks.float_array(f"{name}.{field}", spec), x, shape)


def extend(
    previous: GroupStatistics | None, size: int, measured: Array, stack: Callable[..., Array]
) -> GroupStatistics:
    """`measured` has a part's (mean, variance) on its last axis."""
    part = GroupStatistics(size, measured[..., 0], measured[..., 1])
    if previous is None:
        return part
    means, variances = stack([previous.mean, part.mean]), stack([previous.variance, part.variance])
    sizes = means * 0
    sizes[0], sizes[1] = previous.size, size
    return GroupStatistics(previous.size + size, *join(sizes, means, variances))
