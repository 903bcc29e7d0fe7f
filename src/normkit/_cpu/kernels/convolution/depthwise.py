"""Emits the loops that apply each channel's own filter to a staged strip."""

from typing import NamedTuple

from llvmlite import ir

from normkit._cpu.control.job import callable_from_control
from normkit._cpu.simd.frame import Frame, loop
from normkit._cpu.simd.functions import multiply_add
from normkit._cpu.simd.generated import LANES, Generated, Place, zeros
from normkit._cpu.simd.operands import Variable
from normkit._cpu.simd.vector import F32, I64

COLUMNS = 8
"""The sums of this many pixels stay in registers. The tables have room for a whole last group."""


class FilterRow(NamedTuple):
    """The filter along a row, for which the loops are compiled."""

    length: int
    stride: int


class Pixels(NamedTuple):
    first: int  # The strip's results start at this slot of each row.
    height: int
    length: int


def _add_row(
    sums: list[Variable], inputs: Place, pixel: ir.Value, weights: Place, along_row: FilterRow
) -> None:
    """Applies one row of the filter. Each input is loaded once, for all the sums that it enters."""
    factors = [weights.plus(tap * LANES).load() for tap in range(along_row.length)]
    for place in range((len(sums) - 1) * along_row.stride + along_row.length):
        x = inputs.plus(place, pixel).load()
        for index, total in enumerate(sums):
            if 0 <= (tap := place - index * along_row.stride) < along_row.length:
                total.set(multiply_add(x, factors[tap], total.get()))


def _convolve_depthwise(frame: Frame, along_row: FilterRow | None) -> None:
    """Fills `computed[row][slot][channel]` from `staged[plane][row][pixel][channel]`."""
    if along_row is None:
        return
    builder, value = frame.builder, frame.value
    pixel, row_pitch, chunk = map(value, ("pixel_pitch", "staged_pitch", "chunk_pitch"))
    with (
        loop(builder, I64(0), value("length"), COLUMNS) as column,
        loop(builder, I64(0), value("bands")) as band,
        loop(builder, I64(0), value("height")) as row,
    ):
        corner = Place.of(frame, "staged").plus(column, along_row.stride, pixel).plus(band, LANES)
        corner = corner.plus(row, value("stride_height"), row_pitch)
        weights = Place.of(frame, "filters").plus(band, value("panel_pitch"))
        sums = [Variable(zeros(builder, F32)) for _ in range(COLUMNS)]
        with (
            loop(builder, I64(0), value("inputs_deep")) as deep,
            loop(builder, I64(0), value("filter_height")) as down,
        ):
            filter_row = builder.add(builder.mul(deep, value("filter_height")), down)
            first = corner.plus(deep, value("inputs_down"), row_pitch).plus(down, row_pitch)
            _add_row(
                sums, first, pixel, weights.plus(filter_row, along_row.length * LANES), along_row
            )
        target = Place.of(frame, "computed").plus(row, value("computed_pitch")).plus(band, LANES)
        target = target.plus(builder.add(value("first"), column), chunk)
        for index, total in enumerate(sums):
            target.plus(index, chunk).store(total.get())


convolve = callable_from_control(Generated(_convolve_depthwise, Pixels, arrays=("filters",)))
