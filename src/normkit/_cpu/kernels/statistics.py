"""The means and variances along one side of a tile, without cancellation."""

import math

from normkit._core import chain
from normkit._cpu.control.inlining import inline, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept
from normkit._cpu.kernels.blocks import Block
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile

# Subtracting the mean's share from the sum of squares may cancel one bit, and no more.
_MOST_CANCELLED = 1 / 2
# From zero, to within rounding of the mean, to exactly the value of a constant channel.
_MOST_PASSES = 3


@swept(tiny="tiny_cells")
def deviations(job: Job, at: At) -> Outputs:
    """Of the input after `job.early`, the steps on its elements. `job.staging` gets that."""
    if not job.measures:
        return {}
    h = chain.forward(functions, job.early, at.x, at.read)
    staged = {job.staging: h} if job.early else {}
    if not job.centered:
        return staged | {"squares": h * h}
    deviation = h - at.center
    return staged | {"means": deviation, "squares": deviation * deviation}


@inline
def measure(
    job: Job, tile: Tile, block: Block, means: Pointer, squares: Pointer, cells: int, count: int
) -> None:
    """Write the mean and the sum of squared deviations of `cells` sets of `count` values.

    One pass around zero is enough for most activations. Where it would cancel, the tile, now
    in cache, is summed again around the mean just found.
    """
    share, center = 1 / most(count, 1), job.center
    for c in range(cells):
        center[c] = 0.0
    for _ in range(_MOST_PASSES):
        deviations(job, tile, block)
        if not job.centered:
            return
        accurate = True
        for c in range(cells):
            total, square = means[c], squares[c]
            cancelled = total * total * share
            accurate &= (cancelled <= _MOST_CANCELLED * square) & (square < math.inf)
            squares[c], means[c] = square - cancelled, center[c] + total * share
            center[c] = means[c]
        if accurate:
            return
