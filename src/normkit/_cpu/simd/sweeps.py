"""Decorators that turn a formula into a loop over a tile.

A kernel calls the result as `name(job, tile, outputs, inputs)`, with tuples of operands. The
formula gets the job's constants and one vector per input, and returns one vector per output.

A row ends with a vector that overlaps the one before, and only a row of under four goes lane
by lane. So nothing outside the tile is touched, without masked loads, which are slow for 16 bits.
"""

import functools
import operator
from collections.abc import Callable
from itertools import compress
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from normkit._cpu import target
from normkit._cpu.simd.operands import Operand, PerRow, Tile, Variable, loop
from normkit._cpu.simd.vector import F64, I32, I64, Vector, where

Formula = Callable[..., Vector | tuple[Vector, ...]]
Combine = Callable[[Vector, Vector], Vector]
Widths = tuple[int, ...]

# Registers that a loop works on at once. Their instructions interleave, which hides latency.
_UNROLL = 4
# The lanes of a row that cannot fill a register.
_NARROW = 4
# A lane adds this many terms in float32 before its sum moves to float64.
_TERMS_ALONG_ROW = 32
_TERMS_DOWN_COLUMN = 16
# Up to this many vectors, one accumulator is quicker than setting up and folding several.
_TERMS_IN_BRIEF_ROW = 8


def elementwise(formula: Formula) -> Any:
    """Store the formula's values. An output must not overlap an input."""
    return _as_intrinsic(formula, _Sweep.store)


def summed(formula: Formula) -> Any:
    """Sum the formula's values into float64 tables, `PerRow` or `PerColumn`."""
    return _as_intrinsic(formula, lambda sweep: sweep.reduce(operator.add))


def accumulated(formula: Formula) -> Any:
    """As `summed`, on top of what the tables hold."""
    return _as_intrinsic(formula, lambda sweep: sweep.reduce(operator.add, afresh=False))


def largest(formula: Formula) -> Any:
    """As `summed`, for the maximum of values whose sign bit is clear. NaN wins."""
    return _as_intrinsic(formula, lambda sweep: sweep.reduce(_larger))


def _larger(first: Vector, second: Vector) -> Vector:
    return first.bits().call("smax", second.bits()).from_bits()


def _as_intrinsic(formula: Formula, generate: Callable[["_Sweep"], None]) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        sweep = _Sweep(formula, builder, signature.args, values)
        if sweep.outputs:
            generate(sweep)
        return context.get_dummy_value()

    def sweep(typing_context: Any, job: Any, tile: Any, outputs: Any, inputs: Any) -> Any:
        return types.none(job, tile, outputs, inputs), codegen

    sweep.__name__ = formula.__name__
    return intrinsic(sweep)


def _fold(vector: Vector, lanes: int, combine: Combine) -> Vector:
    while vector.lanes > lanes:
        indices = list(range(vector.lanes))
        half = vector.lanes // 2
        vector = combine(vector.pick(indices[:half]), vector.pick(indices[half:]))
    return vector


