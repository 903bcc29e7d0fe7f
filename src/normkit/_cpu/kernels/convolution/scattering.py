"""Turns a block's products into results, a strip at a time, and sums them for the next norm."""

from typing import NamedTuple

from normkit._core.convolution import AFTER
from normkit._core.expression import Expression
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels import swept
from normkit._cpu.kernels.convolution import statistics
from normkit._cpu.kernels.convolution.strips import (
    Site,
    Strip,
    cell_of,
    first_tile,
    pixels_before,
    strip_at,
)
from normkit._cpu.kernels.convolution.transforms import Span, transform_outputs
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Frame, Tile
from normkit._cpu.simd.squares import Matrix, Placement, Transposing


class Constants(NamedTuple):
    after: Expression
    y_side: int  # A planar result is transposed in squares of this side. Any other has 0.
    y_tiny: bool
    measures: bool


class Chunk(NamedTuple):
    """The output channels that are scattered together."""

    first_channel: int
    channels: int


@swept(tiny="y_tiny")
def _finish(job: Job, at: At) -> Outputs:
    """Evaluates `after`. The table `finished` keeps the result for a transposition and for sums."""
    x = at.computed + at.bias if "bias" in at else at.computed
    y = at.evaluate(
        job.after, x=lambda: x, normalized=lambda: (x - at[AFTER + "running_mean"]) * at.after_rstd
    )
    if job.y_side != 0:
        return {"finished": y}
    return {"y": y, "finished": y} if job.measures else {"y": y}


def _place_of_pixels(frame: Frame) -> Placement:
    finished = Matrix(frame.value("table_start"), frame.value("table_stride"))
    planar = Matrix(frame.value("planar_start"), frame.value("planar_stride"))
    return Placement(frame.tile.rows, frame.tile.width, finished, planar)


_transpose = callable_from_control(
    Transposing("transpose_y", "finished", "y", _place_of_pixels, side="y_side")
)
SWEEPS = transform_outputs, _finish, _transpose


@inline
def _store(
    job: Job, strip: Strip, plane: int, chunk: Chunk, columns: int, cell: int, slot: int
) -> None:
    """Finishes the rows of a strip that lie inside the result."""
    rows = least(job.tile_height, job.out_height - strip.top)
    positions = job.out_depth * job.out_height * job.out_width
    sample_channel = strip.sample * job.out_channels + chunk.first_channel
    for row in range(rows):
        position = (plane * job.out_height + strip.top + row) * job.out_width + strip.left
        index = strip.sample * positions + position
        offset = index * job.out_channels + chunk.first_channel
        tile = Tile(columns, chunk.channels, offset, job.dilation * job.out_channels)
        site = Site(
            first_channel=chunk.first_channel,
            sample_channel_index=sample_channel,
            sample_position_index=index,
            table_start=row * columns * job.chunk_pitch,
            table_stride=job.chunk_pitch,
            computed_start=slot * job.chunk_pitch if job.is_direct else row * job.computed_pitch,
            planar_start=sample_channel * positions + position,
            planar_stride=positions,
        )
        _finish(job, tile, site)
        _transpose(job, tile, site)
    if job.measures:
        plane_cell = cell_of(plane, job.out_depth, job.plane_cells)
        start = statistics.partial_start(job, cell, plane_cell, strip.sample)
        statistics.add_pixels(
            job, Span(start + chunk.first_channel, rows * columns, chunk.channels)
        )


@inline
def scatter(job: Job, tile: int, end: int, plane: int, slot: int, chunk: Chunk) -> None:
    """Stores the tiles from `tile` to `end` of one plane, whose products start at `slot`."""
    while tile < end:
        cell = cell_of(tile // 2, (job.tiles + 1) // 2, job.tile_cells)
        strip = strip_at(job, tile, least(end, first_tile(job, cell + 1)) if job.measures else end)
        columns = pixels_before(job, job.out_width, strip.left, strip.tiles * job.tile_width)
        if columns > 0:
            tiles = (columns + job.tile_width - 1) // job.tile_width
            transform_outputs(job, Span(slot, tiles, chunk.channels))
            _store(job, strip, plane, chunk, columns, cell, slot)
        tile += strip.tiles
        slot += strip.tiles
