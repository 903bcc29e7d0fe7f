"""The mean and variance of each channel of a tile, without cancellation."""

import math

from normkit._cpu.simd.job import Job, Pointer, inline
from normkit._cpu.simd.operands import PerChannel, Tile
from normkit._cpu.simd.sweeps import summed
from normkit._cpu.simd.vector import Vector

# Subtracting the mean's share from the sum of squares may cancel three bits, and no more.
_MOST_CANCELLED = 7 / 8
# From zero, to within rounding of the mean, to exactly the value of a constant channel.
_MOST_PASSES = 3


@summed
def _deviations(job: Job, x: Vector, center: Vector) -> tuple[Vector, Vector]:
    deviation = x - center
    return deviation, deviation * deviation


@inline
def measure(job: Job, tile: Tile, means: Pointer, squares: Pointer) -> None:
    """Write each channel's mean and its sum of squared deviations from that mean.

    One pass around zero is enough for most activations. Where it would cancel, the tile, now in
    cache, is summed again around the mean just found.
    """
    channels, count = (tile.rows, tile.width) if job.planar else (tile.width, tile.rows)
    share = 1 / count
    center = job.center
    for c in range(channels):
        center[c] = 0.0
    for attempt in range(1, _MOST_PASSES + 1):
        sums = PerChannel(means), PerChannel(squares)
        _deviations(job, tile, sums, (job.x, PerChannel(center)))
        accurate = True
        for c in range(channels):
            cancelled = means[c] * means[c] * share
            accurate &= (cancelled <= _MOST_CANCELLED * squares[c]) & (squares[c] < math.inf)
        if accurate or attempt == _MOST_PASSES:
            break
        for c in range(channels):
            center[c] += means[c] * share
    for c in range(channels):
        squares[c] -= means[c] * means[c] * share
        means[c] = center[c] + means[c] * share
