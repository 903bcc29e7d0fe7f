"""Cuts and schedules the gradient of a convolution's weight.

Blocks, and the parts that have a partial sum each, follow from the shape alone. So do the result's
bits and the memory of those sums. Further threads share out the slabs and the bands.
"""

from typing import NamedTuple

from normkit._core.convolution import ConvolutionProblem
from normkit._core.winograd import DIRECT, Tiling
from normkit._cpu.kernels.convolution.transforms import product_pitch
from normkit._cpu.kernels.convolution.weight_gradient import control
from normkit._cpu.kernels.convolution.weight_gradient.product import FEWEST_ROWS
from normkit._cpu.run import Launch, Run, Schedule, fields_of
from normkit._cpu.schedules import convolution
from normkit._cpu.schedules.convolution_blocks import pitch_for, power_of_two_within
from normkit._cpu.schedules.convolution_direct import cut_for
from normkit._cpu.schedules.grid import divide_up, even_step, round_up
from normkit._cpu.simd.generated import LANES, LINE, odd_lines
from normkit._cpu.steps import CONVOLVE, MERGE

# A block has this many tiles. Its sums are transformed back once, but their rounding grows with it.
_BLOCK, _DIRECT_BLOCK = 128, 96
# A volume's block gathers two planes more than it has. Even more planes would make strips short.
_PLANES = 6
# A slab's transformed tiles stay in a core's cache with this many values each, at all points.
_VALUES_PER_TILE, _VALUES_PER_DIRECT_TILE = 1152, 512
# A partial sum should serve this many tiles, since it is written and read once more. All partial
# sums together have up to this many values, unless a single one has more.
_TILES_PER_PART, _MOST_PARTIAL_VALUES, _MOST_PARTS = 256, 1 << 22, 64
# A part with more blocks sums them in float64, since equal terms would all round the same way.
_MOST_BLOCKS_IN_FLOAT32 = 64
# A thread's transformed dy has up to this many values.
_MOST_UPSTREAM = 1 << 21
# These costs are for one value, and in the unit of the forward pass's.
_PER_UPSTREAM_VALUE, _PER_PRODUCT_VALUE, _PER_MERGED_VALUE = 0.6, 0.3, 1.0
# The loops around a tile cost this much, which matters for a single narrow pixel.
_PER_TILE = 30


class Shares(NamedTuple):
    """Tasks share out the slabs and the bands in this many parts."""

    channel_parts: int
    band_parts: int


