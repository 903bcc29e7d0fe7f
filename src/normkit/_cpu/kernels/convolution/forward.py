"""The convolution's control code and tables.

A task has a part of the tiles, of the planes and of the output channels. It walks through its
planes with a ring of transformed tiles, so that it transforms each plane of the input once.
"""

from typing import NamedTuple

from normkit._core.convolution import COEFFICIENTS
from normkit._core.slots import CHANNELS, ELEMENTS, ITEM_BYTES
from normkit._core.winograd import Tiling
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job
from normkit._cpu.kernels.blocks import row_of
from normkit._cpu.kernels.convolution import depthwise, gathering, norms, scattering, statistics
from normkit._cpu.kernels.convolution.depthwise import FilterRow
from normkit._cpu.kernels.convolution.product import FEWER_TILES, TILES, Product, multiply
from normkit._cpu.kernels.convolution.scattering import Chunk
from normkit._cpu.kernels.convolution.strips import (
    Site,
    cell_of,
    first_tile,
    site_of_channels,
    steps_of,
    strip_at,
)
from normkit._cpu.kernels.convolution.transforms import Span, transform_inputs
from normkit._cpu.run import COMPUTE, Kernel, Sharing, Table
from normkit._cpu.simd.generated import LANES, LINE
from normkit._cpu.steps import MERGE, PREPARE

# One round of the product's inner loop uses this many weights for each prefetch that it makes.
_WEIGHTS_PER_PREFETCH = 64
_ITEM_BYTES = ITEM_BYTES["float32"]


class Settings(NamedTuple):
    after_eps: float


class Constants(NamedTuple):
    normalizes: bool
    tiling: Tiling
    band: int
    chunk: int  # Only the transforms are compiled for it.
    is_direct: bool
    is_depthwise: bool
    streams: bool
    along_row: FilterRow | None
    planar: bool = False  # The rows of every formula's tile are pixels.


class Lengths(NamedTuple):
    products_length: int
    computed_length: int
    channels_length: int
    coefficients_length: int
    out_channels_length: int
    partials_length: int


_COEFFICIENT = Table(
    CHANNELS, "coefficients_length", COMPUTE, Sharing.SHARED, start="sample_channel_index"
)
_TABLES = {
    **gathering.TABLES,
    "products": Table(ELEMENTS, "products_length", COMPUTE),
    "computed": Table(
        ELEMENTS, "computed_length", COMPUTE, start="computed_start", stride="chunk_pitch"
    ),
    "finished": Table(
        ELEMENTS, "computed_length", COMPUTE, start="table_start", stride="table_stride"
    ),
    **norms.TABLES,
    **dict.fromkeys(COEFFICIENTS, _COEFFICIENT),
    "after_rstd": Table(
        CHANNELS, "out_channels_length", COMPUTE, Sharing.SHARED, start="first_channel"
    ),
    "partials": Table(CHANNELS, "partials_length", sharing=Sharing.SHARED),
}


class _Part(NamedTuple):
    first_cell: int  # These are the cells of the tiles.
    end_cell: int
    first_plane: int
    end_plane: int
    first_band: int
    end_band: int
    first_tap: int  # The other taps would read only planes of the padding.
    end_tap: int


class _Block(NamedTuple):
    """The same tiles in a few planes of the result."""

    tile: int
    tiles: int
    plane: int
    planes: int
    first_slot: int  # Its first plane of the input lies here in the ring.
    slots: int


