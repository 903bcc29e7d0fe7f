"""Cuts a convolution into tasks and blocks.

A task has a part of the tiles, of the planes and of the output channels. Parts follow the threads,
and change no bit of a result. Partial moments would, so they belong to *cells* of tiles and planes,
which follow from the shape alone. A cell lies in one block of tiles, or else is a whole part.
"""

import math
from functools import cached_property
from typing import NamedTuple

from normkit._core.convolution import ConvolutionProblem, Volume, as_volume
from normkit._core.winograd import IDENTITY, Tiling
from normkit._cpu.kernels.convolution.product import FEWER_TILES, MOST_REGISTERS, TILES, UNROLL
from normkit._cpu.kernels.convolution.strips import Blocks, Pitches, Tiles
from normkit._cpu.schedules.grid import divide_up, even_step, round_up
from normkit._cpu.simd.generated import LANES, LINE, odd_lines

# This many output channels are scattered together, so that a pixel's stores fill whole lines.
_CHUNK = 64
# A block has up to this many tiles. Weights that do not stay in a core's cache need the larger
# block, or the product waits for them.
_BLOCK, _WIDE_BLOCK = 24, 48
_WEIGHTS_IN_CORE_CACHE = 1 << 20
# A thread's transformed tiles, and its staged strip, hold up to this many values.
_MOST_TRANSFORMED, _MOST_STAGED = 1 << 20, 1 << 16
_SHORTEST_STRIP, _LONGEST_STRIP = 4, 64
# The tiles have up to this many cells, and a small problem's cells allow this many tasks.
_MOST_CELLS, _ENOUGH_TASKS = 256, 128
# Two multiply-add units with a latency of four cycles need this many independent sums.
_SUMS_IN_FLIGHT = 8

PER_FETCHED_WEIGHT = 0.6
"""Each block fetches its weights again. That takes time if many threads do, or from memory."""


class _Parts(NamedTuple):
    tiles: int
    planes: int


class TileSizes(NamedTuple):
    height: int
    width: int
    inputs: Volume


def pitch_for(values: int) -> int:
    """Returns room for whole registers, whose multiples do not crowd into a few cache sets."""
    pitch = round_up(values, LANES)
    return odd_lines(pitch) if pitch % (8 * LINE) == 0 else pitch


