"""Transforms a convolution's weights into `y[phase][band][point][tap][channel][k]`.

A task takes some input channels of one band. The weights of channels past the last are zero.
Without a transform, each place of the filter is a tap, and only the last tap is followed by zeros.
"""

from typing import NamedTuple

from normkit._core.float_range import LARGEST_SPREAD, SMALLEST_SPREAD
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._core.winograd import Tiling
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels import swept, tabulated
from normkit._cpu.kernels.convolution.transforms import along_both_axes, expecting_finite
from normkit._cpu.run import COMPUTE, Kernel, Sharing, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Frame, Tile, loop, prefetch
from normkit._cpu.simd.generated import LANES, LINE, Generated, Place, zeros
from normkit._cpu.simd.squares import Matrix, Placement, Transposing
from normkit._cpu.simd.vector import F32, I64, Vector
from normkit._cpu.steps import PREPARE

_CHANNELS_AHEAD = 2


class Places(NamedTuple):
    filter_size: int  # This size, height and width are those of all phases together.
    whole_height: int
    whole_width: int
    places: int  # Without a transform, the terms are the channels at this many places of a filter.


class Settings(NamedTuple):
    channels: int
    padded_channels: int
    piece: int  # A task takes this many input channels.
    out_channels: int
    bands: int
    band_width: int
    terms: int
    panel_pitch: int
    band_pitch: int


class Constants(NamedTuple):
    tiling: Tiling
    band: int
    weights_per_filter: int  # The transform reads this many at once.
    is_direct: bool
    swaps_channels: bool
    has_gain: bool
    square_side: int  # One of these two is 0, and then its sweep does nothing.
    short_size: int
    planar: bool = True  # The rows of a formula's tile are output channels.
    tiny: bool = False


class Lengths(NamedTuple):
    transposed_length: int
    factors_length: int


class _Band(NamedTuple):
    first_channel: int
    table_start: int


class _Piece(NamedTuple):
    first_channel: int
    place: int  # The piece has the weights from this place of each filter on.
    start: int  # It lies here in y.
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
    tile, transposed = frame.tile, Matrix(frame.value("table_start"), frame.value("band_width"))
    return Placement(tile.rows, tile.width, Matrix(tile.offset, tile.stride), transposed)


class _Filters(NamedTuple):
    """A band's filters for one input channel, which are adjacent where the channels are swapped."""

    offset: int
    length: int  # They have this many weights in all.
    start: int


def _deal_out(frame: Frame, band: int, short_size: int) -> None:
    """Transposes filters that are shorter than a register, and so fill no square."""
    if short_size == 0:
        return
    builder, padded = frame.builder, 1 << (short_size - 1).bit_length()
    with loop(builder, I64(0), I64(band), LANES) as column:
        first = builder.mul(column, I64(short_size))
        source = Place.of(frame, "weight").plus(frame.value("offset")).plus(first)
        remaining = builder.sub(frame.value("length"), first)
        parts = [
            source.plus(index).load_first(builder.sub(remaining, I64(index)))
            for index in range(0, short_size * LANES, LANES)
        ]
        for index in range(
            0, short_size * LANES, LINE
        ):  # The next channels' filters lie far apart.
            ahead = source.plus(_CHANNELS_AHEAD, frame.value("out_channels"), short_size)
            prefetch(builder, ahead.plus(index).address)
        whole = Vector.stack([*parts, *[zeros(builder, F32)] * (padded - short_size)])
        target = Place.of(frame, "transposed").plus(frame.value("start")).plus(column)
        for place in range(short_size):
            lanes = list(range(place, short_size * LANES, short_size))
            target.plus(place * band).store(whole.pick(lanes))


def _transform_piece(
    frame: Frame,
    tiling: Tiling,
    band: int,
    weights_per_filter: int,
    swaps_channels: bool,
    has_gain: bool,
) -> None:
    builder, (down, across, taps) = frame.builder, tiling
    lanes = LINE if band % LINE == 0 else LANES  # A store that fills a line visits it only once.
    panel = frame.value("panel_pitch")
    with (
        expecting_finite(frame, lanes) as watch,  # The product skips taps that read only padding.
        loop(builder, I64(0), frame.value("length")) as channel,
        loop(builder, I64(0), I64(band), lanes) as column,
    ):
        source = Place.of(frame, "transposed").plus(channel, frame.value("filter_size"), band)
        source = source.plus(frame.value("place"), band).plus(column)
        target = Place.of(frame, "y").plus(frame.value("start")).plus(channel, band).plus(column)
        factors = Place.of(frame, "factors").plus(frame.value("first_channel")).plus(column)
        for tap in range(taps):

            def read(row: int, place: int, tap: int = tap) -> Vector:
                index = (tap * down.length + row) * across.length + place
                if index >= weights_per_filter:  # A sequence's last tap may not be full.
                    return zeros(builder, F32, lanes)
                index = weights_per_filter - 1 - index if swaps_channels else index
                weight = source.plus(index * band).load(lanes)
                weight = functions.barrier(weight * factors.load(lanes)) if has_gain else weight
                watch(weight)
                return weight

            in_tap = target.plus(tap, frame.value("padded_channels"), band)
            for row, place, value in along_both_axes(down.for_filters, across.for_filters, read):
                in_tap.plus(row * across.points + place, panel).store(value)


