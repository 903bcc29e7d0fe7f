"""Cuts a tensor into blocks. The cut depends on the shape alone, and so does the result."""

import math
from typing import NamedTuple

from normkit._cpu import target
from normkit._cpu.kernels.blocks import BlockSettings, Layout
from normkit._cpu.run import Launch
from normkit._cpu.simd import joining
from normkit._cpu.simd.sweeps import TERMS_DOWN_COLUMN, is_tiny
from normkit._cpu.steps import APPLY, FUSED, MERGE, REDUCE

# A block of whole groups grows to this many elements, which fit in L1 or L2.
_SMALL_BLOCK = 1 << 13
# A larger group is cut into blocks of this size, so that every core gets some.
BLOCK = 1 << 16
# With enough groups for every core, one of this size is still read twice from cache.
_CACHED_GROUP = 1 << 20
_ENOUGH_TASKS = 16
# A tensor of up to this size is in cache, where fetching a block ahead only crowds L1.
_CACHED_TENSOR = 1 << 21
# In channels-last memory a block's rows are at most this wide, so that its tables stay in L1.
_WIDEST = 1024
# Narrower rows would defeat the prefetcher, or have it fetch another thread's memory. Half of this
# is enough in cache, where threads tend to have samples of their own.
_NARROWEST = 512
# A channels-last block has at least this many rows, to outweigh its row of partial sums.
_FEWEST_ROWS = 128
# A planar block has at least this many channels, if it leaves partial sums for its positions.
_FEWEST_CHANNELS = 32
# Joining narrow rows pays where it leaves at least this many.
_FEWEST_JOINED = 8
# A cut along a row falls on a multiple of this, so that only the last piece has a tail.
WHOLE_VECTORS = 64
# A cache line holds this many float32 values.
_LINE = 16
# A merging task takes whole groups of about this many channels, where there are that many.
_MERGED = 32


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def even_step(count: int, limit: int, multiple: int = 1) -> int:
    """Returns a step of at most about `limit` that cuts `count` into nearly equal parts."""
    step = divide_up(count, divide_up(count, max(limit, 1)))
    return min(count, round_up(step, multiple))


class Grid(NamedTuple):
    """Each sample is cut into bands of channels and pieces of positions."""

    batch: int
    channels: int
    positions: int
    channel_step: int
    position_step: int
    fused: bool  # In a fused grid, each block holds whole groups.
    planar: bool

    @property
    def pieces(self) -> int:
        return divide_up(self.positions, self.position_step)

    @property
    def tasks(self) -> int:
        return self.batch * self.pieces * self.bands

    @property
    def partials(self) -> int:
        return self.batch * self.pieces * self.channels

    @property
    def bands(self) -> int:
        return divide_up(self.channels, self.channel_step)

    def merge_step(self, group_size: int) -> int:
        return min(round_up(_MERGED, group_size), self.channels)

    @property
    def block_size(self) -> int:
        return self.channel_step * self.position_step

    def launches(self, group_size: int, steps: int = FUSED, pool: int = 1) -> list[Launch]:
        """Returns the launches for these steps. A fused or merging task spans `pool` samples."""
        if self.fused:
            return [Launch(steps, self.tasks // pool)]
        merges = self.batch // pool * divide_up(self.channels, self.merge_step(group_size))
        every = Launch(REDUCE, self.tasks), Launch(MERGE, merges), Launch(APPLY, self.tasks)
        return [launch for launch in every if launch.steps & steps]

    def layout(self, compute_dtype: str) -> Layout:
        width = self.position_step if self.planar else self.channel_step
        is_narrow = not self.planar and self.bands == 1 and width < joining.NARROW
        joins = is_narrow and self.position_step >= _FEWEST_JOINED * joining.rows_joined(width)
        is_one_stream = not self.fused and (self.planar or self.bands == 1)
        prefetches = not (is_one_stream and target.PREFETCHES_STREAMS)
        return Layout(self.planar, is_tiny(width, compute_dtype), joins, prefetches)

    def settings(self, group_size: int, pool: int = 1, turn_step: int = 0) -> BlockSettings:
        return BlockSettings(
            channels=self.channels,
            positions=self.positions,
            channel_step=self.channel_step,
            position_step=self.position_step,
            bands=self.bands,
            pieces=self.pieces,
            groups=self.channels // group_size,
            group_size=group_size,
            merge_step=self.merge_step(group_size),
            pool=pool,
            fused=int(self.fused),
            lookahead=self._lookahead(),
            turn_step=turn_step,
        )

    def _lookahead(self) -> int:
        """Returns the distance from a block that is read twice to the next, if L2 can hold both."""
        is_cached = self.batch * self.channels * self.positions <= _CACHED_TENSOR
        if is_cached or not self.fused or self.block_size > 2 * BLOCK:
            return 0
        if self.planar:
            return self.position_step if self.pieces > 1 else self.channel_step * self.positions
        return self.channel_step if self.bands > 1 else self.channels * self.position_step


def stays_in_cache(elements: int, tasks: int) -> bool:
    """Returns whether tasks that each read this much twice beat two passes over the tensor."""
    return elements <= (_CACHED_GROUP if tasks >= _ENOUGH_TASKS else BLOCK)


def cut(
    batch: int,
    channels: int,
    positions: int,
    group_size: int,
    planar: bool,
    small_block: int = _SMALL_BLOCK,
) -> Grid:
    """Cuts blocks of whole groups if those fit in cache and fill the cores, or else plain ones."""
    groups = channels // group_size
    if planar:
        wanted = small_block // (group_size * positions)
    elif batch >= _ENOUGH_TASKS and channels <= 2 * _WIDEST and channels * positions <= 2 * BLOCK:
        wanted = groups  # A whole sample is one run of memory, and still fits in L2.
    else:
        has_cached_samples = batch > 1 and batch * channels * positions <= _CACHED_TENSOR
        narrowest = _NARROWEST // 2 if has_cached_samples else _NARROWEST
        wanted = min(max(BLOCK // positions, narrowest), _WIDEST) // group_size
    # Channels-last bands that shared a cache line would pass it to and fro between their threads.
    multiple = _LINE // math.gcd(_LINE, group_size)
    if planar or not multiple <= wanted < groups:
        multiple = 1
    step = even_step(groups, wanted - wanted % multiple, multiple) * group_size
    whole = Grid(batch, channels, positions, step, positions, fused=True, planar=planar)
    if stays_in_cache(step * positions, whole.tasks):
        return whole
    return plain_blocks(batch, channels, positions, planar)


def plain_blocks(
    batch: int,
    channels: int,
    positions: int,
    planar: bool,
    size: int = BLOCK,
    sums_positions: bool = False,
) -> Grid:
    """Cuts the tensor into blocks of about `size` elements.

    With `sums_positions`, each band of channels costs a row of partial sums, so bands are wider.
    """
    if planar:
        fewest_channels = min(channels, _FEWEST_CHANNELS) if sums_positions else 1
        position_step = even_step(positions, size // fewest_channels, WHOLE_VECTORS)
        channel_step = even_step(channels, max(size // position_step, fewest_channels))
    else:
        channel_step = even_step(channels, _WIDEST, WHOLE_VECTORS)
        rows = max(size // channel_step, _FEWEST_ROWS)
        position_step = even_step(positions, rows, TERMS_DOWN_COLUMN)
    return Grid(batch, channels, positions, channel_step, position_step, fused=False, planar=planar)
