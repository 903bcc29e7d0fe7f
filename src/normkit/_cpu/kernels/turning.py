"""Sweeps between a channels-last tile and its place in a planar result or upstream gradient."""

from typing import Any

from normkit._cpu.control.job import callable_from_control
from normkit._cpu.simd.frame import Frame
from normkit._cpu.simd.squares import Matrix, Transposing
from normkit._cpu.simd.vector import I64


def _planar(frame: Frame) -> Matrix:
    builder, tile, positions = frame.builder, frame.tile, frame.field("positions")
    row = builder.sub(frame.value("cell"), frame.value("sample"))
    # The tile's offset counts the earlier samples' positions too.
    first = builder.add(builder.mul(row, positions), builder.udiv(tile.offset, tile.stride))
    return Matrix(first, positions)


def _outwards(frame: Frame) -> tuple[Any, Any, Matrix, Matrix]:
    return frame.tile.rows, frame.tile.width, Matrix(I64(0), frame.tile.width), _planar(frame)


def _inwards(frame: Frame) -> tuple[Any, Any, Matrix, Matrix]:
    rows, width, offset, stride = frame.tile
    return width, rows, _planar(frame), Matrix(offset, stride)


turn_result = callable_from_control(Transposing("turn_result", "unturned", "y", _outwards))
turn_gradient = callable_from_control(Transposing("turn_gradient", "dy", "dx", _inwards))
