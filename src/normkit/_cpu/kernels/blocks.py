"""Finds a task's block of a (batch, channels, positions) tensor, planar or channels-last.

Channels are cut into bands, and positions into pieces. A block is one band of one piece of one
sample. Its tile is the same elements as they lie in memory: rows of adjacent elements.
"""

from typing import NamedTuple

from normkit._cpu.control.inlining import inline, least, quotient
from normkit._cpu.control.job import Job
from normkit._cpu.simd.frame import Tile
from normkit._cpu.steps import MERGE


class BlockSettings(NamedTuple):
    """The cut of a tensor into blocks. Every kernel that calls `locate` gets these settings."""

    channels: int
    positions: int
    channel_step: int  # A band has this many channels.
    position_step: int  # A piece has this many positions.
    bands: int
    pieces: int
    groups: int
    group_size: int  # This many adjacent channels share a statistic.
    merge_step: int  # A merging task takes this many channels.
    pool: int  # This many samples share a statistic.
    fused: int  # This is 1 if one task does all the steps of a block.
    lookahead: int  # The block to prefetch lies this many elements ahead. With 0 there is none.
    turn_step: int  # A pipeline keeps two blocks' coefficients, this far apart in the tables.


class Layout(NamedTuple):
    """The shape of a tile's rows, which is compiled into the sweeps over it."""

    planar: bool  # A planar tile's rows are channels. Otherwise they are positions.
    tiny: bool  # A tiny tile's rows are shorter than two registers.
    joins_rows: bool = False  # `simd/joining.py` joins rows that are narrow, adjacent and many.
    prefetches: bool = True  # Otherwise a walk along rows leaves that to the processor.


class Block(NamedTuple):
    """The place of a tile. Each `_index` is its start in a table of the noted shape."""

    sample: int
    first_channel: int
    channels: int
    first_position: int
    positions: int
    groups: int  # This count holds only for a block of whole groups.
    pair_index: int  # (pools, groups, 2)
    sample_channel_index: int  # (batch, channels)
    position_index: int  # (batch, groups, positions)
    sample_position_index: int  # (batch, positions)
    band_position_index: int  # (batch, bands, positions)
    partial_index: int  # (batch, pieces, channels)
    scratch_index: int  # A fused task has its own (pool, channel_step). Others use `partial_index`.
    turn_index: int  # (2, turn_step)


@inline
def locate(
    job: Job, task: int, channels: int, positions: int, channel_step: int, position_step: int
) -> tuple[Tile, Block]:
    """Returns a task's tile and block.

    A `position_step` of 0 is for merging, and gives a block without elements at the first piece.
    """
    pieces = quotient(positions + position_step - 1, position_step) if position_step else 1
    bands = quotient(channels + channel_step - 1, channel_step)
    sample = quotient(task, pieces * bands)
    within = task - sample * pieces * bands
    if job.planar:  # Consecutive tasks are neighbours in memory.
        band = quotient(within, pieces)
        piece = within - band * pieces
    else:
        piece = quotient(within, bands)
        band = within - piece * bands
    first_channel = band * channel_step
    first_position = piece * position_step
    own_channels = least(channel_step, channels - first_channel)
    own_positions = least(position_step, positions - first_position)
    sample_channel = sample * channels + first_channel
    if job.planar:
        offset = sample_channel * positions + first_position
        tile = Tile(own_channels, own_positions, offset, positions)
    else:
        offset = (sample * positions + first_position) * channels + first_channel
        tile = Tile(own_positions, own_channels, offset, channels)
    first_group = quotient(first_channel, job.group_size)
    group = sample * job.groups + first_group
    pair = 2 * (group if job.pool == 1 else first_group)
    scratch = (sample if job.pool > 1 else 0) * channel_step
    turn = (task if job.pool == 1 else band) & 1
    partial_row = sample * (pieces if position_step else job.pieces) + piece
    partial = partial_row * channels + first_channel
    block = Block(
        sample=sample,
        first_channel=first_channel,
        channels=own_channels,
        first_position=first_position,
        positions=own_positions,
        groups=quotient(own_channels, job.group_size),
        pair_index=pair,
        sample_channel_index=sample_channel,
        position_index=group * positions + first_position,
        sample_position_index=sample * positions + first_position,
        band_position_index=(sample * bands + band) * positions + first_position,
        partial_index=partial,
        scratch_index=scratch if job.fused else partial,
        turn_index=turn * job.turn_step,
    )
    return tile, block


@inline
def locate_task(job: Job, steps: int, task: int) -> tuple[Tile, Block]:
    """Locates a task in the job's cut. A task that only merges has whole groups and no elements."""
    channel_step = job.merge_step if steps == MERGE else job.channel_step
    position_step = 0 if steps == MERGE else job.position_step
    return locate(job, task, job.channels, job.positions, channel_step, position_step)


@inline
def row_of(count: int) -> Tile:
    """Returns the tile for a formula on tables of `count` values."""
    return Tile(1, count, 0, 0)


@inline
def band_at(first_channel: int, sample_channel_index: int) -> Block:
    """Returns the block for a formula on tables that have a value for each channel or group."""
    return Block(0, first_channel, 0, 0, 0, 0, 0, sample_channel_index, 0, 0, 0, 0, 0, 0)


@inline
def positions_at(sample_position_index: int) -> Block:
    """Returns the block for a formula on tables that have a value for each position."""
    return Block(0, 0, 0, 0, 0, 0, 0, 0, 0, sample_position_index, 0, 0, 0, 0)


@inline
def with_partial_index(block: Block, partial_index: int) -> Block:
    return Block(
        block.sample,
        block.first_channel,
        block.channels,
        block.first_position,
        block.positions,
        block.groups,
        block.pair_index,
        block.sample_channel_index,
        block.position_index,
        block.sample_position_index,
        block.band_position_index,
        partial_index,
        block.scratch_index,
        block.turn_index,
    )
