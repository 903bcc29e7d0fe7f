"""Measures the means and variances along one side of a tile, without cancellation."""

import math
from typing import NamedTuple

from normkit._core.expression import Expression
from normkit._cpu.control.inlining import inline, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept
from normkit._cpu.kernels.blocks import Block
from normkit._cpu.layout import IN_FLOAT32
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.pipeline import MOST_PASSES
from normkit._cpu.simd.vector import Vector, where

# Subtracting the mean's share from the sum of squares may cancel one bit, and no more.
_MOST_CANCELLED = 1 / 2


class Measuring(NamedTuple):
    """The constants that are compiled into `deviations`."""

    centered: bool  # RMS norm is not centered: it takes the mean to be zero.
    tiny_runs: bool  # If this is true, the measured tile's rows are shorter than two registers.
    h: Expression
    staging: str = ""  # The array or table of this name, if any, keeps h for the next sweep.


def _sums(job: Job, at: At, around_center: bool) -> Outputs:
    if not job.reduces:
        return {job.staging: at.evaluate(job.h)} if job.staging else {}
    h = at.evaluate(job.h)
    staged = {job.staging: h} if job.staging else {}
    if not job.centered:
        return staged | {"squares": h * h}
    deviation = h - at.center if around_center else h
    return staged | {"means": deviation, "squares": deviation * deviation}


@swept(tiny="tiny_runs")
def deviations(job: Job, at: At) -> Outputs:
    """Sums h − center and its square, where h is the norm's input."""
    return _sums(job, at, around_center=True)


@swept()
def sums_around_zero(job: Job, at: At) -> Outputs:
    """Takes a pipeline's first sums, which need no center."""
    return _sums(job, at, around_center=False) if job.pipelined else {}


@inline
def measure(
    job: Job, tile: Tile, block: Block, means: Pointer, squares: Pointer, sets: int, count: int
) -> None:
    """Writes the mean and the sum of squared deviations of `sets` sets of `count` values.

    One pass around zero is enough for most activations. Where it would cancel, the tile, now
    in cache, is summed again around the mean just found.
    """
    share = 1 / most(count, 1)
    center = job.center
    for i in range(sets):
        center[i] = 0.0
    for _ in range(MOST_PASSES):
        deviations(job, tile, block)
        if not job.centered:
            return
        is_accurate = True
        for i in range(sets):  # LLVM can vectorize this loop with `&`, and not with `and`.
            square = squares[i]
            # An overflow must show as an infinite variance, where a NaN in the data gives NaN.
            total = 0.0 if (square == math.inf) & (job.attempt == IN_FLOAT32) else means[i]
            cancelled = total * total * share
            is_accurate &= (cancelled <= _MOST_CANCELLED * square) & (square < math.inf)
            squares[i] = 0.0 if square < cancelled else square - cancelled
            means[i] = center[i] + total * share
            center[i] = means[i]
        if is_accurate:
            return


def measured(job: Job, at: At, total: Vector, square: Vector) -> tuple[Vector, Vector]:
    """Does one pass of `measure` in a pipeline, given a set's sums around `at.center`."""
    if job.compute == "float32":
        total = where(square.equals(math.inf), 0, total)
    cancelled = total * total * at.share
    at.sum_again_if(~((cancelled <= _MOST_CANCELLED * square) & (square < math.inf)))
    # A rebuilt result starts from the stored mean, so nothing may use an unrounded one.
    mean = functions.barrier(where(at.earlier_passes > 0, at.center, 0) + total * at.share)
    return mean, where(square < cancelled, 0, square - cancelled)
