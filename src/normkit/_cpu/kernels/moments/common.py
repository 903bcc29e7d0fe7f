"""Handles what both passes need: padding, and the coefficients that turn h into z."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from normkit._core import expression
from normkit._core.expression import Expression
from normkit._core.hoisting import Hoisted
from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept, tabulated
from normkit._cpu.kernels.blocks import Block, row_of
from normkit._cpu.kernels.float_range import has_extreme_coefficients
from normkit._cpu.run import COMPUTE, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.operands import SINGLE, View
from normkit._cpu.simd.vector import Vector, where


class Settings(NamedTuple):
    eps: float
    # The remaining fields serve a pipeline, whose groups have a sum for each channel and sample.
    share: float  # 1 / the values in a group
    partial_count: int  # A group has this many sums.
    partial_step: int  # They lie this far apart.


class Constants(NamedTuple):
    reduces: bool  # A run that does not reduce is given its statistics.
    h: Expression
    hoisted: Hoisted
    repeats: bool  # If this is true, a group's channels are the columns of one parameter.
    has_groups: bool  # A group has several channels. A pipeline's block is then one group.
    padded: tuple[str, ...]  # These arrays get zeros past `lengths`.
    square_side: int
    """This is 0 unless x is channels-last, and the result and its gradient are planar. They are
    then transposed in squares of this side: the result from a table, and dy into dx's place."""


PER_CHANNEL = Table(CHANNELS, "band_length")
COEFFICIENT = Table(CHANNELS, "band_length", COMPUTE)
TABLES = {
    "mean": PER_CHANNEL,
    "rstd": PER_CHANNEL,
    **dict.fromkeys(("center", "a", "b"), COEFFICIENT._replace(start="turn_index")),
    "is_extreme": COEFFICIENT,
}


def parameters(job: Job, at: At) -> dict[str, Callable[[], Vector]]:
    """Reads the operands of the factor and the addend, where a channel has several columns."""
    if not job.repeats:
        return {}
    names = expression.operands(job.hoisted.factor, job.hoisted.addend)
    views = [at.view(name)._replace(repeat="group_size") for name in names]
    return {view.name: functools.partial(at.__getitem__, view) for view in views}


def deviation(job: Job, at: At) -> Vector:
    return at.evaluate(job.h) - at.center


def z_at(job: Job, at: At) -> Vector:
    return deviation(job, at) * at.a + at.b


@tabulated
def coefficients(job: Job, at: At) -> Outputs:
    """Finds the coefficients in z = (h − center) · a + b.

    The center is the mean of h, rounded to the dtype of arithmetic. b takes up what that rounding
    leaves of the mean, and the table `mean` keeps it for the backward pass.
    """
    read = parameters(job, at)
    factor, addend = (
        at.evaluate(job.hoisted.factor, **read),
        at.evaluate(job.hoisted.addend, **read),
    )
    mean = at.mean - at.evaluate(job.hoisted.offset)
    center = functions.rounded(mean, job.compute)
    a = at.rstd * factor
    # Beside an infinite weight, the remainder's term would turn half of the infinities into NaN.
    b = addend - where(abs(a) < math.inf, (mean - center) * a, 0)
    is_extreme = where(has_extreme_coefficients(mean, at.rstd, factor), a.like(1.0), 0)
    return {"center": center, "a": a, "b": b, "mean": mean - center, "is_extreme": is_extreme}


MEAN = View("statistics", CHANNELS, "pair_index", member=0)
VARIANCE = MEAN._replace(member=1)


def of_group(job: Job, at: At, view: View) -> Vector:
    """Reads each channel's value in a pipeline, from a table with a value for each group."""
    return at[view._replace(along=SINGLE) if job.has_groups else view]


def sum_of_parts(at: At, table: str) -> Vector:
    """Adds up a table over each group's channels, or over the samples of a pool."""
    return at[at.view(table)._replace(window=("partial_step", "partial_count"))].sum()


def coefficients_from_statistics(job: Job, at: At) -> Outputs:
    """Does in a pipeline what `prepare_coefficients` does in control code."""
    rstd = functions.rsqrt(of_group(job, at, VARIANCE) + at.eps)
    found = coefficients.formula(job, at.given(mean=of_group(job, at, MEAN), rstd=rstd))
    at.out_of_range_if(found.pop("is_extreme") > 0)
    return found | {"rstd": rstd}


@swept()
def zero_padding(job: Job, at: At) -> Outputs:
    return dict.fromkeys(job.padded, 0.0)


@inline
def valid_positions(job: Job, sample: int, positions: int) -> int:
    """Returns how many of a sample's positions come before the padding."""
    if not job.lengths:
        return positions
    length = job.lengths[sample]
    return 0 if length < 0 else int(length) if length < positions else positions


@inline
def split_off_padding(job: Job, tile: Tile, block: Block, positions: int) -> tuple[Tile, Tile]:
    """Returns the tile's valid part, and its padding."""
    remaining = valid_positions(job, block.sample, positions) - block.first_position
    valid = least(most(remaining, 0), block.positions)
    rows, width, offset, stride = tile
    if job.planar:
        return Tile(rows, valid, offset, stride), Tile(rows, width - valid, offset + valid, stride)
    padding = Tile(rows - valid, width, offset + valid * stride, stride)
    return Tile(valid, width, offset, stride), padding


@inline
def spread_pairs(
    job: Job, block: Block, pairs: Pointer, firsts: Pointer, seconds: Pointer, takes_rstd: bool
) -> None:
    """Gives each channel its group's pair. With `takes_rstd`, a variance becomes rstd."""
    size, channels, eps = job.group_size, block.channels, job.eps
    if size == 1:  # LLVM can vectorize this simpler loop.
        for c in range(channels):
            firsts[c] = pairs[2 * c]
            seconds[c] = 1 / math.sqrt(pairs[2 * c + 1] + eps) if takes_rstd else pairs[2 * c + 1]
        return
    start = -(block.first_channel % size)
    while start < channels:
        first = pairs[0]
        second = 1 / math.sqrt(pairs[1] + eps) if takes_rstd else pairs[1]
        for c in range(most(start, 0), least(start + size, channels)):
            firsts[c] = first
            seconds[c] = second
        pairs = pairs + 2
        start += size


@inline
def prepare_coefficients(job: Job, block: Block) -> bool:
    """Fills the coefficients' tables, and returns whether any is beyond float32's range."""
    spread_pairs(job, block, job.statistics + block.pair_index, job.mean, job.rstd, True)
    coefficients(job, row_of(block.channels), block)
    is_extreme, found = job.is_extreme, False
    for c in range(block.channels):
        found |= is_extreme[c] != 0
    return found
