"""Emits the sums over a block's tiles, and their transform back to the places of the filter.

    products[row][point][k] = Σ transformed[point][slot + shift][row] · upstream[point][slot][k]

A row is an input channel of the slab. Without a transform it is a channel at one place of the
filter, and the products go straight to the partial sum, which is `[place][channel][k]`.
"""

import math
from typing import NamedTuple

from llvmlite import ir

from normkit._core.winograd import DIRECT, Tiling, transposed
from normkit._cpu.control.job import callable_from_control
from normkit._cpu.kernels.convolution.product import MOST_REGISTERS, TILES, broadcast
from normkit._cpu.kernels.convolution.transforms import along_both_axes, product_pitch
from normkit._cpu.simd import instructions
from normkit._cpu.simd.frame import Frame, loop, prefetch
from normkit._cpu.simd.functions import multiply_add
from normkit._cpu.simd.generated import LANES, LINE, Generated, Place, zeros
from normkit._cpu.simd.operands import Variable
from normkit._cpu.simd.vector import F32, I64, Vector

FEWEST_ROWS = 4
"""Rows go in groups, whose sums stay in registers. The tables have room for a whole last one."""


class Product(NamedTuple):
    rows: int
    panel: int  # This is the band's place in `upstream`.
    first_slot: int
    end_slot: int
    shift: int  # A tap reads the inputs this many slots further on.
    tap: int
    start: int  # The partial sum for the slab and the band lies here.
    adds: int  # This is 0 for a part's first block, which overwrites the partial sum.


def _rows_at_once(band: int) -> int:
    fitting = TILES * MOST_REGISTERS // (band // LANES)
    return next(count for count in (16, 8, TILES) if count <= fitting)


def _accumulate(frame: Frame, results: list[tuple[Place, Vector]]) -> None:
    builder = frame.builder
    with builder.if_else(instructions.is_nonzero(builder, frame.value("adds"))) as (adds, stores):
        with adds:
            for place, found in results:
                earlier = place.load()
                place.store(found.to_float(earlier.element) + earlier)
        with stores:
            for place, found in results:
                place.store(found)


def _multiply_tiles(frame: Frame, tiling: Tiling, band: int, partials: str) -> None:
    builder, value, size = frame.builder, frame.value, _rows_at_once(band)
    rows = builder.and_(builder.add(value("rows"), I64(FEWEST_ROWS - 1)), I64(-FEWEST_ROWS))
    in_full_groups = builder.sub(rows, builder.urem(rows, I64(math.lcm(size, FEWEST_ROWS))))
    with loop(builder, I64(0), I64(tiling.points)) as point:
        for first, end, count in (
            (I64(0), in_full_groups, size),
            (in_full_groups, rows, FEWEST_ROWS),
        ):
            with loop(builder, first, end, count) as row:
                sums = _sum_group(frame, tiling, band, point, row, count)
                if tiling == DIRECT:
                    target, pitch = Place.of(frame, partials).plus(value("start")), band
                else:
                    target = Place.of(frame, "products").plus(point, band)
                    pitch = product_pitch(tiling, band)
                results = [
                    (target.plus(row, pitch).plus(index * pitch + register * LANES), total.get())
                    for index, totals in enumerate(sums)
                    for register, total in enumerate(totals)
                ]
                if tiling == DIRECT:
                    _accumulate(frame, results)
                else:
                    for place, found in results:
                        place.store(found)
    if tiling != DIRECT:
        _transform_back(frame, tiling, band, partials)


def _sum_group(
    frame: Frame, tiling: Tiling, band: int, point: ir.Value, row: ir.Value, count: int
) -> list[list[Variable]]:
    builder, value, columns = frame.builder, frame.value, range(0, band, LANES)
    inputs = Place.of(frame, "transformed").plus(point, value("point_pitch")).plus(row)
    inputs = inputs.plus(value("shift"), value("slot_pitch"))
    panel = Place.of(frame, "upstream").plus(value("panel"), tiling.points, value("panel_pitch"))
    panel = panel.plus(point, value("panel_pitch"))
    # Each group fetches another line of each slot in the next panel.
    line = builder.urem(builder.udiv(row, I64(count)), I64(-(-band // LINE)))
    ahead = panel.plus(value("panel_pitch")).plus(line, LINE)
    sums = [[Variable(zeros(builder, F32)) for _ in columns] for _ in range(count)]
    with loop(builder, value("first_slot"), value("end_slot")) as slot:
        prefetch(builder, ahead.plus(slot, band).address, level=2)
        factors = [panel.plus(slot, band).plus(column).load() for column in columns]
        for index, totals in enumerate(sums):
            x = broadcast(inputs.plus(slot, value("slot_pitch")), index)
            for total, factor in zip(totals, factors, strict=True):
                total.set(multiply_add(x, factor, total.get()))
    return sums


def _transform_back(frame: Frame, tiling: Tiling, band: int, partials: str) -> None:
    builder, value, (down, across, _) = frame.builder, frame.value, tiling
    matrices = transposed(down.for_filters), transposed(across.for_filters)
    first = Place.of(frame, partials).plus(value("start"))
    first = first.plus(value("tap"), down.length * across.length * band, value("slab"))
    with (
        loop(builder, I64(0), value("rows")) as channel,
        loop(builder, I64(0), I64(band), LANES) as column,
    ):
        source = Place.of(frame, "products").plus(channel, product_pitch(tiling, band)).plus(column)
        target = first.plus(channel, band).plus(column)

        def read(row: int, place: int) -> Vector:
            return source.plus((row * across.points + place) * band).load()

        results = [
            (target.plus((row * across.length + place) * band, value("slab")), found)
            for row, place, found in along_both_axes(*matrices, read)
        ]
        _accumulate(frame, results)


multiply = callable_from_control(Generated(_multiply_tiles, Product, arrays=()))
