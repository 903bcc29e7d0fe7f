"""The means and variances along one side of a tile, without cancellation."""

import math
from typing import Any

from normkit._cpu.simd.inlining import inline
from normkit._cpu.simd.job import Job, Pointer
from normkit._cpu.simd.operands import PerChannel, PerPosition, Tile
from normkit._cpu.simd.sweeps import summed
from normkit._cpu.simd.vector import Vector

# Subtracting the mean's share from the sum of squares may cancel three bits, and no more.
_MOST_CANCELLED = 7 / 8
# From zero, to within rounding of the mean, to exactly the value of a constant channel.
_MOST_PASSES = 3


@summed
def _deviations(job: Job, x: Vector, center: Vector) -> tuple[Vector, Vector]:
    if not job.centered:
        return x.like(0.0), x * x
    deviation = x - center
    return deviation, deviation * deviation


def _measuring(per: Any) -> Any:
    @inline
    def measure(
        job: Job, tile: Tile, x: Pointer, means: Pointer, squares: Pointer, cells: int, count: int
    ) -> None:
        """Write the mean and the sum of squared deviations of `cells` sets of `count` values.

        One pass around zero is enough for most activations. Where it would cancel, the tile, now
        in cache, is summed again around the mean just found.
        """
        share = 1 / max(count, 1)
        center = job.center
        for c in range(cells):
            center[c] = 0.0
        for attempt in range(1, _MOST_PASSES + 1):
            _deviations(job, tile, (per(means), per(squares)), (x, per(center)))
            if not job.centered:
                return
            accurate = True
            for c in range(cells):
                cancelled = means[c] * means[c] * share
                accurate &= (cancelled <= _MOST_CANCELLED * squares[c]) & (squares[c] < math.inf)
            if accurate or attempt == _MOST_PASSES:
                break
            for c in range(cells):
                center[c] += means[c] * share
        for c in range(cells):
            squares[c] -= means[c] * means[c] * share
            means[c] = center[c] + means[c] * share

    return measure


measure_channels, measure_positions = _measuring(PerChannel), _measuring(PerPosition)
