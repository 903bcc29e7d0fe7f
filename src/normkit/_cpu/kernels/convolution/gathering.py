"""Brings a strip's inputs into the table `staged`, from which they are transformed.

`before` is evaluated once for each pixel, and the padding becomes zeros.
The transform then needs to know nothing of layouts, sources or expressions.
"""

from typing import Any, NamedTuple

from llvmlite import ir

from normkit._core.convolution import SOURCES
from normkit._core.expression import Expression
from normkit._core.slots import ELEMENTS
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels import swept
from normkit._cpu.kernels.convolution.strips import Site, Strip, pixels_before
from normkit._cpu.kernels.convolution.transforms import transform_inputs
from normkit._cpu.run import COMPUTE, Table
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Frame, Tile
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.squares import Matrix, Placement, Transposing
from normkit._cpu.simd.vector import I64


class Constants(NamedTuple):
    before: Expression  # Here `normalized` includes the steps that the coefficients have taken in.
    x_side: int  # A planar source is transposed in squares of this side. Any other has 0.
    x1_side: int
    x_tiny: bool
    x1_tiny: bool


class Lengths(NamedTuple):
    staged_length: int
    transposed_length: int
    transformed_length: int


def _place_of_pixels(frame: Frame) -> Placement:
    start: ir.Value = frame.value("planar_start")
    planar = Matrix(start, frame.value("planar_stride"))
    return Placement(
        frame.tile.width, frame.tile.rows, planar, Matrix(I64(0), frame.value("pixel_pitch"))
    )


def _sweeps_for(source: str) -> tuple[Any, Any]:
    """Returns a source's sweeps: one that transposes it if it is planar, and one that stages it."""

    def formula(job: Job, at: At) -> Outputs:
        if source not in at:
            return {}
        is_planar = getattr(job, f"{source}_side") != 0
        x = at.transposed if is_planar else at[View(source, ELEMENTS, "offset", "stride")]
        value = at.evaluate(
            job.before, x=lambda: x, normalized=lambda: (x - at.center) * at.a + at.b
        )
        return {"staged": value}

    formula.__name__ = f"stage_{source}"
    transposing = Transposing(
        f"transpose_{source}", source, "transposed", _place_of_pixels, side=f"{source}_side"
    )
    return callable_from_control(transposing), swept(tiny=f"{source}_tiny")(formula)


_transpose_first, _stage_first = _sweeps_for(SOURCES[0])
_transpose_second, _stage_second = _sweeps_for(SOURCES[1])
SWEEPS = (_transpose_first, _stage_first, _transpose_second, _stage_second, transform_inputs)
TABLES = {
    "staged": Table(ELEMENTS, "staged_length", COMPUTE, start="table_start", stride="table_stride"),
    "transposed": Table(ELEMENTS, "transposed_length", COMPUTE, stride="pixel_pitch"),
    "transformed": Table(ELEMENTS, "transformed_length", COMPUTE),
}


class _Pixels(NamedTuple):
    """Pixels of one row of the joined input, a dilation apart, and their place in `staged`."""

    sample: int
    plane: int
    row: int
    column: int
    length: int
    start: int
    first_channel: int
    end_channel: int


@inline
def clear_staged(job: Job, start: int, end: int) -> None:
    staged = job.staged
    for index in range(start, end):
        staged[index] = 0.0


@inline
def _stage_source(job: Job, pixels: _Pixels, is_second: bool) -> None:
    origin = job.first_channels if is_second else 0
    channels = job.channels - origin if is_second else job.first_channels
    first_channel = most(pixels.first_channel, origin)
    wanted = least(pixels.end_channel, origin + channels) - first_channel
    if wanted <= 0:
        return
    deep = job.second_depth if is_second else job.first_depth
    high = job.second_height if is_second else job.first_height
    wide = job.second_width if is_second else job.first_width
    height, width = job.in_height // high, job.in_width // wide
    positions = job.in_depth // deep * height * width
    row_start = (pixels.plane // deep * height + pixels.row // high) * width
    # An upsampled pixel fills several columns. Each round takes one of them for every pixel.
    for copy in range(least(wide, pixels.length)):
        position = row_start + (pixels.column + copy) // wide
        index = pixels.sample * positions + position
        count = (pixels.length - copy + wide - 1) // wide
        tile = Tile(
            count, wanted, index * channels + first_channel - origin, job.dilation * channels
        )
        site = Site(
            first_channel=first_channel,
            sample_channel_index=pixels.sample * job.channels + first_channel,
            sample_position_index=index,
            table_start=pixels.start
            + copy * job.pixel_pitch
            + first_channel
            - pixels.first_channel,
            table_stride=wide * job.pixel_pitch,
            computed_start=0,
            planar_start=(pixels.sample * channels + first_channel - origin) * positions + position,
            planar_stride=positions,
            partial_start=0,
        )
        if is_second:
            _transpose_second(job, tile, site)
            _stage_second(job, tile, site)
        else:
            _transpose_first(job, tile, site)
            _stage_first(job, tile, site)


@inline
def stage(job: Job, strip: Strip, first_plane: int, first_channel: int, end_channel: int) -> None:
    """Fills `staged` with the inputs of a strip's tiles, from one plane of the input on."""
    top = strip.top * job.stride_height - job.pad_height
    left, pitch = strip.left * job.stride_width - job.pad_width, job.pixel_pitch
    columns = (strip.tiles - 1) * job.tile_width * job.stride_width + job.inputs_across
    first = pixels_before(0, left, job.dilation, columns)
    end = most(pixels_before(job.in_width, left, job.dilation, columns), first)
    for index in range(job.inputs_deep * job.inputs_down):
        plane, row = first_plane + index // job.inputs_down, top + index % job.inputs_down
        start = index * job.staged_pitch
        is_inside = (row >= 0) & (row < job.in_height) & (plane >= 0) & (plane < job.in_depth)
        count = end - first if is_inside else 0
        clear_staged(job, start, start + first * pitch)
        clear_staged(job, start + (first + count) * pitch, start + columns * pitch)
        column = left + first * job.dilation
        pixels = _Pixels(
            strip.sample,
            plane,
            row,
            column,
            count,
            start + first * pitch,
            first_channel,
            end_channel,
        )
        for source in range(2 if job.first_channels < job.channels else 1):
            _stage_source(job, pixels, source == 1)