def _clear_weights(frame: Frame) -> None:
    with loop(frame.builder, I64(0), frame.value("length"), LANES) as index:
        Place.of(frame, "y").plus(frame.value("start")).plus(index).store(zeros(frame.builder, F32))


_transpose = callable_from_control(
    Transposing("transpose", "weight", "transposed", _place_of_piece)
)
_deal = callable_from_control(Generated(_deal_out, _Filters, arrays=("weight",)))
_transform = callable_from_control(Generated(_transform_piece, _Piece, arrays=("y",)))
_clear = callable_from_control(Generated(_clear_weights, _Piece, arrays=("y",)))


@inline
def _find_band_factors(job: Job, first_channel: int) -> None:
    rows = least(job.band_width, job.out_channels - first_channel)
    for k in range(rows, job.band_width):
        job.factors[first_channel + k] = 0.0
    stride, band = job.channels * job.filter_size, _Band(first_channel, 0)
    _sum_squares(job, Tile(rows, stride, first_channel * stride, stride), band)
    _find_factors(job, Tile(1, rows, 0, 0), band)


@inline
def _read_piece(job: Job, first_channel: int, first: int, count: int) -> None:
    """Fills `transposed[channel][place][k]` with a band's weights for some input channels."""
    rows, size = least(job.band_width, job.out_channels - first_channel), job.filter_size
    present = least(count, job.channels - first)
    if (present < count) | (rows < job.band_width):
        transposed = job.transposed
        for index in range(count * size * job.band_width):
            transposed[index] = 0.0
    if job.swaps_channels:
        for index in range(present):
            offset = ((first + index) * job.out_channels + first_channel) * size
            start = index * size * job.band_width
            _deal(job, _Filters(offset, rows * size, start))
            _transpose(job, Tile(rows, size, offset, size), _Band(first_channel, start))
    else:
        stride = job.channels * size
        tile = Tile(rows, present * size, first_channel * stride + first * size, stride)
        _transpose(job, tile, _Band(first_channel, 0))


@inline
def phase_and_tap(job: Job, place: int) -> tuple[int, int]:
    """A filter with swapped channels is met back to front, and dealt out to the phases."""
    if not job.swaps_channels:
        return 0, place
    row, column = place // job.whole_width, place % job.whole_width
    plane, row = row // job.whole_height, row % job.whole_height
    phase = plane % job.phases_deep * job.phases_down + row % job.phases_down
    tap = plane // job.phases_deep * (job.whole_height // job.phases_down) + row // job.phases_down
    tap = tap * (job.whole_width // job.phases_across) + column // job.phases_across
    return phase * job.phases_across + column % job.phases_across, job.places - 1 - tap


@inline
def _control(job: Job, steps: int, task: int) -> None:
    if steps == PREPARE:
        _find_band_factors(job, task * job.band_width)
        return
    pieces = (job.padded_channels + job.piece - 1) // job.piece
    band, first = task // pieces, task % pieces * job.piece
    first_channel, count = band * job.band_width, least(job.piece, job.padded_channels - first)
    _read_piece(job, first_channel, first, count)
    # A transform takes a whole filter at once.
    for place in range(job.filter_size if job.is_direct else 1):
        phase, tap = phase_and_tap(job, place) if job.is_direct else (0, 0)
        start = (phase * job.bands + band) * job.band_pitch
        start += (tap * job.padded_channels + first) * job.band_width
        _transform(job, _Piece(first_channel, place, start, count))
        end = tap * job.padded_channels + first + count
        if end == job.places * job.padded_channels:
            missing = (job.terms - end) * job.band_width
            _clear(job, _Piece(first_channel, place, start + count * job.band_width, missing))


_TABLES = {
    "transposed": Table(ELEMENTS, "transposed_length", COMPUTE),
    "squares": Table(CHANNELS, "factors_length"),
    "factors": Table(CHANNELS, "factors_length", COMPUTE, Sharing.SHARED, start="first_channel"),
}
_SWEEPS = _sum_squares, _find_factors, _transpose, _deal, _transform, _clear
KERNEL = Kernel("convolution.filters", _control, _SWEEPS, _TABLES, _Band, widens=False)
