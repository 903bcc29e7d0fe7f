"""Transposes a matrix, in small squares that are transposed in registers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.layout import Field, Variant
from normkit._cpu.simd.frame import Frame, end_of, loop, prefetch
from normkit._cpu.simd.storage import I16
from normkit._cpu.simd.vector import I32, I64

LONGEST_SIDE = 16 if target.VECTOR_BITS == 512 else 8
BAND = 32
"""This many rows are read together. Their squares fill whole cache lines of the result."""


def side_for(rows: int, columns: int) -> int:
    return 1 << min(rows, columns, LONGEST_SIDE).bit_length() - 1


class Matrix(NamedTuple):
    """A matrix in an array or a table: its start, and the elements between its rows."""

    first: ir.Value
    stride: ir.Value


class Placement(NamedTuple):
    rows: ir.Value  # The rows and columns are those of the source.
    columns: ir.Value
    source: Matrix
    target: Matrix


class Transposing(NamedTuple):
    """A sweep that copies bit for bit, unless the side of its squares is zero."""

    name: str
    source: str
    target: str
    place: Callable[[Frame], Placement]
    side: str = "square_side"  # The constant of this name gives that side.

    def prepare(
        self, variant: Variant, fields: Mapping[str, Field]
    ) -> tuple[object, Callable[[], ir.Module]]:
        side = dict(variant.constants)[self.side]
        assert isinstance(side, int)
        key = (side, fields[self.source], fields[self.target]) if side else None
        return key, lambda: self._define(Frame(variant, fields), side)

    def _define(self, frame: Frame, side: int) -> ir.Module:
        builder = frame.builder
        rows, columns, source, result = self.place(frame)
        source = source._replace(first=builder.gep(frame.field(self.source), [source.first]))
        result = result._replace(first=builder.gep(frame.field(self.target), [result.first]))
        fits = builder.and_(*(builder.icmp_signed(">=", n, I64(side)) for n in (rows, columns)))
        with builder.if_else(fits) as branches:
            for branch, length in zip(branches, (side, 1), strict=True):
                with branch:
                    _cover(builder, length, rows, columns, source, result)
        builder.ret_void()
        return frame.module


def _cover(
    builder: ir.IRBuilder,
    side: int,
    rows: ir.Value,
    columns: ir.Value,
    source: Matrix,
    result: Matrix,
) -> None:
    def at(matrix: Matrix, row: ir.Value, column: ir.Value) -> Matrix:
        index = builder.add(builder.mul(row, matrix.stride), column)
        return Matrix(builder.gep(matrix.first, [index]), matrix.stride)

    with loop(builder, I64(0), rows, BAND) as band, loop(builder, I64(0), columns, side) as start:
        # A last square overlaps the one before, and writes the same values again.
        column = builder.sub(end_of(builder, start, side, columns), I64(side))
        with loop(builder, band, end_of(builder, band, BAND, rows), side) as first:
            row = builder.sub(end_of(builder, first, side, rows), I64(side))
            _transpose_square(builder, side, at(source, row, column), at(result, column, row))


def _transpose_square(builder: ir.IRBuilder, side: int, source: Matrix, result: Matrix) -> None:
    vector = ir.VectorType(source.first.type.pointee, side)

    def row(matrix: Matrix, index: int) -> ir.Value:
        address = builder.gep(matrix.first, [builder.mul(matrix.stride, I64(index))])
        if side > 1 and matrix is source:
            prefetch(builder, builder.gep(address, [I64(2 * BAND)]))
        return builder.bitcast(address, vector.as_pointer())

    def shuffle(pair: tuple[int, int], lanes: list[int]) -> ir.Value:
        mask = ir.Constant(ir.VectorType(I32, side), lanes)
        return builder.shuffle_vector(rows[pair[0]], rows[pair[1]], mask)

    rows = [builder.load(row(source, i), align=1) for i in range(side)]
    for size in (size for size in (1, 2, 4, 8) if size < side):
        if vector.element == I16:  # Interleaving a pair of rows is one instruction in 128 bits.
            upper = [lane // 2 + lane % 2 * side for lane in range(side)]
            halves = upper, [lane + side // 2 for lane in upper]
            rows = [shuffle((i // 2, (i + side) // 2), halves[i % 2]) for i in range(side)]
        else:  # Off-diagonal blocks are swapped, so that only the last rounds cross 128 bits.
            upper = [side + lane - size if lane & size else lane for lane in range(side)]
            halves = upper, [lane + size for lane in upper]
            rows = [shuffle((i & ~size, i | size), halves[i // size % 2]) for i in range(side)]
    for index, transposed in enumerate(rows):
        builder.store(transposed, row(result, index), align=1)
