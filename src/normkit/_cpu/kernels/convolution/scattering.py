"""Turns a block's products into results, a strip at a time, and sums them for the next norm."""

from typing import NamedTuple

from normkit._core.convolution import AFTER
from normkit._core.expression import Expression
from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels import swept
from normkit._cpu.kernels.convolution import statistics
from normkit._cpu.kernels.convolution.strips import (
    Site,
    Stored,
    cell_of,
    first_tile,
    stored_part,
    strip_at,
)
from normkit._cpu.kernels.convolution.transforms import Span, transform_outputs
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Frame, Tile
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.squares import Matrix, Placement, Transposing


class Constants(NamedTuple):
    after: Expression
    sums: tuple[Expression, ...]
    y_side: int  # A planar result is transposed in squares of this side. Any other has 0.
    y_tiny: bool
    measures: bool


class Chunk(NamedTuple):
    """The output channels that are scattered together."""

    first_channel: int
    channels: int
    phase: int


@swept(tiny="y_tiny", afresh=False)
def _finish(job: Job, at: At) -> Outputs:
    """Evaluates `after`. The table `finished` keeps the result for a transposition and for sums."""
    x = at.computed + at.bias if "bias" in at else at.computed
    y, *terms = at.evaluate_all(
        [(str(index), each) for index, each in enumerate((job.after, *job.sums))],
        x=lambda: x,
        normalized=lambda: (x - at[AFTER + "running_mean"]) * at.after_rstd,
    ).values()
    sums = {
        View("partials", CHANNELS, "partial_start", plane=(kind, "partial_pitch")): term
        for kind, term in enumerate(terms)
    }
    if job.y_side != 0:
        return {"finished": y, **sums}
    return {"y": y, "finished": y} if job.measures else {"y": y, **sums}


def _place_of_pixels(frame: Frame) -> Placement:
    finished = Matrix(frame.value("table_start"), frame.value("table_stride"))
    planar = Matrix(frame.value("planar_start"), frame.value("planar_stride"))
    return Placement(frame.tile.rows, frame.tile.width, finished, planar)


_transpose = callable_from_control(
    Transposing("transpose_y", "finished", "y", _place_of_pixels, side="y_side")
)
SWEEPS = transform_outputs, _finish, _transpose


@inline
def _store(job: Job, pixels: Stored, slot: int, chunk: Chunk, partial_start: int) -> None:
    # A transform writes each strip to the table's start.
    start = ((slot if job.is_direct else 0) + pixels.skipped) * job.chunk_pitch
    positions = job.stored_depth * job.stored_height * job.stored_width
    sample_channel = pixels.sample * job.out_channels + chunk.first_channel
    stride = job.dilation * job.phases_across * job.out_channels
    for row in range(pixels.height):
        line = pixels.plane * job.stored_height + pixels.top + row
        position = line * job.stored_width + pixels.left
        index = pixels.sample * positions + position
        offset = index * job.out_channels + chunk.first_channel
        tile = Tile(pixels.length, chunk.channels, offset, stride)
        site = Site(
            first_channel=chunk.first_channel,
            sample_channel_index=sample_channel,
            sample_position_index=index,
            table_start=row * pixels.length * job.chunk_pitch,
            table_stride=job.chunk_pitch,
            computed_start=start + row * job.computed_pitch,
            planar_start=sample_channel * positions + position,
            planar_stride=positions,
            partial_start=partial_start,
        )
        _finish(job, tile, site)
        _transpose(job, tile, site)


@inline
def scatter(job: Job, tile: int, end: int, plane: int, slot: int, chunk: Chunk) -> None:
    """Stores the tiles from `tile` to `end` of one plane, whose products start at `slot`."""
    while tile < end:
        cell, stop = 0, end
        if job.partial_kinds > 0:
            cell = cell_of(tile // 2, (job.tiles + 1) // 2, job.tile_cells)
            stop = least(end, first_tile(job, cell + 1))
        strip = strip_at(job, tile, stop)
        pixels = stored_part(job, strip, plane, chunk.phase)
        if pixels.length > 0:
            tiles = (pixels.length + job.tile_width - 1) // job.tile_width
            transform_outputs(job, Span(slot, tiles, chunk.channels))
            first = chunk.first_channel
            if job.partial_kinds > 0:
                plane_cell = cell_of(plane, job.out_depth, job.plane_cells)
                first += statistics.partial_start(job, cell, plane_cell, strip.sample)
            _store(job, pixels, slot, chunk, first)
            if job.measures:
                count = pixels.height * pixels.length
                statistics.add_pixels(job, Span(first, count, chunk.channels))
        tile += strip.tiles
        slot += strip.tiles
