"""Prepares the norms on either side of a convolution, and measures its result for the next one.

Moments pass from one convolution to the next by sample and channel, so that any grouping, and a
concatenation, can be merged from them.
"""

import math
from typing import NamedTuple

from normkit._core import moment_formulas
from normkit._core.convolution import AFTER
from normkit._core.hoisting import Hoisted
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels import tabulated
from normkit._cpu.kernels.convolution.strips import Site, first_tile, sample_of, steps_of
from normkit._cpu.kernels.convolution.transforms import Span
from normkit._cpu.kernels.moments.common import coefficients
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Frame, Tile, loop
from normkit._cpu.simd.generated import LANES, Generated, Place, zeros
from normkit._cpu.simd.operands import Variable
from normkit._cpu.simd.vector import F64, I64, Vector

# A result whose deviations are under this share of its size may vary by rounding alone.
_FLAT = 2e-5

_with_part = inline(moment_formulas.with_part)


class Settings(NamedTuple):
    group_size: int
    pool: int  # This many samples share their statistics.
    eps: float
    after_eps: float
    partial_pitch: int  # A row of `partials` has this many counts, then means, then variances.


class Constants(NamedTuple):
    normalizes: bool
    hoisted: Hoisted
    repeats: bool = False  # The formula `coefficients` asks for this.


@tabulated
def _read_running(job: Job, at: At) -> Outputs:
    if "running_mean" not in at:
        return {}
    return {"pool_mean": at.running_mean, "rstd": functions.rsqrt(at.running_var + at.eps)}


@tabulated
def _read_running_after(job: Job, at: At) -> Outputs:
    if AFTER + "running_var" not in at:
        return {}
    return {"after_rstd": functions.rsqrt(at[AFTER + "running_var"] + at.after_eps)}


@inline
def _merge_groups(job: Job, first_sample: int) -> None:
    """Fills the tables `pool_mean` and `rstd` from the sources' moments."""
    second_channels = job.channels - job.first_channels
    for group in steps_of(0, job.channels, job.group_size):
        mean, variance, count = 0.0, 0.0, 0
        for sample in range(first_sample, first_sample + job.pool):
            for c in range(group, group + job.group_size):
                pair = job.parts + 2 * (sample * job.first_channels + c)
                if c >= job.first_channels:
                    pair = job.parts1 + 2 * (sample * second_channels + c - job.first_channels)
                count += 1
                mean, variance = _with_part(mean, variance, pair[0], pair[1], 1 / count)
        rstd = 1 / math.sqrt(variance + job.eps)
        for c in range(group, group + job.group_size):
            job.pool_mean[c], job.rstd[c] = mean, rstd


@inline
def _site_of(job: Job, sample: int) -> Site:
    """Formulas on a sample's channels read no other field."""
    return Site(0, sample * job.channels, 0, 0, 0, 0, 0, 0)


@inline
def prepare(job: Job, task: int) -> None:
    """Finds the coefficients of one pool's samples. The first task also prepares `after`."""
    first = _site_of(job, 0)
    if task == 0:
        _read_running_after(job, Tile(1, job.out_channels, 0, 0), first)
    if not job.normalizes:
        return
    row = Tile(1, job.channels, 0, 0)
    _read_running(job, row, first)
    if job.parts:
        _merge_groups(job, task * job.pool)
    for sample in range(task * job.pool, (task + 1) * job.pool):
        for c in range(job.channels):  # The formula overwrites `mean`.
            job.mean[c] = job.pool_mean[c]
        coefficients(job, row, _site_of(job, sample))
        for c in range(job.channels):
            if job.is_extreme[c] != 0:
                job.out_of_range[0] = 1.0


@inline
def partial_start(job: Job, tile_cell: int, plane_cell: int, sample: int) -> int:
    """Neither the cell nor the sample ever falls from tile to tile, so their sum names a pair."""
    return ((tile_cell + sample) * job.plane_cells + plane_cell) * 3 * job.partial_pitch


