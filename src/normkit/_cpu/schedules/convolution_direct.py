"""Cuts a convolution that has no transform. Its tiles are single pixels, or short columns."""

import math
import sys
from functools import cached_property

from normkit._core.convolution import ConvolutionProblem, LayerKind, as_volume
from normkit._core.winograd import DIRECT, Tiling
from normkit._cpu.kernels.convolution.depthwise import COLUMNS
from normkit._cpu.kernels.convolution.product import TILES
from normkit._cpu.kernels.convolution.strips import Blocks, Pitches
from normkit._cpu.schedules.convolution_blocks import Cut, TileSizes, pitch_for
from normkit._cpu.schedules.grid import even_step, round_up
from normkit._cpu.simd.generated import LANES, odd_lines

# A block has as many pixels as stay in a core's cache, within these limits.
_FEWEST_PIXELS, _MOST_PIXELS, _VALUES_IN_CORE_CACHE = 24, 192, 1 << 17
# The rows of a depthwise tile share most of what is staged. Its block has about this many results.
_DEPTHWISE_ROWS, _DEPTHWISE_VALUES = 8, 1 << 16


class DirectCut(Cut):
    widest_chunk = 256  # Most results are then written in whole rows.
    longest_strip = _MOST_PIXELS
    per_gathered_value, per_scattered_value = 0.25, 0.6
    per_moved_value = 0.5

    @property
    def places(self) -> int:
        return math.prod(self.problem.filter_shape)

    @property
    def pixel_pitch(self) -> int:
        """The pixels under one row of the filter are adjacent, and so are copied together."""
        return self.problem.channels

    @property
    def tile_sizes(self) -> TileSizes:
        return TileSizes(1, 1, as_volume(self.problem.filter_shape, 1))

    @property
    def pixels_per_result(self) -> tuple[float, float]:
        return self.staged_per_tile / self.tiles.tile_height, 0

    @cached_property
    def _block_size(self) -> int:
        size = min(_MOST_PIXELS, _VALUES_IN_CORE_CACHE // self.slot_pitch)
        return max(size // TILES * TILES, _FEWEST_PIXELS)

    def pitches(self, blocks: Blocks) -> Pitches:
        """The table `computed` holds a whole block, and the unused end of its last group."""
        slots = blocks.block_planes * blocks.block_tiles + max(TILES, COLUMNS)
        return super().pitches(blocks)._replace(computed_pitch=odd_lines(slots * self.chunk))


class DepthwiseCut(DirectCut):
    """A task has all channels, since its staging is most of its work."""

    band = LANES
    widest_chunk = sys.maxsize
    per_moved_value = 0.7  # No long product hides the wait for memory.

    @property
    def pixel_pitch(self) -> int:
        return pitch_for(self.problem.channels)

    @property
    def tile_sizes(self) -> TileSizes:
        inputs, stride = as_volume(self.problem.filter_shape, 1), self.problem.stride
        per_row = inputs.depth * (COLUMNS * stride.width + inputs.width) * self.pixel_pitch
        fitting = (_VALUES_IN_CORE_CACHE // per_row - inputs.height) // stride.height + 1
        most = max(min(fitting, _DEPTHWISE_ROWS // stride.height), 1)
        rows = even_step(self.problem.output_size.height, most)
        height = (rows - 1) * stride.height + inputs.height
        return TileSizes(rows, 1, inputs._replace(height=height))

    @property
    def products(self) -> int:
        # Without a sum over channels, staging and storing take longer than multiplying.
        return 4 * self.tiles.tile_height * super().products

    @cached_property
    def _block_size(self) -> int:
        size = _DEPTHWISE_VALUES // (self.tiles.tile_height * self.chunk)
        return min(max(size // COLUMNS, 1) * COLUMNS, _MOST_PIXELS)

    @property
    def _per_band(self) -> float:
        return self.tiles.tile_height * (self.places + self.per_scattered_value * self.band)

    def strip_tiles_for(self, pixel_pitch: int) -> int:
        return round_up(super().strip_tiles_for(pixel_pitch), COLUMNS)

    def staged_pitch(self, tiles: int, pixel_pitch: int) -> int:
        return super().staged_pitch(round_up(tiles, COLUMNS), pixel_pitch)

    def _most_band_parts(self, threads: int) -> int:
        return 1


def cut_for(problem: ConvolutionProblem, tiling: Tiling) -> Cut:
    if problem.kind is LayerKind.DEPTHWISE:
        return DepthwiseCut(problem, tiling)
    return DirectCut(problem, tiling) if tiling == DIRECT else Cut(problem, tiling)
