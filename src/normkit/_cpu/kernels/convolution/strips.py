"""Says what the convolution is told, and finds a strip of tiles in the input and in the result.

Tiles are counted along a line, then by the phase of the dilation, then down, and then by sample.
A dilation of d is d independent sequences. A tile stands for the same place in every plane.
"""

from typing import NamedTuple

from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job


class Sizes(NamedTuple):
    samples: int
    channels: int
    out_channels: int
    in_depth: int
    in_height: int
    in_width: int
    out_depth: int
    out_height: int
    out_width: int
    pad_depth: int
    pad_height: int
    pad_width: int
    stride_depth: int
    stride_height: int
    stride_width: int
    dilation: int


class Phases(NamedTuple):
    """The fields of the problem's `Interleaving`."""

    phases_deep: int
    phases_down: int
    phases_across: int
    cropped_depth: int
    cropped_height: int
    cropped_width: int
    stored_depth: int
    stored_height: int
    stored_width: int


class Sources(NamedTuple):
    """The first source's channels, and how often each source repeats along each axis."""

    first_channels: int
    first_depth: int
    first_height: int
    first_width: int
    second_depth: int
    second_height: int
    second_width: int


class Tiles(NamedTuple):
    tile_height: int
    tile_width: int
    inputs_deep: int  # A tile reads this many planes, rows and columns at once.
    inputs_down: int
    inputs_across: int
    filter_height: int
    taps: int
    extra_planes: int  # A volume's taps read this many planes past a result's own.
    extra_tiles: int  # A sequence's taps read this many tiles past a result's own.
    tiles_across: int  # A line has this many tiles, with the extra ones, which have no result.
    lines: int  # A sample's plane has this many lines.
    tiles: int


class Blocks(NamedTuple):
    tile_parts: int  # Tasks share out the tiles, the planes and the bands in this many parts.
    plane_parts: int
    band_parts: int
    tile_cells: int  # A part is a whole number of cells, and each cell has its own partial moments.
    plane_cells: int
    bands: int
    band_width: int  # A band has this many output channels.
    chunk_bands: int  # This many bands are multiplied and then scattered together.
    block_tiles: int
    block_planes: int
    strip_tiles: int


class Pitches(NamedTuple):
    """The distances in the tables. Some are padded, so that they fall into several cache sets."""

    terms: int  # The product sums this many values of a transformed tile. The last may be zeros.
    pixel_pitch: int  # The pixels of a strip's input lie this far apart.
    slot_pitch: int  # Two transformed tiles lie this far apart.
    staged_pitch: int  # The rows of a strip's input lie this far apart.
    computed_pitch: int  # The rows of a strip's result lie this far apart.
    chunk_pitch: int  # The pixels of a strip's result lie this far apart.
    point_pitch: int  # The transformed tiles of two points lie this far apart.
    panel_pitch: int  # The transformed weights of two points lie this far apart.


class Strip(NamedTuple):
    """Adjacent tiles of one line."""

    sample: int
    top: int  # This row and this column have the strip's first result.
    left: int
    tiles: int


class Site(NamedTuple):
    """The place of some adjacent pixels of one row, for the formulas on them."""

    first_channel: int
    sample_channel_index: int
    sample_position_index: int
    table_start: int  # The pixels lie here in the table that the formula writes.
    table_stride: int
    computed_start: int
    planar_start: int  # The pixels lie here in a planar tensor.
    planar_stride: int
    partial_start: int  # The sums for the first channel lie here in `partials`.


@inline
def site_of_channels(first_channel: int, sample_channel_index: int) -> Site:
    """Returns the site for a formula on tables, which reads no other field."""
    return Site(first_channel, sample_channel_index, 0, 0, 0, 0, 0, 0, 0)


class Stored(NamedTuple):
    """The part of a strip's result that lies inside the stored tensor, in one plane and phase."""

    sample: int
    plane: int
    top: int
    left: int
    height: int
    length: int
    skipped: int  # This many of the strip's pixels lie in front of the tensor.


@inline
def steps_of(start: int, stop: int, step: int) -> range:
    """Python's `range` raises for a step of zero, and control code must be unable to raise."""
    return range(start, stop, most(step, 1))


@inline
def strip_at(job: Job, tile: int, end: int) -> Strip:
    """Returns the longest strip that starts at a tile, and has none from `end` on."""
    column, line = tile % job.tiles_across, tile // job.tiles_across % job.lines
    return Strip(
        tile // (job.tiles_across * job.lines),
        line // job.dilation * job.tile_height,
        line % job.dilation + column * job.tile_width * job.dilation,
        least(least(end - tile, job.tiles_across - column), job.strip_tiles),
    )


@inline
def pixels_before(limit: int, left: int, step: int, count: int) -> int:
    """Returns how many of `count` pixels, from the column `left` on, lie before the limit."""
    return least((most(limit - left, 0) + step - 1) // step, count)


@inline
def stored_part(job: Job, strip: Strip, plane: int, phase: int) -> Stored:
    rows = phase // job.phases_across
    plane = plane * job.phases_deep + rows // job.phases_down - job.cropped_depth
    top = strip.top * job.phases_down + rows % job.phases_down - job.cropped_height
    left = strip.left * job.phases_across + phase % job.phases_across - job.cropped_width
    step, skipped = job.dilation * job.phases_across, 1 if left < 0 else 0
    end = pixels_before(job.stored_width, left, step, strip.tiles * job.tile_width)
    is_inside = (plane >= 0) & (plane < job.stored_depth) & (top >= 0) & (top < job.stored_height)
    return Stored(
        sample=strip.sample,
        plane=plane,
        top=top,
        left=left + skipped * step,
        height=least(job.tile_height, job.stored_height - top),
        length=end - skipped if is_inside else 0,
        skipped=skipped,
    )


@inline
def first_tile(job: Job, cell: int) -> int:
    """Cells are whole pairs of tiles, since the product takes an even count without waste."""
    pairs = (job.tiles + 1) // 2
    return least(2 * (cell * pairs // job.tile_cells), job.tiles)


@inline
def cell_of(index: int, count: int, cells: int) -> int:
    """Returns the cell that holds one of `count` pairs or planes."""
    return ((index + 1) * cells - 1) // count


@inline
def sample_of(job: Job, tile: int) -> int:
    return tile // (job.tiles_across * job.lines)
