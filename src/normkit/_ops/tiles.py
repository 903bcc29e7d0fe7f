"""Group norm's statistics, gathered tile by tile."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from normkit._ops import checks
from normkit._ops.checks import ArraySpec, Refusal
from normkit._ops.moments import Moments, join
from normkit._ops.operator import Array


class GroupStatistics(NamedTuple):
    """Each sample's groups so far. `mean` and the biased `variance` are float64, `(N, groups)`."""

    size: int  # the values that a group has had
    mean: Array
    variance: Array


def extents(op: Moments, shape: Sequence[int]) -> tuple[tuple[int, int], int]:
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
    """`measured` has a tile's (mean, variance) on its last axis."""
    tile = GroupStatistics(size, measured[..., 0], measured[..., 1])
    if previous is None:
        return tile
    means, variances = stack([previous.mean, tile.mean]), stack([previous.variance, tile.variance])
    sizes = means * 0
    sizes[0], sizes[1] = previous.size, size
    return GroupStatistics(previous.size + size, *join(sizes, means, variances))