@inline
def _prefetching(job: Job, block: _Block) -> tuple[int, int]:
    """Returns the product's `ahead_start` and `ahead_step`.

    A pointwise layer with few weights waits for its tensors instead. So its product fetches the
    larger of this block's result and the next block's input.
    """
    groups = (block.tiles * block.planes + TILES - 1) // TILES
    if not job.streams:
        return 0, least((_WEIGHTS_PER_PREFETCH + groups - 1) // groups, LINE)
    width = most(job.channels, job.out_channels)
    if job.out_channels == width:
        ahead_start = job.y_address + _ITEM_BYTES * block.tile * width
    else:
        ahead_start = job.x_address + _ITEM_BYTES * (block.tile + block.tiles) * width
    prefetches = groups * job.terms * job.bands * job.band_width // _WEIGHTS_PER_PREFETCH
    return ahead_start, least(block.tiles * width // most(prefetches, 1) + 1, LINE)


@inline
def _finish_block(job: Job, part: _Part, block: _Block, phase: int) -> None:
    """Multiplies and scatters a block that has been gathered, a chunk of bands at a time."""
    count = block.tiles * block.planes
    # Two groups of fewer tiles are quicker than a full one and one that is half empty.
    even_count = (count + 1) // 2 * 2
    left_over = even_count % TILES
    in_smaller_groups = 2 * FEWER_TILES if left_over == 2 else left_over
    in_full_groups = most(even_count - in_smaller_groups, 0)
    ahead_start, ahead_step = _prefetching(job, block)
    tap_step = block.tiles if job.extra_planes > 0 else 1
    for band in steps_of(part.first_band, part.end_band, job.chunk_bands):
        end = least(band + job.chunk_bands, part.end_band)
        product = Product(
            length=count,
            in_full_groups=in_full_groups,
            first_slot=block.first_slot,
            slots=block.slots,
            tap_step=tap_step,
            first_tap=part.first_tap,
            end_tap=part.end_tap,
            first_band=phase * job.bands + band,
            end_band=phase * job.bands + end,
            ahead_start=ahead_start,
            ahead_step=ahead_step,
        )
        if not job.is_depthwise:
            multiply(job, product)
        first_channel = band * job.band_width
        channels = least(end * job.band_width, job.out_channels) - first_channel
        chunk = Chunk(first_channel, channels, phase)
        for index in range(block.planes):
            tile, plane = block.tile, block.plane + index
            scattering.scatter(job, tile, tile + block.tiles, plane, index * block.tiles, chunk)


@inline
def _gather(job: Job, tile: int, end: int, plane: int, slot: int) -> None:
    """Transforms the tiles from `tile` to `end` of one plane, into the slots from `slot` on.

    A depthwise filter is applied at once, and so leaves no work for the product.
    """
    while tile < end:
        strip = strip_at(job, tile, end)
        gathering.stage(job, strip, plane, 0, job.channels)
        if job.is_depthwise:
            rows = least(job.tile_height, job.out_height - strip.top)
            depthwise.convolve(job, depthwise.Pixels(slot, rows, strip.tiles))
        else:
            transform_inputs(job, Span(slot, strip.tiles, job.terms))
        tile += strip.tiles
        slot += strip.tiles


@inline
def _walk_planes(job: Job, part: _Part, tile: int, tiles: int) -> None:
    first, end = part.first_plane, part.end_plane
    ring_planes, gathered = job.block_planes + job.extra_planes, first + part.first_tap
    slots = ring_planes * tiles + job.extra_tiles
    end_of_inputs = least(tile + tiles + job.extra_tiles, job.tiles)
    for plane in steps_of(first, end, job.block_planes):
        planes = least(job.block_planes, end - plane)
        while gathered < plane + planes + least(job.extra_planes, part.end_tap - 1):
            slot = (gathered - first) % ring_planes * tiles
            input_plane = gathered * job.stride_depth - job.pad_depth
            _gather(job, tile, end_of_inputs, input_plane, slot)
            gathered += 1
        first_slot = (plane - first) % ring_planes * tiles
        block = _Block(tile, tiles, plane, planes, first_slot, slots)
        for phase in range(job.phases_deep * job.phases_down * job.phases_across):
            _finish_block(job, part, block, phase)


@inline
def _part_for(job: Job, task: int) -> _Part:
    """Adjacent tasks share their weights, so that a thread needs few of them."""
    band_part = task // (job.tile_parts * job.plane_parts)
    plane_part = task // job.tile_parts % job.plane_parts
    first_plane = plane_part * job.out_depth // job.plane_parts
    end_plane = (plane_part + 1) * job.out_depth // job.plane_parts
    cells, first_tap, end_tap = job.tile_cells // job.tile_parts, 0, job.taps
    if job.extra_planes > 0:
        first_tap = most(job.pad_depth - (end_plane - 1), 0)
        end_tap = least(job.in_depth + job.pad_depth - first_plane, job.taps)
    return _Part(
        task % job.tile_parts * cells,
        (task % job.tile_parts + 1) * cells,
        first_plane,
        end_plane,
        band_part * job.bands // job.band_parts,
        (band_part + 1) * job.bands // job.band_parts,
        first_tap,
        end_tap,
    )


@inline
def _clear_partials(job: Job, part: _Part) -> None:
    first, end = part.first_band * job.band_width, part.end_band * job.band_width
    first_plane_cell = cell_of(part.first_plane, job.out_depth, job.plane_cells)
    for cell in range(part.first_cell, part.end_cell):
        for index in range(job.plane_cells // job.plane_parts):
            statistics.clear_partials(job, cell, first_plane_cell + index, first, end)


@inline
def _convolve(job: Job, task: int) -> None:
    part = _part_for(job, task)
    if job.partial_kinds > 0:
        _clear_partials(job, part)
    if job.pixel_pitch > job.channels and job.channels % LANES != 0:
        # The transform reads whole registers.
        gathering.clear_staged(job, 0, job.inputs_deep * job.inputs_down * job.staged_pitch)
    end = first_tile(job, part.end_cell)
    for tile in steps_of(first_tile(job, part.first_cell), end, job.block_tiles):
        if job.out_of_range[0] == 0:
            _walk_planes(job, part, tile, least(job.block_tiles, end - tile))


@inline
def _control(job: Job, steps: int, task: int) -> None:
    if steps == PREPARE:
        if task == 0:
            norms.read_running_after(job, row_of(job.out_channels), site_of_channels(0, 0))
        if job.normalizes:
            norms.prepare(job, task)
    elif (steps == MERGE) & job.measures:
        statistics.merge(job, task)
    elif steps == MERGE:
        statistics.add_up(job, task)
    else:
        _convolve(job, task)


_SWEEPS = (
    *gathering.SWEEPS,
    depthwise.convolve,
    multiply,
    *scattering.SWEEPS,
    *norms.SWEEPS,
    norms.read_running_after,
    statistics.add_pixels,
)
KERNEL = Kernel("convolution.forward", _control, _SWEEPS, _TABLES, Site, widens=False)