class _Sweep:
    def __init__(self, formula: Formula, builder: ir.IRBuilder, typed: Any, values: Any) -> None:
        job = typed[0]
        self.formula = formula
        self.builder = builder
        self.constants = SimpleNamespace(**{name: f.detail for name, f in job.fields.items()})
        self.tile = Tile(*cgutils.unpack_tuple(builder, values[1]))
        self.outputs, self.inputs = (
            [
                Operand(builder, job, self.tile, *operand)
                for operand in zip(typed[i], cgutils.unpack_tuple(builder, values[i]), strict=True)
            ]
            for i in (2, 3)
        )
        self.is_stored = [not output.is_absent for output in self.outputs]
        self.outputs = list(compress(self.outputs, self.is_stored))
        self.compute = self.inputs[0].compute
        self.lanes = target.VECTOR_BITS // (64 if self.compute == F64 else 32)
        self.wide = self.lanes * _UNROLL

    def store(self) -> None:
        with loop(self.builder, I64(0), self.tile.rows) as row:
            evaluate = self._on_row(row)

            def visit(column: ir.Value, lanes: int, repeated: ir.Value | None) -> None:
                for operand in self.outputs + self.inputs:
                    operand.prefetch(row, column, lanes)
                for output, vector in zip(self.outputs, evaluate(column, lanes), strict=True):
                    output.store(row, column, vector)

            self._cover(I64(0), self.tile.width, visit)

    def reduce(self, combine: Combine, afresh: bool = True) -> None:
        builder, width = self.builder, self.tile.width
        if self.outputs[0].kind is not PerRow:
            if afresh:
                self._clear(width)
            self._reduce_columns(combine)
            return
        is_brief = builder.icmp_signed("<=", width, I64(self.lanes * _TERMS_IN_BRIEF_ROW))
        with builder.if_else(is_brief) as (brief, long):
            with brief, loop(builder, I64(0), self.tile.rows) as row:
                totals = self._reduce_run(combine, row, I64(0), width, (self.lanes, 1))
                for output, total in zip(self.outputs, totals, strict=True):
                    if afresh:
                        output.store(I64(0), row, total)
                    else:
                        output.update(row, combine, total)
            with long:
                if afresh:
                    self._clear(self.tile.rows)
                self._reduce_long_rows(combine)

    def _clear(self, count: ir.Value) -> None:
        for output in self.outputs:
            start = output.address(I64(0), I64(0))
            cgutils.memset(self.builder, start, self.builder.mul(count, I64(8)), 0)

    def _reduce_long_rows(self, combine: Combine) -> None:
        chunk = self.wide * _TERMS_ALONG_ROW
        with (
            loop(self.builder, I64(0), self.tile.rows) as row,
            loop(self.builder, I64(0), self.tile.width, chunk) as start,
        ):
            stop = self._end(start, chunk, self.tile.width)
            totals = self._reduce_run(combine, row, start, stop, (self.wide, self.lanes))
            for output, total in zip(self.outputs, totals, strict=True):
                output.update(row, combine, total)

    def _reduce_run(
        self, combine: Combine, row: ir.Value, start: ir.Value, stop: ir.Value, widths: Widths
    ) -> list[Vector]:
        evaluate = self._on_row(row)
        kinds = sorted({*widths, *[min(_NARROW, self.lanes)] * (1 in widths)}, reverse=True)
        totals = {lanes: [Variable(self._zeros(lanes)) for _ in self.outputs] for lanes in kinds}

        def visit(column: ir.Value, lanes: int, repeated: ir.Value | None) -> None:
            for operand in self.inputs:
                operand.prefetch(row, column, lanes)
            for total, term in zip(totals[lanes], evaluate(column, lanes), strict=True):
                total.set(combine(total.get(), self._without(repeated, term)))

        def join(wider: Vector, narrower: Vector) -> Vector:
            return combine(_fold(wider, narrower.lanes, combine), narrower)

        self._cover(start, stop, visit, widths)
        return [
            _fold(functools.reduce(join, (total.get() for total in by_width)), 1, combine)
            for by_width in zip(*totals.values(), strict=True)
        ]

    def _reduce_columns(self, combine: Combine) -> None:
        with loop(self.builder, I64(0), self.tile.rows, _TERMS_DOWN_COLUMN) as start:
            stop = self._end(start, _TERMS_DOWN_COLUMN, self.tile.rows)

            def visit(column: ir.Value, lanes: int, repeated: ir.Value | None) -> None:
                totals = [Variable(self._zeros(lanes)) for _ in self.outputs]
                with loop(self.builder, start, stop) as row:
                    self._prefetch_next_band(start, stop, row, column, lanes)
                    for total, term in zip(totals, self._on_row(row)(column, lanes), strict=True):
                        total.set(combine(total.get(), term))
                for output, total in zip(self.outputs, totals, strict=True):
                    output.update(column, combine, self._without(repeated, total.get()))

            self._cover(I64(0), self.tile.width, visit)

    def _prefetch_next_band(
        self, start: ir.Value, stop: ir.Value, row: ir.Value, column: ir.Value, lanes: int
    ) -> None:
        """The hardware cannot follow a walk down columns. Dense rows are fetched in their order."""
        builder, height = self.builder, I64(_TERMS_DOWN_COLUMN)
        is_dense = builder.icmp_signed("==", self.tile.width, self.tile.stride)
        within = builder.mul(builder.sub(row, start), I64(lanes))
        ahead = builder.add(builder.mul(column, builder.sub(stop, start)), within)
        row = builder.select(is_dense, stop, builder.add(row, height))
        for operand in self.inputs:
            operand.fetch(row, builder.select(is_dense, ahead, column), lanes)

    def _cover(
        self, start: ir.Value, stop: ir.Value, visit: Callable[..., None], widths: Widths = ()
    ) -> None:
        """Call `visit(column, lanes, repeated)`, where the first `repeated` lanes were seen.

        `widths` limits the lane counts, where the caller knows that a row is short or long.
        """
        builder = self.builder
        widths = widths or (self.wide, self.lanes, 1)
        is_short = builder.icmp_signed("<", self.tile.width, I64(self.lanes if 1 in widths else 0))
        with builder.if_else(is_short, likely=False) as (short, long):
            with short:
                if 1 in widths:
                    self._cover_short(stop, visit)
            with long:
                for lanes in (lanes for lanes in widths if lanes > 1):
                    end = builder.sub(stop, builder.and_(builder.sub(stop, start), I64(lanes - 1)))
                    with loop(builder, start, end, lanes) as column:
                        visit(column, lanes, None)
                    start = end
                with builder.if_then(builder.icmp_signed("<", start, stop)):
                    last = builder.sub(stop, I64(self.lanes))
                    visit(last, self.lanes, builder.sub(start, last))

    def _cover_short(self, width: ir.Value, visit: Callable[..., None]) -> None:
        """A whole row that is shorter than a register."""
        builder = self.builder
        is_tiny = builder.icmp_signed("<", width, I64(_NARROW))
        with builder.if_else(is_tiny) as (tiny, narrow):
            with tiny, loop(builder, I64(0), width) as column:
                visit(column, 1, None)
            with narrow:
                if self.lanes > _NARROW:
                    with loop(builder, I64(0), width, _NARROW) as start:
                        column = builder.sub(self._end(start, _NARROW, width), I64(_NARROW))
                        visit(column, _NARROW, builder.sub(start, column))

    def _on_row(self, row: ir.Value) -> Callable[[ir.Value, int], tuple[Vector, ...]]:
        readers = [operand.reader(row) for operand in self.inputs]

        def evaluate(column: ir.Value, lanes: int) -> tuple[Vector, ...]:
            result = self.formula(self.constants, *(read(column, lanes) for read in readers))
            return tuple(
                compress(result if isinstance(result, tuple) else [result], self.is_stored)
            )

        return evaluate

    def _without(self, repeated: ir.Value | None, vector: Vector) -> Vector:
        if repeated is None:
            return vector
        count = Vector.broadcast(self.builder, self.builder.trunc(repeated, I32), vector.lanes)
        lane = count.wrap(ir.Constant(count.value.type, list(range(vector.lanes))))
        return where(lane < count, 0, vector)

    def _end(self, start: ir.Value, length: int, limit: ir.Value) -> ir.Value:
        end = self.builder.add(start, I64(length))
        return self.builder.select(self.builder.icmp_signed("<", end, limit), end, limit)

    def _zeros(self, lanes: int) -> Vector:
        return Vector(self.builder, ir.Constant(ir.VectorType(self.compute, lanes), None))
