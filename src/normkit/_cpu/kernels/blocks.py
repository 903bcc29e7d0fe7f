"""Finds a task's block of a (batch, channels, positions) tensor, planar or channels-last."""

from typing import NamedTuple

from normkit._cpu.simd.inlining import inline
from normkit._cpu.simd.job import Job
from normkit._cpu.simd.operands import Tile

# A launch runs one step, or FUSED: the first three back to back, on a block that stays in cache.
REDUCE, MERGE, APPLY, PARAMETERS, RUNNING = 1, 2, 4, 8, 16
FUSED = REDUCE | MERGE | APPLY


class Block(NamedTuple):
    tile: Tile
    sample: int
    first: int  # channel
    channels: int
    start: int  # position
    positions: int
    partial: int  # where its channels start in a (batch, pieces, channels) table


@inline
def locate(
    job: Job, task: int, channels: int, positions: int, channel_step: int, position_step: int
) -> Block:
    pieces = (positions + position_step - 1) // position_step
    bands = (channels + channel_step - 1) // channel_step
    sample, within = task // (pieces * bands), task % (pieces * bands)
    # Consecutive tasks are neighbours in memory.
    band = within // pieces if job.planar else within % bands
    piece = within % pieces if job.planar else within // bands
    first, start = band * channel_step, piece * position_step
    height, length = min(channel_step, channels - first), min(position_step, positions - start)
    if job.planar:
        tile = Tile(height, length, (sample * channels + first) * positions + start, positions)
    else:
        tile = Tile(length, height, (sample * positions + start) * channels + first, channels)
    partial = (sample * pieces + piece) * channels + first
    return Block(tile, sample, first, height, start, length, partial)


@inline
def groups_in(job: Job, block: Block) -> range:
    """The groups that have a channel in the block."""
    last = block.first + block.channels - 1
    return range(block.first // job.group_size, last // job.group_size + 1)


@inline
def members_in(job: Job, block: Block, group: int) -> range:
    """The group's channels in the block, counted from the block's first."""
    start = group * job.group_size - block.first
    if job.group_size == 1:
        return range(start, start + 1)
    return range(max(start, 0), min(start + job.group_size, block.channels))
