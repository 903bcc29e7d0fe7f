"""Transforms a strip's dy into `upstream[band][point][slot][k]`, and sums it for the bias."""

import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from normkit._core.winograd import Tiling, transposed
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels.convolution.strips import stored_part, strip_at
from normkit._cpu.kernels.convolution.transforms import along_both_axes
from normkit._cpu.simd.frame import Frame, loop, prefetch
from normkit._cpu.simd.generated import LANES, Generated, Place
from normkit._cpu.simd.vector import F64, I64, Vector

# The prefetches run this many tiles ahead.
_AHEAD = 4


class Bands(NamedTuple):
    """A task's bands of output channels."""

    first: int
    end: int
    sums_start: int  # The sums for the bias go here in `bias_partials`.


class _Upstream(NamedTuple):
    slot: int
    length: int
    first_band: int
    end_band: int
    first_panel: int  # The first band goes to this place among the task's bands and phases.
    sums_start: int
    offset: int  # The strip's first pixel lies here in dy, or would if it were inside.
    row_step: int
    pixel_step: int
    height: int  # This many rows, and the following run of pixels, lie inside dy.
    first_pixel: int
    end_pixel: int


def _transform_upstream(frame: Frame, tiling: Tiling, band: int) -> None:
    builder, value, width = frame.builder, frame.value, tiling.across.outputs
    row_step, pixel_step = value("row_step"), value("pixel_step")

    def is_inside(row: int, pixel: ir.Value) -> ir.Value:
        return functools.reduce(
            builder.and_,
            [
                builder.icmp_signed("<", I64(row), value("height")),
                builder.icmp_signed(">=", pixel, value("first_pixel")),
                builder.icmp_signed("<", pixel, value("end_pixel")),
            ],
        )

    with (
        loop(builder, I64(0), value("length")) as tile,
        loop(builder, value("first_band"), value("end_band")) as band_index,
        loop(builder, I64(0), I64(band), LANES) as column,
    ):
        left = builder.mul(tile, I64(width))
        channel = builder.add(builder.mul(band_index, I64(band)), column)
        remaining = builder.sub(value("out_channels"), channel)
        source = Place.of(frame, "dy").plus(value("offset")).plus(left, pixel_step).plus(channel)
        panel = builder.add(value("first_panel"), builder.sub(band_index, value("first_band")))
        target = Place.of(frame, "upstream").plus(panel, tiling.points, value("panel_pitch"))
        target = target.plus(builder.add(value("slot"), tile), band).plus(column)
        sums = Place.of(frame, "bias_partials").plus(value("sums_start")).plus(channel)

        def whole(row: int, pixel: int) -> Vector:
            place = source.plus(row, row_step).plus(pixel, pixel_step)
            prefetch(builder, place.plus(_AHEAD * width, pixel_step).address)
            return place.load()

        def clipped(row: int, pixel: int) -> Vector:
            count = builder.select(is_inside(row, builder.add(left, I64(pixel))), remaining, I64(0))
            return source.plus(row, row_step).plus(pixel, pixel_step).load_first(count)

        corners = (
            is_inside(0, left),
            is_inside(tiling.down.outputs - 1, builder.add(left, I64(width - 1))),
        )
        is_whole = builder.and_(
            builder.and_(*corners), builder.icmp_signed(">=", remaining, I64(LANES))
        )
        with builder.if_else(is_whole) as branches:
            for branch, read in zip(branches, (whole, clipped), strict=True):
                with branch:
                    _transform_tile(frame, tiling, functools.cache(read), target, sums)


def _transform_tile(
    frame: Frame, tiling: Tiling, read: Callable[[int, int], Vector], target: Place, sums: Place
) -> None:
    down, across, _ = tiling
    rows = [[read(row, pixel) for pixel in range(across.outputs)] for row in range(down.outputs)]
    total = functools.reduce(operator.add, (functools.reduce(operator.add, row) for row in rows))
    sums.store(sums.load() + total.to_float(F64))
    matrices = transposed(down.for_outputs), transposed(across.for_outputs)
    for row, column, found in along_both_axes(*matrices, read):
        target.plus(row * across.points + column, frame.value("panel_pitch")).store(found)


_transform = callable_from_control(Generated(_transform_upstream, _Upstream, arrays=("dy",)))
SWEEPS = (_transform,)


@inline
def gather(job: Job, tile: int, end: int, plane: int, slot: int, bands: Bands) -> None:
    """Transforms the tiles from `tile` to `end` of one plane, into the slots from `slot` on."""
    step = job.dilation * job.phases_across
    while tile < end:
        strip = strip_at(job, tile, end)
        for phase in range(job.phases_deep * job.phases_down * job.phases_across):
            pixels = stored_part(job, strip, plane, phase)
            line = (strip.sample * job.stored_depth + pixels.plane) * job.stored_height + pixels.top
            left = pixels.left - pixels.skipped * step
            upstream = _Upstream(
                slot=slot,
                length=strip.tiles,
                first_band=bands.first,
                end_band=bands.end,
                first_panel=phase * (bands.end - bands.first),
                sums_start=bands.sums_start,
                offset=(line * job.stored_width + left) * job.out_channels,
                row_step=job.stored_width * job.out_channels,
                pixel_step=step * job.out_channels,
                height=pixels.height,
                first_pixel=pixels.skipped,
                end_pixel=pixels.skipped + pixels.length,
            )
            _transform(job, upstream)
        tile += strip.tiles
        slot += strip.tiles
