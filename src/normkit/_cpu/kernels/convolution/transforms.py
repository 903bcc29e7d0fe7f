"""Emits the loops that transform a strip's tiles, a register of channels at a time."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from normkit._core.winograd import DIRECT, Coefficients, Tiling
from normkit._cpu.control.job import callable_from_control
from normkit._cpu.simd import matrices
from normkit._cpu.simd.frame import Frame, loop
from normkit._cpu.simd.functions import multiply_add
from normkit._cpu.simd.generated import LANES, Generated, Place, odd_lines, zeros
from normkit._cpu.simd.operands import Variable
from normkit._cpu.simd.vector import F32, F64, I64, Vector


class Span(NamedTuple):
    """Some tiles of a block, which lie at the start of the strip's table."""

    first: int
    length: int
    width: int  # They have this many channels.


def along_both_axes(
    down: Coefficients, across: Coefficients, read: Callable[[int, int], Vector]
) -> Iterator[tuple[int, int, Vector]]:
    """Yields the row, the column and the value of each entry of down · tile · acrossᵀ."""
    rows = [
        matrices.times(across, [read(row, column) for column in range(len(across[0]))])
        for row in range(len(down[0]))
    ]
    for column, values in enumerate(zip(*rows, strict=True)):
        for row, value in enumerate(matrices.times(down, values)):
            yield row, column, value


def product_pitch(tiling: Tiling, chunk: int) -> int:
    """Returns the distance between two tiles' products."""
    return odd_lines(tiling.points * chunk)


@contextmanager
def expecting_finite(frame: Frame, lanes: int = LANES) -> Iterator[Callable[[Vector], None]]:
    """Yields a function that watches a value. One that is not finite makes the run out of range."""
    builder = frame.builder
    alarms = [Variable(zeros(builder, F32, lanes)) for _ in range(2)]
    in_turn = itertools.cycle(alarms)  # One alone would make each value wait for the one before.

    def watch(value: Vector) -> None:
        alarm = next(in_turn)  # Zero times a value is NaN unless that is finite.
        alarm.set(multiply_add(value, value.like(0.0), alarm.get()))

    yield watch
    with builder.if_then((alarms[0].get() + alarms[1].get()).is_nan().any(), likely=False):
        builder.store(F64(1.0), frame.field("out_of_range"))


def _lay_side_by_side(frame: Frame) -> None:
    """Copies the pixels under each tile's filter into `transformed[tile][row][pixel][channel]`.

    A row's last register reaches into the place of the next row, which is written after it.
    """
    builder, pixel = frame.builder, frame.value("pixel_pitch")
    rows = builder.mul(frame.value("inputs_deep"), frame.value("inputs_down"))
    length = builder.mul(frame.value("inputs_across"), pixel)
    with loop(builder, I64(0), frame.value("length")) as tile:
        source = Place.of(frame, "staged").plus(tile, frame.value("stride_width"), pixel)
        slot = builder.add(frame.value("first"), tile)
        target = Place.of(frame, "transformed").plus(slot, frame.value("slot_pitch"))
        with loop(builder, I64(0), rows) as row, loop(builder, I64(0), length, LANES) as index:
            value = source.plus(row, frame.value("staged_pitch")).plus(index).load()
            target.plus(row, length).plus(index).store(value)
        target.plus(rows, length).store(zeros(builder, F32))


def _transform_inputs(frame: Frame, tiling: Tiling) -> None:
    """Transforms `staged[row][pixel][channel]` into `transformed[point][tile][channel]`."""
    if tiling == DIRECT:
        _lay_side_by_side(frame)
        return
    builder, (down, across, _) = frame.builder, tiling
    pixel, row_pitch, point = map(frame.value, ("pixel_pitch", "staged_pitch", "point_pitch"))
    with (
        loop(builder, I64(0), frame.value("length")) as tile,
        loop(builder, I64(0), frame.value("width"), LANES) as channel,
    ):
        source = Place.of(frame, "staged").plus(tile, across.outputs, pixel).plus(channel)
        slot = builder.add(frame.value("first"), tile)
        target = Place.of(frame, "transformed").plus(slot, frame.value("slot_pitch")).plus(channel)

        def read(row: int, column: int) -> Vector:
            return source.plus(row, row_pitch).plus(column, pixel).load()

        for row, column, value in along_both_axes(down.for_inputs, across.for_inputs, read):
            target.plus(row * across.points + column, point).store(value)


def _transform_outputs(frame: Frame, tiling: Tiling, chunk: int) -> None:
    """Transforms `products[tile][point][channel]` into `computed[row][pixel][channel]`.

    A NaN or an infinity in a tile's inputs reaches some of its results, as an overflow does. So
    the inputs need not be watched.
    """
    if tiling == DIRECT:
        return
    builder, (down, across, _) = frame.builder, tiling
    with (
        expecting_finite(frame) as watch,
        loop(builder, I64(0), frame.value("length")) as tile,
        loop(builder, I64(0), frame.value("width"), LANES) as channel,
    ):
        slot = builder.add(frame.value("first"), tile)
        source = Place.of(frame, "products").plus(slot, product_pitch(tiling, chunk)).plus(channel)
        target = Place.of(frame, "computed").plus(tile, across.outputs * chunk).plus(channel)

        def read(row: int, column: int) -> Vector:
            return source.plus((row * across.points + column) * chunk).load()

        for row, column, value in along_both_axes(down.for_outputs, across.for_outputs, read):
            target.plus(row, frame.value("computed_pitch")).plus(column * chunk).store(value)
            watch(value)


transform_inputs = callable_from_control(Generated(_transform_inputs, Span, arrays=()))
transform_outputs = callable_from_control(Generated(_transform_outputs, Span, arrays=()))