class GradientCut:
    """The sizes that follow from a problem and a tiling. `control.Settings` explains most."""

    def __init__(self, problem: ConvolutionProblem, tiling: Tiling) -> None:
        self.forward = forward = cut_for(problem, tiling)
        self.problem, self.tiling, tiles = problem, tiling, forward.tiles
        down, across, taps = tiling
        is_direct = tiling == DIRECT
        places = forward.places if is_direct else taps * down.length * across.length
        self.slab = even_step(problem.channels, max(self._widest_slab(), LINE), LINE)
        self.slabs = divide_up(problem.channels, self.slab)
        self.rows = forward.places * self.slab
        self.slab_pitch = round_up(places * self.slab, FEWEST_ROWS) * forward.band
        self.weights = forward.phases * forward.bands * self.slabs * self.slab_pitch

        size, depth = _DIRECT_BLOCK if is_direct else _BLOCK, problem.output_size.depth
        planes = _PLANES if tiles.extra_planes else 1
        self.block_tiles = even_step(tiles.tiles, size // min(planes, depth))
        self.block_planes = even_step(depth, size // self.block_tiles)
        self.tile_blocks = divide_up(tiles.tiles, self.block_tiles)
        self.plane_blocks = divide_up(depth, self.block_planes)
        self.blocks = self.tile_blocks * self.plane_blocks
        worthwhile = tiles.tiles * depth // _TILES_PER_PART
        parts = min(self.blocks, worthwhile, _MOST_PARTIAL_VALUES // self.weights, _MOST_PARTS)
        self.parts = power_of_two_within(parts)
        self.panel_pitch = odd_lines(self.block_tiles * self.block_planes * forward.band)

    def _widest_slab(self) -> int:
        if self.tiling == DIRECT:
            return _VALUES_PER_DIRECT_TILE // self.forward.places
        # With few output channels, reading whole pixels matters more than the product.
        factor = 4 if self.problem.out_channels <= LINE else 1
        return factor * _VALUES_PER_TILE // self.tiling.points

    def shares(self, threads: int) -> Shares:
        """Returns the shares that finish first on these threads."""
        bands = self.forward.bands
        fitting = _MOST_UPSTREAM // (self.forward.phases * self.tiling.points * self.panel_pitch)
        fewest = divide_up(bands, max(fitting, 1))
        choices = [
            Shares(channel_parts, band_parts)
            for channel_parts in range(1, min(self.slabs, threads) + 1)
            for band_parts in range(fewest, min(bands, fewest * threads) + 1)
        ]
        return min(choices, key=lambda choice: self.duration(choice, threads))

    def duration(self, shares: Shares, threads: int) -> float:
        """Returns the cost of the thread with the most tasks, if each task were the largest."""
        forward, tiles = self.forward, self.forward.tiles
        channel_parts, band_parts = shares
        slabs, bands = divide_up(self.slabs, channel_parts), divide_up(forward.bands, band_parts)
        rows, columns = slabs * self.rows, forward.phases * bands * forward.band
        slots = self.block_tiles * self.block_planes
        gathered = slots + self.block_tiles * min(tiles.extra_planes, forward.used_taps - 1)
        per_point = forward.per_gathered_value * gathered * round_up(rows, LANES)
        per_point += _PER_UPSTREAM_VALUE * slots * columns
        per_sum = forward.used_taps * slots / LANES + tiles.taps * _PER_PRODUCT_VALUE
        per_point += rows * columns * per_sum
        tasks = self.parts * channel_parts * band_parts
        per_block = self.tiling.points * per_point + _PER_TILE * slots * forward.phases
        per_task = divide_up(self.blocks, self.parts) * per_block
        merging = _PER_MERGED_VALUE * self.parts * self.weights / threads
        return divide_up(tasks, threads) * per_task + merging

    def settings(self, threads: int) -> control.Settings:
        forward, tiles = self.forward, self.forward.tiles
        channel_parts, band_parts = self.shares(threads)
        pixel_pitch = self.slab if self.tiling == DIRECT else pitch_for(self.slab)
        strip_tiles = min(
            forward.strip_tiles_for(pixel_pitch), self.block_tiles + tiles.extra_tiles
        )
        # A last group of rows, and the copy of a direct tile, reach past the end of a slot.
        slot_pitch = pitch_for(self.rows)
        slots = (self.block_planes + tiles.extra_planes) * self.block_tiles + tiles.extra_tiles + 1
        return control.Settings(
            fused=int(self.blocks == 1),
            parts_of_tiles=self.parts,
            channel_parts=channel_parts,
            band_parts=band_parts,
            tile_blocks=self.tile_blocks,
            plane_blocks=self.plane_blocks,
            block_tiles=self.block_tiles,
            block_planes=self.block_planes,
            strip_tiles=strip_tiles,
            slab=self.slab,
            slabs=self.slabs,
            piece=min(convolution.piece_for(convolution.places_of(forward)), self.slab),
            bands=forward.bands,
            band_width=forward.band,
            pixel_pitch=pixel_pitch,
            slot_pitch=slot_pitch,
            staged_pitch=forward.staged_pitch(strip_tiles, pixel_pitch),
            point_pitch=odd_lines(slots * slot_pitch),
            panel_pitch=self.panel_pitch,
            slab_pitch=self.slab_pitch,
            part_pitch=odd_lines(self.weights),
            bias_pitch=round_up(forward.bands * forward.band, LINE),
        )


def schedule_weight_gradient(problem: ConvolutionProblem, tiling: Tiling, threads: int) -> Schedule:
    cut = GradientCut(problem, tiling)
    forward, settings = cut.forward, cut.settings(threads)
    places, band = convolution.places_of(forward), forward.band
    own_bands = forward.phases * divide_up(forward.bands, settings.band_parts)
    partials = (
        forward.phases * cut.slab_pitch if settings.fused else cut.parts * settings.part_pitch
    )
    is_wide = cut.blocks > _MOST_BLOCKS_IN_FLOAT32 * cut.parts
    lengths = control.Lengths(
        upstream_length=own_bands * tiling.points * cut.panel_pitch,
        products_length=round_up(cut.slab, FEWEST_ROWS) * product_pitch(tiling, band),
        partials_length=0 if is_wide else partials,
        wide_partials_length=partials if is_wide else 0,
        bias_partials_length=cut.parts * cut.slabs * settings.bias_pitch,
        merged_length=settings.piece * places.filter_size * band,
        band_length=band,
    )
    constants = control.Constants(
        tiling=tiling,
        band=band,
        partials="wide_partials" if is_wide else "partials",
        is_direct=tiling == DIRECT,
        swaps_channels=problem.swaps_channels,
        square_side=convolution.side_for_weights(forward),
    )
    launches = [Launch(CONVOLVE, cut.parts * settings.channel_parts * settings.band_parts)]
    if not settings.fused:
        launches.append(Launch(MERGE, forward.bands * cut.slabs))
    run = Run(
        control.KERNEL,
        launches,
        size=convolution.work_of(forward),
        compute_dtype="float32",
        arrays=problem.parameter_gradients | problem.gradient_inputs,
        settings=convolution.geometry_of(forward) | fields_of(settings, places),
        constants=fields_of(constants, convolution.gathering_constants(problem, cut.slab)),
        lengths=fields_of(
            lengths,
            convolution.gathering_lengths(forward, settings.staged_pitch, settings.point_pitch),
        ),
        numbers=problem.before.numbers,
    )
    return (run,)
