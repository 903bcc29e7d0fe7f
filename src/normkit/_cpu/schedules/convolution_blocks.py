"""Cuts a convolution into tasks and blocks.

The parts of the tiles and of the planes depend on the shape alone, since each has partial sums of
its own. Only the parts of the output channels follow the threads, and they change no bit.
"""

from normkit._core.convolution import ConvolutionProblem
from normkit._core.winograd import IDENTITY, Tiling
from normkit._cpu.kernels.convolution.product import MOST_REGISTERS, TILES, UNROLL
from normkit._cpu.kernels.convolution.strips import Blocks, Tiles
from normkit._cpu.schedules.grid import divide_up, even_step
from normkit._cpu.simd.generated import LANES

_LINE = 16  # A cache line holds this many values.
# This many output channels are scattered together, so that a pixel's stores fill whole lines.
_CHUNK = 64
# A block has up to this many tiles. Weights that do not stay in a core's cache need the larger
# block, or the product waits for them.
_BLOCK, _WIDE_BLOCK = 24, 48
_CACHED_WEIGHTS = 1 << 20
# A thread's transformed tiles, and its staged strip, hold up to this many values.
_MOST_TRANSFORMED, _MOST_STAGED = 1 << 20, 1 << 16
_SHORTEST_STRIP, _LONGEST_STRIP = 4, 64
# The partial sums have a row for each of up to this many parts.
_MOST_PARTS = 256
# Planes are shared out until there are this many parts, but no part gets fewer planes than this.
_ENOUGH_PARTS, _FEWEST_PLANES = 64, 8
# Two multiply-add units with a latency of four cycles need this many independent sums.
_SUMS_IN_FLIGHT = 8

# Gathering and scattering one transformed value take as long as this many multiply-adds of whole
# registers, which are the unit of all costs.
_PER_GATHERED_VALUE, _PER_SCATTERED_VALUE = 2.0, 1.6


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def odd_lines(count: int) -> int:
    """Rounds up to an odd number of cache lines, whose multiples fall into all the cache's sets."""
    return (divide_up(count, _LINE) | 1) * _LINE


def _power_of_two_within(limit: int) -> int:
    return 1 << max(limit, 1).bit_length() - 1


def _sums_per_tile(registers: int) -> float:
    return max(registers, _SUMS_IN_FLIGHT / TILES)