@inline
def clear_partials(job: Job, tile_cell: int, plane_cell: int, first: int, end: int) -> None:
    """Empties a cell's partial moments, for the output channels from `first` to `end`."""
    last_sample = sample_of(job, first_tile(job, tile_cell + 1) - 1)
    for sample in range(sample_of(job, first_tile(job, tile_cell)), last_sample + 1):
        for kind in range(3):
            start = partial_start(job, tile_cell, plane_cell, sample) + kind * job.partial_pitch
            for c in range(first, end):
                job.partials[start + c] = 0.0


def _add_pixels(frame: Frame, band: int) -> None:
    """Merges the pixels of `finished` into a row of `partials`.

    They are summed in float64, around the first of them, so that a large mean costs no digits.
    """
    builder, count = frame.builder, frame.value("length")
    lanes = 2 * LANES if band % (2 * LANES) == 0 else LANES
    pixels = Vector.broadcast(builder, builder.sitofp(count, F64), lanes)
    with loop(builder, I64(0), frame.value("width"), lanes) as channel:
        source = Place.of(frame, "finished").plus(channel)
        anchor = source.load(lanes).to_float(F64)
        distances, squares = (Variable(zeros(builder, F64, lanes)) for _ in range(2))
        with loop(builder, I64(1), count) as pixel:
            distance = (
                source.plus(pixel, frame.value("chunk_pitch")).load(lanes).to_float(F64) - anchor
            )
            distances.set(distances.get() + distance)
            squares.set(squares.get() + distance * distance)
        own = moment_formulas.mean_and_variance(anchor, distances.get(), squares.get(), 1 / pixels)
        first = Place.of(frame, "partials").plus(frame.value("first")).plus(channel)
        places = [first.plus(kind, frame.value("partial_pitch")) for kind in range(3)]
        earlier, mean, variance = (place.load(lanes) for place in places)
        total = earlier + pixels
        merged = moment_formulas.with_part(mean, variance, *own, pixels / total)
        for place, value in zip(places, (total, *merged), strict=True):
            place.store(value)


add_pixels = callable_from_control(Generated(_add_pixels, Span, arrays=()))


@inline
def _refuse_if_flat(job: Job, sample: int) -> None:
    """A direct convolution keeps a flat image exactly flat, where transforms leave a ripple.

    Each instance norm that follows would magnify that by 1 / sqrt(eps).
    """
    pairs, square, variance = job.statistics + 2 * sample * job.out_channels, 0.0, 0.0
    for c in range(job.out_channels):
        own_square, own_variance = pairs[2 * c] * pairs[2 * c], pairs[2 * c + 1]
        square = own_square if own_square > square else square
        variance = own_variance if own_variance > variance else variance
    if (variance > 0) & (variance < _FLAT * _FLAT * square):
        job.out_of_range[0] = 1.0


@inline
def merge(job: Job, sample: int) -> None:
    """Merges one sample's moments into `statistics`, in the order of the cells."""
    pairs, total = job.statistics + 2 * sample * job.out_channels, 0.0
    for c in range(2 * job.out_channels):
        pairs[c] = 0.0
    for tile_cell in range(job.tile_cells):
        starts_in_time = sample_of(job, first_tile(job, tile_cell)) <= sample
        has_sample = starts_in_time & (sample_of(job, first_tile(job, tile_cell + 1) - 1) >= sample)
        for plane_cell in range(job.plane_cells if has_sample else 0):
            counts = job.partials + partial_start(job, tile_cell, plane_cell, sample)
            means, variances = counts + job.partial_pitch, counts + 2 * job.partial_pitch
            total += counts[0]
            # A cell with no pixels, which has only a sequence's extra tiles, changes nothing.
            share = counts[0] / total if counts[0] > 0 else 0.0
            for c in range(job.out_channels):
                pairs[2 * c], pairs[2 * c + 1] = _with_part(
                    pairs[2 * c], pairs[2 * c + 1], means[c], variances[c], share
                )
    if not job.is_direct:
        _refuse_if_flat(job, sample)


SWEEPS = _read_running, _read_running_after, coefficients, add_pixels
