"""Adds up the partial sums in the order of the parts, and stores them as the weight lies."""

from typing import NamedTuple

from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels import tabulated
from normkit._cpu.kernels.blocks import row_of
from normkit._cpu.kernels.convolution.filters import phase_and_tap
from normkit._cpu.kernels.convolution.strips import Site, site_of_channels, steps_of
from normkit._cpu.kernels.convolution.transforms import expecting_finite
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Frame, Tile, loop
from normkit._cpu.simd.generated import LANES, Generated, Place
from normkit._cpu.simd.operands import Variable
from normkit._cpu.simd.squares import Matrix, Placement, Transposing
from normkit._cpu.simd.vector import F32, F64, I64


class _Rows(NamedTuple):
    """Some channels at one place of the filter."""

    start: int
    length: int
    place: int


@inline
def partial_start(job: Job, part: int, phase: int, band: int, slab: int) -> int:
    if job.fused:
        return phase * job.slab_pitch
    return part * job.part_pitch + ((phase * job.bands + band) * job.slabs + slab) * job.slab_pitch


def _add_parts(frame: Frame, band: int, partials: str) -> None:
    """Fills `merged[channel][place][k]`. A transform spreads any value that is not finite."""
    builder, value = frame.builder, frame.value
    with (
        expecting_finite(frame) as watch,
        loop(builder, I64(0), value("length")) as channel,
        loop(builder, I64(0), I64(band), LANES) as column,
    ):
        source = Place.of(frame, partials).plus(value("start")).plus(channel, band).plus(column)
        total = Variable(source.load().to_float(F64))
        with loop(builder, I64(1), value("parts_of_tiles")) as part:
            total.set(total.get() + source.plus(part, value("part_pitch")).load().to_float(F64))
        found = total.get().to_float(F32)
        watch(found)
        target = Place.of(frame, "merged").plus(channel, value("filter_size"), band)
        target.plus(value("place"), band).plus(column).store(found)


def _place_of_piece(frame: Frame) -> Placement:
    tile, merged = frame.tile, Matrix(frame.value("table_start"), frame.value("band_width"))
    return Placement(tile.width, tile.rows, merged, Matrix(tile.offset, tile.stride))


@tabulated
def _store_bias(job: Job, at: At) -> Outputs:
    return {"dbias": at.bias_totals}


_add = callable_from_control(Generated(_add_parts, _Rows, arrays=()))
_transpose = callable_from_control(Transposing("transpose", "merged", "dweight", _place_of_piece))
SWEEPS = _add, _transpose, _store_bias


@inline
def _merge_bias(job: Job, first_channel: int, count: int) -> None:
    """Every part of the slabs has summed dy. This takes the sums of the first."""
    for k in range(count):
        job.bias_totals[k] = 0.0
    for part in range(job.parts_of_tiles):
        sums = job.bias_partials + (part * job.slabs * job.bias_pitch + first_channel)
        for k in range(count):
            job.bias_totals[k] += sums[k]
    _store_bias(job, row_of(count), site_of_channels(first_channel, 0))


@inline
def merge(job: Job, band: int, slab: int) -> None:
    channels = least(job.slab, job.channels - slab * job.slab)
    for within in steps_of(0, channels, job.piece):
        _merge_piece(job, band, slab, within, least(job.piece, channels - within))


@inline
def _merge_piece(job: Job, band: int, slab: int, within: int, count: int) -> None:
    """Merges `count` channels of a slab, from the place `within` on."""
    first, first_channel, size = slab * job.slab + within, band * job.band_width, job.filter_size
    rows = least(job.band_width, job.out_channels - first_channel)
    if first == 0:
        _merge_bias(job, first_channel, rows)
    for place in range(size):
        phase, tap = phase_and_tap(job, place)
        start = partial_start(job, 0, phase, band, slab)
        _add(job, _Rows(start + (tap * job.slab + within) * job.band_width, count, place))
    if job.swaps_channels:
        for index in range(count):
            offset = ((first + index) * job.out_channels + first_channel) * size
            site = Site(0, 0, 0, index * size * job.band_width, 0, 0, 0, 0, 0)
            _transpose(job, Tile(rows, size, offset, size), site)
    else:
        stride = job.channels * size
        tile = Tile(rows, count * size, first_channel * stride + first * size, stride)
        _transpose(job, tile, site_of_channels(0, 0))
