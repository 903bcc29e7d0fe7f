"""The control code and the tables of the weight's gradient.

A task has a part of the blocks, of the slabs and of the bands. Only the first kind of part has a
partial sum of its own, and only the other two follow the threads.
"""

from typing import NamedTuple

from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._core.winograd import Tiling
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job
from normkit._cpu.kernels.convolution import gathering
from normkit._cpu.kernels.convolution.strips import Site, strip_at
from normkit._cpu.kernels.convolution.transforms import Span, transform_inputs
from normkit._cpu.kernels.convolution.weight_gradient import merging, upstream
from normkit._cpu.kernels.convolution.weight_gradient.product import Product, multiply
from normkit._cpu.kernels.convolution.weight_gradient.upstream import Bands
from normkit._cpu.run import COMPUTE, Kernel, Sharing, Table
from normkit._cpu.steps import MERGE


class Settings(NamedTuple):
    fused: int  # This is 1 if there is a single block, whose sums are merged while in cache.
    parts_of_tiles: int
    channel_parts: int
    band_parts: int
    tile_blocks: int  # The tiles and the planes are cut into this many blocks.
    plane_blocks: int
    block_tiles: int
    block_planes: int
    strip_tiles: int
    slab: int  # This many input channels are gathered together.
    slabs: int
    piece: int  # This many channels of a slab are merged together.
    bands: int
    band_width: int
    pixel_pitch: int  # This and the next three mean what they mean in the forward pass.
    slot_pitch: int
    staged_pitch: int
    point_pitch: int
    panel_pitch: int  # The transformed dy of two points lies this far apart.
    slab_pitch: int  # A partial sum has this many values for each slab and band.
    part_pitch: int
    bias_pitch: int


class Constants(NamedTuple):
    tiling: Tiling
    band: int
    partials: str  # This names the one of two tables that has the partial sums.
    is_direct: bool
    swaps_channels: bool
    square_side: int
    planar: bool = False  # The rows of every formula's tile are pixels.


class Lengths(NamedTuple):
    upstream_length: int
    products_length: int
    partials_length: int
    wide_partials_length: int
    bias_partials_length: int
    merged_length: int
    band_length: int


class _Block(NamedTuple):
    """The same tiles in a few planes of the result. Each plane has a run of slots."""

    part: int
    tile: int
    tiles: int
    plane: int
    planes: int
    adds: int


@inline
def _gather(job: Job, block: _Block, first_channel: int, channels: int) -> None:
    """Transforms the block's inputs in some channels. A tap never reads a plane of the padding."""
    end = least(block.tile + block.tiles + job.extra_tiles, job.tiles)
    for index in range(block.planes + job.extra_planes):
        plane = (block.plane + index) * job.stride_depth - job.pad_depth
        is_read = (job.extra_planes == 0) | ((plane >= 0) & (plane < job.in_depth))
        tile = block.tile if is_read else end
        while tile < end:
            strip = strip_at(job, tile, end)
            gathering.stage(job, strip, plane, first_channel, first_channel + channels)
            slot = index * block.tiles + tile - block.tile
            transform_inputs(job, Span(slot, strip.tiles, channels))
            tile += strip.tiles


@inline
def _slots_for(job: Job, block: _Block, tap: int) -> tuple[int, int, int]:
    """Returns the first slot and the end of those that a tap sums, and its shift."""
    if job.extra_tiles > 0:  # The last tiles have no results, and no inputs past them.
        return 0, least(block.tiles, job.tiles - block.tile - tap), tap
    if job.extra_planes == 0:
        return 0, block.planes * block.tiles, 0
    top = block.plane + tap - job.pad_depth
    first, end = most(-top, 0), least(block.planes, job.in_depth - top)
    return first * block.tiles, end * block.tiles, tap * block.tiles


@inline
def _add_slab(job: Job, block: _Block, slab: int, bands: Bands) -> None:
    channels = least(job.slab, job.channels - slab * job.slab)
    _gather(job, block, slab * job.slab, channels)
    for band in range(bands.first, bands.end):
        for phase in range(job.phases_deep * job.phases_down * job.phases_across):
            for tap in range(job.taps):
                first_slot, end_slot, shift = _slots_for(job, block, tap)
                product = Product(
                    rows=(job.places - 1) * job.slab + channels if job.is_direct else channels,
                    panel=phase * (bands.end - bands.first) + band - bands.first,
                    first_slot=first_slot,
                    end_slot=end_slot,
                    shift=shift,
                    tap=tap,
                    start=merging.partial_start(job, block.part, phase, band, slab),
                    adds=block.adds,
                )
                multiply(job, product)
        if job.fused:
            merging.merge(job, band, slab)


@inline
def _block_at(job: Job, part: int, index: int, adds: int) -> _Block:
    tile = index // job.plane_blocks * job.block_tiles
    plane = index % job.plane_blocks * job.block_planes
    tiles, planes = job.tiles - tile, job.out_depth - plane
    return _Block(
        part, tile, least(tiles, job.block_tiles), plane, least(planes, job.block_planes), adds
    )


@inline
def _sum_part(job: Job, task: int) -> None:
    part, band_part = task // (job.band_parts * job.channel_parts), task % job.band_parts
    channel_part = task // job.band_parts % job.channel_parts
    bands = Bands(
        band_part * job.bands // job.band_parts,
        (band_part + 1) * job.bands // job.band_parts,
        (part * job.slabs + channel_part) * job.bias_pitch,
    )
    for k in range(bands.first * job.band_width, bands.end * job.band_width):
        job.bias_partials[bands.sums_start + k] = 0.0
    # Whole registers and groups of rows are read, and a subnormal number there would be slow.
    gathering.clear_staged(job, 0, job.inputs_deep * job.inputs_down * job.staged_pitch)
    blocks = job.tile_blocks * job.plane_blocks
    first_block = part * blocks // job.parts_of_tiles
    for index in range(first_block, (part + 1) * blocks // job.parts_of_tiles):
        block = _block_at(job, part, index, index - first_block)
        for plane in range(block.planes):
            end = block.tile + block.tiles
            upstream.gather(job, block.tile, end, block.plane + plane, plane * block.tiles, bands)
        first_slab = channel_part * job.slabs // job.channel_parts
        for slab in range(first_slab, (channel_part + 1) * job.slabs // job.channel_parts):
            _add_slab(job, block, slab, bands)


@inline
def _control(job: Job, steps: int, task: int) -> None:
    if steps == MERGE:
        merging.merge(job, task // job.slabs, task % job.slabs)
    else:
        _sum_part(job, task)


_TABLES = {
    **gathering.TABLES,
    "upstream": Table(ELEMENTS, "upstream_length", COMPUTE),
    "products": Table(ELEMENTS, "products_length", COMPUTE),
    "partials": Table(ELEMENTS, "partials_length", COMPUTE, Sharing.BETWEEN_LAUNCHES),
    "wide_partials": Table(ELEMENTS, "wide_partials_length", sharing=Sharing.SHARED),
    "bias_partials": Table(CHANNELS, "bias_partials_length", sharing=Sharing.SHARED),
    "merged": Table(ELEMENTS, "merged_length", COMPUTE),
    "bias_totals": Table(CHANNELS, "band_length"),
}
_SWEEPS = *gathering.SWEEPS, *upstream.SWEEPS, multiply, *merging.SWEEPS
KERNEL = Kernel("convolution.weight_gradient", _control, _SWEEPS, _TABLES, Site, widens=False)
