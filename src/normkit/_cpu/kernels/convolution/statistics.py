"""Measures a convolution's result for the next norm, or adds up the sums of a backward pass.

Moments pass from one convolution to the next by sample and channel, so that any grouping, and a
concatenation, can be merged from them.
"""

from typing import NamedTuple

from normkit._core import moment_formulas
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels.convolution.strips import first_tile, sample_of
from normkit._cpu.kernels.convolution.transforms import Span
from normkit._cpu.simd.frame import Frame, loop
from normkit._cpu.simd.generated import LANES, Generated, Place, zeros
from normkit._cpu.simd.operands import Variable
from normkit._cpu.simd.vector import F64, I64, Vector

# A result whose deviations are under this share of its size may vary by rounding alone.
_FLAT = 2e-5

_with_part = inline(moment_formulas.with_part)


class Settings(NamedTuple):
    partial_kinds: int  # A row of `partials` has counts, means and variances, or else the sums.
    partial_pitch: int  # Each kind has this many values.


@inline
def partial_start(job: Job, tile_cell: int, plane_cell: int, sample: int) -> int:
    """Neither the cell nor the sample ever falls from tile to tile, so their sum names a pair."""
    return (
        ((tile_cell + sample) * job.plane_cells + plane_cell)
        * job.partial_kinds
        * job.partial_pitch
    )


@inline
def clear_partials(job: Job, tile_cell: int, plane_cell: int, first: int, end: int) -> None:
    """Empties a cell's rows of `partials`, for the output channels from `first` to `end`."""
    last_sample = sample_of(job, first_tile(job, tile_cell + 1) - 1)
    for sample in range(sample_of(job, first_tile(job, tile_cell)), last_sample + 1):
        for kind in range(job.partial_kinds):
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
def _plane_cells_with(job: Job, tile_cell: int, sample: int) -> int:
    starts_in_time = sample_of(job, first_tile(job, tile_cell)) <= sample
    has_sample = starts_in_time & (sample_of(job, first_tile(job, tile_cell + 1) - 1) >= sample)
    return job.plane_cells if has_sample else 0


@inline
def add_up(job: Job, sample: int) -> None:
    """Adds one sample's sums into `statistics`, in the order of the cells."""
    for kind in range(job.partial_kinds):
        totals = job.statistics + (kind * job.samples + sample) * job.out_channels
        for c in range(job.out_channels):
            totals[c] = 0.0
        for tile_cell in range(job.tile_cells):
            for plane_cell in range(_plane_cells_with(job, tile_cell, sample)):
                start = partial_start(job, tile_cell, plane_cell, sample) + kind * job.partial_pitch
                for c in range(job.out_channels):
                    totals[c] += job.partials[start + c]


@inline
def merge(job: Job, sample: int) -> None:
    """Merges one sample's moments into `statistics`, in the order of the cells."""
    pairs, total = job.statistics + 2 * sample * job.out_channels, 0.0
    for c in range(2 * job.out_channels):
        pairs[c] = 0.0
    for tile_cell in range(job.tile_cells):
        for plane_cell in range(_plane_cells_with(job, tile_cell, sample)):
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