def power_of_two_within(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _doublings(first: int, limit: int) -> list[int]:
    return [first << power for power in range((limit // first).bit_length())]


def _sums_per_tile(registers: int) -> float:
    return max(registers, _SUMS_IN_FLIGHT / TILES)


class Cut:
    """The sizes that follow from a problem and a tiling with transforms."""

    widest_chunk = _CHUNK
    longest_strip = _LONGEST_STRIP
    # Gathering and scattering one transformed value take as long as this many multiply-adds of
    # whole registers, which are the unit of all costs.
    per_gathered_value, per_scattered_value = 1.1, 0.8
    per_moved_value = 0.8  # A value of the input or of the result passes through a table.

    def __init__(self, problem: ConvolutionProblem, tiling: Tiling) -> None:
        self.problem, self.tiling = problem, tiling
        self.phases = math.prod(problem.interleaving.phases)
        self.bands = divide_up(problem.out_channels, self.band)
        self.chunk = self.band * min(max(self.widest_chunk // self.band, 1), self.bands)
        self.terms = round_up(self.places * problem.filter_channels, UNROLL)
        self.slot_pitch = pitch_for(self.terms)
        self.panel_pitch = odd_lines(tiling.taps * self.terms * self.band)
        self.weights = self.phases * self.bands * tiling.points * self.panel_pitch
        """This is the count of transformed weights."""
        self.tiles = self._tiles()
        self.staged_rows = self.tiles.inputs_deep * self.tiles.inputs_down
        is_one_plane = problem.input_size.depth == problem.output_size.depth == 1
        self.used_taps = 1 if is_one_plane and self.tiles.extra_planes else tiling.taps
        """A volume of one plane has only padding under its other taps."""

    @cached_property
    def band(self) -> int:
        registers = divide_up(self.problem.out_channels, LANES)
        widest_first = range(MOST_REGISTERS, 0, -1)
        return LANES * min(
            widest_first, key=lambda each: divide_up(registers, each) * _sums_per_tile(each)
        )

    @property
    def places(self) -> int:
        """A transformed tile has this many values for each channel, at each point."""
        return 1

    @property
    def pixel_pitch(self) -> int:
        return pitch_for(self.problem.channels)

    @property
    def tile_sizes(self) -> TileSizes:
        down, across, _ = self.tiling
        return TileSizes(down.outputs, across.outputs, Volume(1, down.points, across.points))

    def _tiles(self) -> Tiles:
        problem, taps, (height, width, inputs) = self.problem, self.tiling.taps, self.tile_sizes
        size, is_sequence = problem.output_size, self.tiling.down == IDENTITY
        extra_tiles = taps - 1 if is_sequence else 0
        per_line = divide_up(size.width, problem.dilation * width) + extra_tiles
        lines = divide_up(size.height, height) * problem.dilation
        return Tiles(
            tile_height=height,
            tile_width=width,
            inputs_deep=inputs.depth,
            inputs_down=inputs.height,
            inputs_across=inputs.width,
            filter_height=as_volume(problem.filter_shape, 1).height,
            taps=taps,
            extra_planes=0 if is_sequence else taps - 1,
            extra_tiles=extra_tiles,
            tiles_across=per_line,
            lines=lines,
            tiles=problem.samples * lines * per_line,
        )

    @property
    def products(self) -> int:
        return self.tiles.tiles * self.problem.output_size.depth * self.weights

    def pitches(self, blocks: Blocks) -> Pitches:
        # The last group of the product may read a few slots past the block's own.
        slots = (blocks.block_planes + self.tiles.extra_planes) * blocks.block_tiles
        slots += self.tiles.extra_tiles + FEWER_TILES
        return Pitches(
            terms=self.terms,
            pixel_pitch=self.pixel_pitch,
            slot_pitch=self.slot_pitch,
            staged_pitch=self.staged_pitch(blocks.strip_tiles, self.pixel_pitch),
            computed_pitch=odd_lines(blocks.strip_tiles * self.tiles.tile_width * self.chunk),
            chunk_pitch=self.chunk,
            point_pitch=odd_lines(slots * self.slot_pitch),
            panel_pitch=self.panel_pitch,
        )

    def staged_pitch(self, tiles: int, pixel_pitch: int) -> int:
        step = self.tiles.tile_width * self.problem.stride.width
        return odd_lines(((tiles - 1) * step + self.tiles.inputs_across) * pixel_pitch)

    @property
    def staged_per_tile(self) -> int:
        """The count of pixels that a strip stages for each of its tiles."""
        return self.staged_rows * self.tiles.tile_width * self.problem.stride.width

    @property
    def pixels_per_result(self) -> tuple[float, float]:
        """The pixels of the input, and of the result, that pass through tables for each result."""
        return 1, 1

    def _most_band_parts(self, threads: int) -> int:
        return min(self.bands, threads)

    def blocks(self, threads: int) -> Blocks:
        """Returns the blocks with the parts that finish first on these threads."""
        fewest, cells = self._fewest_parts, self._cells
        choices = [
            self._blocks_of(_Parts(tile_parts, plane_parts))._replace(band_parts=band_parts)
            for tile_parts in _doublings(fewest.tiles, min(cells.tiles, fewest.tiles * threads))
            for plane_parts in _doublings(fewest.planes, min(cells.planes, fewest.planes * threads))
            for band_parts in range(1, self._most_band_parts(threads) + 1)
        ]
        return min(choices, key=lambda blocks: self.duration(blocks, threads, PER_FETCHED_WEIGHT))

    @cached_property
    def _block_size(self) -> int:
        size = _BLOCK if self.weights <= _WEIGHTS_IN_CORE_CACHE else _WIDE_BLOCK
        if self.tiles.tile_height == 1:  # A sequence's tiles have few points, so more of them fit.
            size *= 2
        elif self.tiles.extra_planes and self.band == LANES and self.terms <= 2 * LANES:
            size *= 2  # So do a narrow volume's, whose strips would otherwise be very short.
        return max(
            min(size, _MOST_TRANSFORMED // (self.tiling.points * self.slot_pitch)), 2 * TILES
        )

    def strip_tiles_for(self, pixel_pitch: int) -> int:
        fitting = _MOST_STAGED // (self.staged_per_tile * pixel_pitch)
        return min(max(fitting, _SHORTEST_STRIP), self.longest_strip)

    @cached_property
    def _block(self) -> _Parts:
        """A full block. More planes make the ring smaller, and more tiles make strips longer."""
        planes = min(self.problem.output_size.depth, 3 if self.tiles.extra_planes else 1)
        return _Parts(self._block_size // planes // 2 * 2, planes)

    @cached_property
    def _fewest_parts(self) -> _Parts:
        """Each part has one block of tiles, unless that would make too many."""
        blocks = (2 * self.tiles.tiles - 1) // self._block.tiles
        # A power of two fills any smaller one of threads evenly.
        return _Parts(min(power_of_two_within(blocks), _MOST_CELLS), 1)

    @cached_property
    def _cells(self) -> _Parts:
        """Cuts the parts further, as far as the most threads could need."""
        fewest = self._fewest_parts.tiles
        wanted = _ENOUGH_TASKS // self._most_band_parts(threads=self.bands)
        planes = power_of_two_within(min(self.problem.output_size.depth, _ENOUGH_TASKS // fewest))
        tiles = power_of_two_within(min(self.tiles.tiles // FEWER_TILES, wanted // planes))
        return _Parts(max(tiles, fewest), planes)

    def _blocks_of(self, parts: _Parts) -> Blocks:
        tiles, depth = self.tiles, divide_up(self.problem.output_size.depth, parts.planes)
        count = min(2 * divide_up(tiles.tiles, 2 * parts.tiles), tiles.tiles)
        block_tiles = even_step(count, self._block.tiles, 2)
        planes = max(self._block.planes, self._block_size * 3 // 4 // block_tiles)
        if self.phases > 1:  # The order of a cell's sums would follow the block's planes.
            planes = 1
        return Blocks(
            tile_parts=parts.tiles,
            plane_parts=parts.planes,
            band_parts=1,
            tile_cells=self._cells.tiles,
            plane_cells=self._cells.planes,
            bands=self.bands,
            band_width=self.band,
            chunk_bands=self.chunk // self.band,
            block_tiles=block_tiles,
            block_planes=even_step(depth, planes),
            strip_tiles=min(
                self.strip_tiles_for(self.pixel_pitch), block_tiles + tiles.extra_tiles
            ),
        )

    @property
    def _per_band(self) -> float:
        """The cost of multiplying and scattering one band of a tile, at one point."""
        products = self.used_taps * self.terms * _sums_per_tile(self.band // LANES)
        return products + self.per_scattered_value * self.band

    def duration(self, blocks: Blocks, threads: int, per_fetched_weight: float) -> float:
        """Returns the cost of the thread with the most tasks, if each task were the largest."""
        tiles, points = self.tiles, self.tiling.points
        count = 2 * divide_up(tiles.tiles, 2 * blocks.tile_parts)
        planes = divide_up(self.problem.output_size.depth, blocks.plane_parts)
        per_band = self._per_band
        block = blocks.block_tiles * blocks.block_planes
        per_band += per_fetched_weight * self.used_taps * self.terms * self.band / block
        input_planes = planes + min(tiles.extra_planes, self.used_taps - 1)
        gathered = input_planes * round_up(self.terms, LANES)
        per_point = planes * self.phases * divide_up(self.bands, blocks.band_parts) * per_band
        per_point += self.per_gathered_value * gathered
        tasks = blocks.tile_parts * blocks.plane_parts * blocks.band_parts
        return divide_up(tasks, threads) * count * points * per_point
