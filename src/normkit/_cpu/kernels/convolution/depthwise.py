"""Emits the loops that apply each channel's own filter to a staged strip."""

from typing import NamedTuple

from normkit._cpu.control.job import callable_from_control
from normkit._cpu.simd.frame import Frame, loop
from normkit._cpu.simd.functions import multiply_add
from normkit._cpu.simd.generated import LANES, Generated, Place, zeros
from normkit._cpu.simd.operands import Variable
from normkit._cpu.simd.vector import F32, I64

COLUMNS = 8
"""The sums of this many pixels stay in registers. The tables have room for a whole last group."""


class Pixels(NamedTuple):
    first: int  # The strip's results start at this slot of each row.
    height: int
    length: int


def _convolve_depthwise(frame: Frame, is_depthwise: bool) -> None:
    """Fills `computed[row][slot][channel]` from `staged[plane][row][pixel][channel]`."""
    if not is_depthwise:
        return
    builder, value = frame.builder, frame.value
    pixel, row_pitch, chunk = map(value, ("pixel_pitch", "staged_pitch", "chunk_pitch"))
    step = builder.mul(value("stride_width"), pixel)
    with (
        loop(builder, I64(0), value("length"), COLUMNS) as column,
        loop(builder, I64(0), value("bands")) as band,
        loop(builder, I64(0), value("height")) as row,
    ):
        corner = Place.of(frame, "staged").plus(column, step).plus(band, LANES)
        corner = corner.plus(row, value("stride_height"), row_pitch)
        weights = Place.of(frame, "filters").plus(band, value("panel_pitch"))
        sums = [Variable(zeros(builder, F32)) for _ in range(COLUMNS)]
        with (
            loop(builder, I64(0), value("inputs_deep")) as deep,
            loop(builder, I64(0), value("filter_height")) as down,
            loop(builder, I64(0), value("inputs_across")) as across,
        ):
            filter_row = builder.add(builder.mul(deep, value("filter_height")), down)
            weight = weights.plus(filter_row, value("inputs_across"), LANES).plus(across, LANES)
            first = corner.plus(deep, value("inputs_down"), row_pitch).plus(down, row_pitch)
            first, factor = first.plus(across, pixel), weight.load()
            for index, total in enumerate(sums):
                total.set(multiply_add(first.plus(index, step).load(), factor, total.get()))
        target = Place.of(frame, "computed").plus(row, value("computed_pitch")).plus(band, LANES)
        target = target.plus(builder.add(value("first"), column), chunk)
        for index, total in enumerate(sums):
            target.plus(index, chunk).store(total.get())


convolve = callable_from_control(Generated(_convolve_depthwise, Pixels, arrays=("filters",)))
