"""Transposes between a channels-last tile and its place in a planar result or upstream gradient."""

from normkit._cpu.control.job import callable_from_control
from normkit._cpu.simd.frame import Frame
from normkit._cpu.simd.squares import Matrix, Placement, Transposing
from normkit._cpu.simd.vector import I64


def _planar(frame: Frame) -> Matrix:
    builder, tile, positions = frame.builder, frame.tile, frame.field("positions")
    row = builder.sub(frame.value("sample_channel_index"), frame.value("sample"))
    # The tile's offset counts the earlier samples' positions too.
    first = builder.add(builder.mul(row, positions), builder.udiv(tile.offset, tile.stride))
    return Matrix(first, positions)


def _outwards(frame: Frame) -> Placement:
    tile = frame.tile
    return Placement(tile.rows, tile.width, Matrix(I64(0), tile.width), _planar(frame))


def _inwards(frame: Frame) -> Placement:
    tile = frame.tile
    return Placement(tile.width, tile.rows, _planar(frame), Matrix(tile.offset, tile.stride))


transpose_result = callable_from_control(
    Transposing("transpose_result", "untransposed", "y", _outwards)
)
transpose_gradient = callable_from_control(Transposing("transpose_gradient", "dy", "dx", _inwards))