class Cut:
    """The sizes that follow from a problem and a tiling."""

    def __init__(self, problem: ConvolutionProblem, tiling: Tiling) -> None:
        self.problem, self.tiling = problem, tiling
        registers = divide_up(problem.out_channels, LANES)
        widest_first = range(MOST_REGISTERS, 0, -1)
        self.band = LANES * min(
            widest_first, key=lambda each: divide_up(registers, each) * _sums_per_tile(each)
        )
        self.bands = divide_up(problem.out_channels, self.band)
        self.chunk = self.band * min(max(_CHUNK // self.band, 1), self.bands)
        self.padded_channels = round_up(problem.channels, UNROLL)
        pitch = round_up(problem.channels, max(LANES, UNROLL))
        self.pixel_pitch = odd_lines(pitch) if pitch % (8 * _LINE) == 0 else pitch
        self.panel_pitch = odd_lines(tiling.taps * self.padded_channels * self.band)
        self.tiles = self._tiles()
        is_one_plane = problem.input_size.depth == problem.output_size.depth == 1
        self.used_taps = 1 if is_one_plane and self.tiles.extra_planes else tiling.taps
        """A volume of one plane has only padding under its other taps."""

    def _tiles(self) -> Tiles:
        problem, (down, across, taps) = self.problem, self.tiling
        size, is_sequence = problem.output_size, down == IDENTITY
        extra_tiles = taps - 1 if is_sequence else 0
        per_line = divide_up(size.width, problem.dilation * across.outputs) + extra_tiles
        lines = divide_up(size.height, down.outputs) * problem.dilation
        return Tiles(
            tile_height=down.outputs,
            tile_width=across.outputs,
            points_down=down.points,
            points_across=across.points,
            taps=taps,
            extra_planes=0 if is_sequence else taps - 1,
            extra_tiles=extra_tiles,
            tiles_across=per_line,
            lines=lines,
            tiles=problem.samples * lines * per_line,
        )

    @property
    def weights(self) -> int:
        """The count of transformed weights."""
        return self.bands * self.tiling.points * self.panel_pitch

    @property
    def products(self) -> int:
        return self.tiles.tiles * self.problem.output_size.depth * self.weights

    def blocks(self, threads: int) -> Blocks:
        """Returns the blocks with the parts of the bands that finish first on these threads."""
        whole = self._blocks_of_all_bands()
        choices = [whole._replace(band_parts=n) for n in range(1, min(self.bands, threads) + 1)]
        return min(choices, key=lambda blocks: self.duration(blocks, threads))

    def _blocks_of_all_bands(self) -> Blocks:
        tiles, depth, points = self.tiles, self.problem.output_size.depth, self.tiling.points
        limit = _BLOCK if self.weights <= _CACHED_WEIGHTS else _WIDE_BLOCK
        if tiles.tile_height == 1:  # A sequence's tiles have few points, so more of them fit.
            limit *= 2
        limit = max(min(limit, _MOST_TRANSFORMED // (points * self.pixel_pitch)), 2 * TILES)
        # More planes make the ring smaller, and more tiles make the strips longer.
        planes = min(depth, 3 if tiles.extra_planes else 1)
        per_plane = max(limit // planes // 2 * 2, 2)
        # A power of two fills any smaller one of threads evenly.
        parts = min(_power_of_two_within((2 * tiles.tiles - 1) // per_plane), _MOST_PARTS)
        pairs = divide_up(tiles.tiles, 2)
        parts = min(parts, _power_of_two_within(pairs))
        block_tiles = even_step(min(2 * divide_up(pairs, parts), tiles.tiles), per_plane, 2)
        planes = min(depth, max(planes, limit * 3 // 4 // block_tiles))
        longest = depth // max(planes, _FEWEST_PLANES if tiles.extra_planes else 1)
        plane_parts = _power_of_two_within(min(_ENOUGH_PARTS // parts, longest))
        staged_per_tile = tiles.points_down * tiles.tile_width * self.pixel_pitch
        strip = min(max(_MOST_STAGED // staged_per_tile, _SHORTEST_STRIP), _LONGEST_STRIP)
        return Blocks(
            tile_parts=parts,
            plane_parts=plane_parts,
            band_parts=1,
            bands=self.bands,
            band_width=self.band,
            chunk_bands=self.chunk // self.band,
            block_tiles=block_tiles,
            block_planes=even_step(divide_up(depth, plane_parts), planes),
            strip_tiles=strip,
        )

    def duration(self, blocks: Blocks, threads: int) -> float:
        """Returns the cost of the thread with the most tasks, if each task were the largest."""
        tiles, points = self.tiles, self.tiling.points
        count = 2 * divide_up(tiles.tiles, 2 * blocks.tile_parts)
        planes = divide_up(self.problem.output_size.depth, blocks.plane_parts)
        registers = self.band // LANES
        per_band = self.used_taps * self.padded_channels * _sums_per_tile(registers)
        per_band += _PER_SCATTERED_VALUE * self.band
        gathered = (planes + min(tiles.extra_planes, self.used_taps - 1)) * round_up(
            self.problem.channels, LANES
        )
        per_point = planes * divide_up(self.bands, blocks.band_parts) * per_band
        per_point += _PER_GATHERED_VALUE * gathered
        tasks = blocks.tile_parts * blocks.plane_parts * blocks.band_parts
        return divide_up(tasks, threads) * count * points * per_point
