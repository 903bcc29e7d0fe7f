"""Finds a task's block of a (batch, channels, positions) tensor, planar or channels-last."""

from typing import NamedTuple

from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job
from normkit._cpu.simd.frame import Tile


class Block(NamedTuple):
    """Where a tile lies. The last four are where it starts in tables of each shape."""

    sample: int
    first: int  # channel
    channels: int
    start: int  # position
    positions: int
    cell: int  # (batch, channels)
    position: int  # (batch, groups, positions)
    partial: int  # (batch, pieces, channels)
    scratch: int  # the same, or with `job.local` a task's own (pool, channel_step)


@inline
def locate(
    job: Job, task: int, channels: int, positions: int, channel_step: int, position_step: int
) -> tuple[Tile, Block]:
    """A `position_step` of 0 takes all positions, at the first piece's place in the tables."""
    pieces = (positions + position_step - 1) // position_step if position_step else 1
    bands = (channels + channel_step - 1) // channel_step
    sample = task // (pieces * bands)
    within = task - sample * pieces * bands
    if job.planar:  # Consecutive tasks are neighbours in memory.
        band = within // pieces
        piece = within - band * pieces
    else:
        piece = within // bands
        band = within - piece * bands
    first, start = band * channel_step, piece * position_step
    height, length = least(channel_step, channels - first), least(position_step, positions - start)
    cell = sample * channels + first
    if job.planar:
        tile = Tile(height, length, cell * positions + start, positions)
    else:
        tile = Tile(length, height, (sample * positions + start) * channels + first, channels)
    position = (sample * job.groups + first // job.group_size) * positions + start
    partial = (sample * (pieces if position_step else job.pieces) + piece) * channels + first
    scratch = sample % job.pool * channel_step if job.local else partial
    return tile, Block(sample, first, height, start, length, cell, position, partial, scratch)


@inline
def row_of(count: int) -> Tile:
    return Tile(1, count, 0, 0)


@inline
def band_at(first: int, cell: int) -> Block:
    """For a formula on tables that have a value for each channel, or for each group."""
    return Block(0, first, 0, 0, 0, cell, 0, 0, 0)
