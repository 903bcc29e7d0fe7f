"""Transforms a convolution's weights into `y[band][point][tap][channel][k]`, with weight norm.

A task takes some input channels of one band. The weights of channels past the last are zero.
Without a transform, each place of the filter is a tap, and only the last tap is followed by zeros.
"""

from typing import NamedTuple

from llvmlite import ir

from normkit._core.float_range import LARGEST_SPREAD, SMALLEST_SPREAD
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._core.winograd import DIRECT, Tiling
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels import swept, tabulated
from normkit._cpu.kernels.convolution.transforms import along_both_axes, expecting_finite
from normkit._cpu.run import COMPUTE, Kernel, Sharing, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Frame, Tile, loop
from normkit._cpu.simd.generated import LANES, LINE, Generated, Place, zeros
from normkit._cpu.simd.squares import Matrix, Placement, Transposing
from normkit._cpu.simd.vector import F32, I64, Vector
from normkit._cpu.steps import PREPARE


class Settings(NamedTuple):
    channels: int
    padded_channels: int
    piece: int  # A task takes this many input channels.
    out_channels: int
    band_width: int
    filter_size: int
    terms: int
    panel_pitch: int


class Constants(NamedTuple):
    tiling: Tiling
    band: int
    weights_per_filter: (
        int  # Without a transform this is 0, so that one variant serves all filters.
    )
    has_gain: bool
    square_side: int
    planar: bool = True  # The rows of a formula's tile are output channels.
    tiny: bool = False


class Lengths(NamedTuple):
    transposed_length: int
    factors_length: int


class _Band(NamedTuple):
    first_channel: int


class _Piece(NamedTuple):
    band_index: int
    first: int
    length: int


@swept()
def _sum_squares(job: Job, at: At) -> Outputs:
    return {"squares": at.weight * at.weight} if job.has_gain else {}


@tabulated
def _find_factors(job: Job, at: At) -> Outputs:
    if not job.has_gain:
        return {}
    norm = functions.sqrt(at.squares)
    at.out_of_range_if(~((norm > SMALLEST_SPREAD) & (norm < LARGEST_SPREAD)))
    return {"factors": at.gain / norm}


def _place_of_piece(frame: Frame) -> Placement:
    tile, transposed = frame.tile, Matrix(I64(0), frame.value("band_width"))
    return Placement(tile.rows, tile.width, Matrix(tile.offset, tile.stride), transposed)


def _transform_piece(
    frame: Frame, tiling: Tiling, band: int, weights_per_filter: int, has_gain: bool
) -> None:
    builder, (down, across, taps) = frame.builder, tiling
    lanes = LINE if band % LINE == 0 else LANES  # A store that fills a line visits it only once.
    band_index, panel = frame.value("band_index"), frame.value("panel_pitch")
    size, channels = frame.value("filter_size"), frame.value("padded_channels")
    first_panel = Place.of(frame, "y").plus(band_index, tiling.points, panel)
    with (
        expecting_finite(frame, lanes) as watch,  # The product skips taps that read only padding.
        loop(builder, I64(0), frame.value("length")) as channel,
        loop(builder, I64(0), I64(band), lanes) as column,
    ):
        source = Place.of(frame, "transposed").plus(channel, size, band).plus(column)
        target = first_panel.plus(builder.add(frame.value("first"), channel), band).plus(column)
        factors = Place.of(frame, "factors").plus(band_index, band).plus(column)

        def weight_at(index: ir.Value | int) -> Vector:
            weight = source.plus(index, band).load(lanes)
            weight = functions.barrier(weight * factors.load(lanes)) if has_gain else weight
            watch(weight)
            return weight

        if tiling == DIRECT:
            with loop(builder, I64(0), size) as tap:
                target.plus(tap, channels, band).store(weight_at(tap))
            return
        for tap in range(taps):

            def read(row: int, place: int, tap: int = tap) -> Vector:
                index = (tap * down.length + row) * across.length + place
                is_there = index < weights_per_filter  # A sequence's last tap may not be full.
                return weight_at(index) if is_there else zeros(builder, F32, lanes)

            in_tap = target.plus(tap, channels, band)
            for row, place, value in along_both_axes(down.for_filters, across.for_filters, read):
                in_tap.plus(row * across.points + place, panel).store(value)


def _clear_terms(frame: Frame, tiling: Tiling, band: int) -> None:
    """Writes zeros behind the weights of a band, up to a whole round of the product's terms."""
    if tiling == DIRECT:
        builder, terms = frame.builder, frame.value("terms")
        panel = Place.of(frame, "y").plus(frame.value("band_index"), frame.value("panel_pitch"))
        written = builder.mul(frame.value("channels"), frame.value("filter_size"))
        start, stop = (builder.mul(each, I64(band)) for each in (written, terms))
        with loop(builder, start, stop, LANES) as index:
            panel.plus(index).store(zeros(builder, F32))


_clear_last_terms = callable_from_control(Generated(_clear_terms, _Piece, arrays=("y",)))
_transpose = callable_from_control(
    Transposing("transpose", "weight", "transposed", _place_of_piece)
)
_transform = callable_from_control(Generated(_transform_piece, _Piece, arrays=("y",)))


@inline
def _control(job: Job, steps: int, task: int) -> None:
    pieces = 1 if steps == PREPARE else (job.padded_channels + job.piece - 1) // job.piece
    band, first = _Band(task // pieces * job.band_width), task % pieces * job.piece
    rows = least(job.band_width, job.out_channels - band.first_channel)
    stride = job.channels * job.filter_size
    if steps == PREPARE:
        for k in range(rows, job.band_width):
            job.factors[band.first_channel + k] = 0.0
        _sum_squares(job, Tile(rows, stride, band.first_channel * stride, stride), band)
        _find_factors(job, Tile(1, rows, 0, 0), band)
        return
    if first == 0:
        _clear_last_terms(job, _Piece(task // pieces, 0, 0))
    count = least(job.piece, job.padded_channels - first)
    present = least(job.piece, job.channels - first)
    if (present < count) | (rows < job.band_width):
        transposed = job.transposed
        for index in range(count * job.filter_size * job.band_width):
            transposed[index] = 0.0
    offset = band.first_channel * stride + first * job.filter_size
    _transpose(job, Tile(rows, present * job.filter_size, offset, stride), band)
    _transform(job, _Piece(task // pieces, first, count))


_TABLES = {
    "transposed": Table(ELEMENTS, "transposed_length", COMPUTE),
    "squares": Table(CHANNELS, "factors_length"),
    "factors": Table(CHANNELS, "factors_length", COMPUTE, Sharing.SHARED, start="first_channel"),
}
_SWEEPS = _sum_squares, _find_factors, _transpose, _transform, _clear_last_terms
KERNEL = Kernel("convolution.filters", _control, _SWEEPS, _TABLES, _Band, widens=False)
