"""Generates the loops that sweep a formula over a tile.

A row ends with a vector that overlaps the one before, and only a row shorter than a register goes
in smaller steps. So nothing outside the tile is touched, without masked loads, which are slow for
16 bits.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.simd import instructions
from normkit._cpu.simd.frame import Tile, end_of, loop
from normkit._cpu.simd.operands import PER_ELEMENT, PER_ROW, Operand, Rows, Variable
from normkit._cpu.simd.vector import F64, I32, I64, Vector, where

Combine = Callable[[Vector, Vector], Vector]
Widths = tuple[int, ...]

# A loop works on this many registers at once. Their instructions interleave, which hides latency.
_UNROLL = 4
# A row that cannot fill a register goes in steps of this many lanes.
_NARROW = 4
# A lane adds this many terms in float32 before its sum moves to float64.
_TERMS_ALONG_ROW = 32
TERMS_DOWN_COLUMN = 16
# Up to this many vectors, one accumulator is quicker than setting up and combining several.
_TERMS_IN_BRIEF_ROW = 8


def is_tiny(width: int, compute_dtype: str) -> bool:
    """Returns whether rows are under two registers.

    Such rows share vectors, loops and final sums.
    """
    return width < 2 * target.VECTOR_BITS // (64 if compute_dtype == "float64" else 32)


def _combine_lanes(vector: Vector, lanes: int, combine: Combine, rows: int = 1) -> Vector:
    """Combines halves until each of the rows that share the vector has `lanes` lanes."""
    while (half := vector.lanes // rows // 2) >= lanes:
        low = [lane for lane in range(vector.lanes) if not lane & half]
        vector = combine(vector.pick(low), vector.pick([lane + half for lane in low]))
    return vector


class Loops:
    """Generates a sweep's loops, which work for any width, tiny or not.

    `evaluate(load)` gives a value for each output.
    """

    def __init__(
        self,
        tile: Tile,
        evaluate: Callable[..., Sequence[Vector | float]],
        inputs: list[Operand],
        outputs: list[Operand],
        is_tiny: bool,
    ) -> None:
        self.builder, self.tile, self.evaluate = outputs[0].builder, tile, evaluate
        self.inputs, self.outputs, self.is_tiny = inputs, outputs, is_tiny
        self.tables = [output for output in outputs if output.kind is not PER_ELEMENT]
        self.compute = outputs[0].compute
        self.lanes = target.VECTOR_BITS // (64 if self.compute == F64 else 32)
        self.wide = self.lanes * _UNROLL
        self.widths = (self.lanes, _NARROW, 1) if is_tiny else (self.wide, self.lanes, 1)

    def generate(self, combine: Combine | None, afresh: bool) -> None:
        if combine is None:
            self.tables = []
            self._store_table()
        elif not self.tables:
            self._store()
        elif self.tables[0].kind is PER_ROW:
            self._reduce_rows(combine, afresh)
        else:
            self._reduce_columns(combine, afresh)

    def _store_table(self) -> None:
        """Stores a table's row without overlapping vectors, so that a formula may update it."""
        builder, width, evaluate = self.builder, self.tile.width, self._on([I64(0)])
        end = builder.and_(width, I64(-self.lanes))
        for start, stop, lanes in (I64(0), end, self.lanes), (end, width, 1):
            with loop(builder, start, stop, lanes) as column:
                evaluate(column, lanes, None)

    def _store(self) -> None:
        def store_rows(rows: Rows) -> None:
            evaluate = self._on(rows)

            def visit(column: ir.Value, lanes: int, repeated: ir.Value | None) -> None:
                self._prefetch(rows, column, lanes)
                evaluate(column, lanes, repeated)

            self._cover(I64(0), self.tile.width, visit, self.widths)

        self._walk_rows(store_rows)

    def _reduce_rows(self, combine: Combine, afresh: bool) -> None:
        builder, width, chunk = self.builder, self.tile.width, self.wide * _TERMS_ALONG_ROW

        def reduce_whole(rows: Rows) -> None:
            widths = self.widths if self.is_tiny else self.widths[1:]
            totals = self._reduce_run(combine, rows, I64(0), width, widths)
            for table, total in zip(self.tables, totals, strict=True):
                if afresh:
                    table.store(rows, I64(0), total)
                else:
                    table.update(rows, I64(0), combine, total)

        def reduce_in_chunks(rows: Rows) -> None:
            for table in self.tables if afresh else ():
                table.store(rows, I64(0), self._zeros(1))
            with loop(builder, I64(0), width, chunk) as start:
                stop = end_of(builder, start, chunk, width)
                totals = self._reduce_run(combine, rows, start, stop, self.widths[:2])
                for table, total in zip(self.tables, totals, strict=True):
                    table.update(rows, I64(0), combine, total)

        if self.is_tiny:
            self._walk_rows(reduce_whole)
            return
        is_brief = builder.icmp_signed("<=", width, I64(self.lanes * _TERMS_IN_BRIEF_ROW))
        with builder.if_else(is_brief) as (brief, long):
            with brief:
                self._walk_rows(reduce_whole)
            with long:
                self._walk_rows(reduce_in_chunks)

    def _walk_rows(self, take: Callable[[Rows], None]) -> None:
        builder, count = self.builder, self.tile.rows
        # A tile under a window is often one row.
        depth = _UNROLL if self.is_tiny and not any(o.view.window for o in self.inputs) else 1
        with loop(builder, I64(0), count, depth) as first:
            last = builder.sub(count, I64(1))  # The last row stands in for those past the end.
            take([first, *(end_of(builder, first, i, last) for i in range(1, depth))])

    def _reduce_run(
        self, combine: Combine, rows: Rows, start: ir.Value, stop: ir.Value, widths: Widths
    ) -> list[Vector]:
        """Reduces a run of columns, and returns a vector for each table, with one lane per row."""
        evaluate, depth = self._on(rows), len(rows)
        kinds = sorted({min(lanes, widths[0]) for lanes in widths}, reverse=True)
        totals = {n: [Variable(self._zeros(n * depth)) for _ in self.tables] for n in kinds}

        def visit(column: ir.Value, lanes: int, repeated: ir.Value | None) -> None:
            self._prefetch(rows, column, lanes)
            for total, term in zip(totals[lanes], evaluate(column, lanes, repeated), strict=True):
                total.set(combine(total.get(), self._without(repeated, term, lanes)))

        def join(wider: Vector, narrower: Vector) -> Vector:
            return combine(_combine_lanes(wider, narrower.lanes // depth, combine, depth), narrower)

        self._cover(start, stop, visit, widths)
        return [
            _combine_lanes(
                functools.reduce(join, (total.get() for total in by_width)), 1, combine, depth
            )
            for by_width in zip(*totals.values(), strict=True)
        ]

    def _reduce_columns(self, combine: Combine, afresh: bool) -> None:
        builder, width = self.builder, self.tile.width
        for table in self.tables if afresh else ():
            instructions.zero(builder, table.start, builder.mul(width, I64(8)))
        with loop(builder, I64(0), self.tile.rows, TERMS_DOWN_COLUMN) as start:
            stop = end_of(builder, start, TERMS_DOWN_COLUMN, self.tile.rows)

            def visit(column: ir.Value, lanes: int, repeated: ir.Value | None) -> None:
                totals = [Variable(self._zeros(lanes)) for _ in self.tables]
                with loop(builder, start, stop) as row:
                    self._prefetch_next_band(start, stop, row, column, lanes)
                    terms = self._on([row])(column, lanes, repeated)
                    for total, term in zip(totals, terms, strict=True):
                        total.set(combine(total.get(), term))
                for table, total in zip(self.tables, totals, strict=True):
                    fresh = self._without(repeated, total.get(), lanes)
                    table.update([I64(0)], column, combine, fresh)

            self._cover(I64(0), width, visit, self.widths)

    def _prefetch(self, rows: Rows, column: ir.Value, lanes: int) -> None:
        """Prefetches for a single row. Rows that share a vector wait for arithmetic instead."""
        for operand in self.outputs + self.inputs if len(rows) == 1 else ():
            operand.prefetch(rows[0], column, lanes)

    def _prefetch_next_band(
        self, start: ir.Value, stop: ir.Value, row: ir.Value, column: ir.Value, lanes: int
    ) -> None:
        """Prefetches the next rows, since the hardware cannot follow a walk down columns.

        Dense rows are fetched in their order.
        """
        builder, height = self.builder, I64(TERMS_DOWN_COLUMN)
        is_dense = builder.icmp_signed("==", self.tile.width, self.tile.stride)
        within = builder.mul(builder.sub(row, start), I64(lanes))
        ahead = builder.add(builder.mul(column, builder.sub(stop, start)), within)
        row = builder.select(is_dense, stop, builder.add(row, height))
        for operand in self.inputs + self.outputs:
            operand.fetch(row, builder.select(is_dense, ahead, column), lanes)

    def _cover(
        self, start: ir.Value, stop: ir.Value, visit: Callable[..., None], widths: Widths
    ) -> None:
        """Calls `visit(column, lanes, repeated)`, where the first `repeated` lanes were seen.

        `widths` has the lane counts to use, with 1 if the row may be shorter than a register.
        """
        builder = self.builder
        is_short = builder.icmp_signed("<", self.tile.width, I64(self.lanes if 1 in widths else 0))
        with builder.if_else(is_short, likely=False) as (short, long):
            with short:
                if 1 in widths:
                    self._cover_short(stop, visit, self.is_tiny and self.lanes > _NARROW)
            with long:
                for lanes in sorted({n for n in widths if self.lanes <= n <= widths[0]})[::-1]:
                    end = builder.sub(stop, builder.and_(builder.sub(stop, start), I64(lanes - 1)))
                    with loop(builder, start, end, lanes) as column:
                        visit(column, lanes, None)
                    start = end
                with builder.if_then(builder.icmp_signed("<", start, stop)):
                    last = builder.sub(stop, I64(self.lanes))
                    visit(last, self.lanes, builder.sub(start, last))

    def _cover_short(self, width: ir.Value, visit: Callable[..., None], narrows: bool) -> None:
        """Covers a whole row that is shorter than a register."""
        builder = self.builder
        is_narrow = builder.icmp_signed(">=", width, I64(_NARROW if narrows else self.lanes))
        with builder.if_else(is_narrow) as (narrow, single):
            with single, loop(builder, I64(0), width) as column:
                visit(column, 1, None)
            with narrow:
                if narrows:
                    with loop(builder, I64(0), width, _NARROW) as start:
                        column = builder.sub(end_of(builder, start, _NARROW, width), I64(_NARROW))
                        visit(column, _NARROW, builder.sub(start, column))

    def _on(self, rows: Rows) -> Callable[[ir.Value, int, ir.Value | None], list[Vector]]:
        """Returns a function that evaluates the formula at a column.

        That function stores the outputs for elements, and returns those for tables.
        """
        readers = {operand.view: operand.reader(rows) for operand in self.inputs}

        def evaluate(column: ir.Value, lanes: int, repeated: ir.Value | None) -> list[Vector]:
            found = self.evaluate(lambda view: readers[view](column, lanes))
            model = self._zeros(lanes * len(rows))
            values = dict(zip(self.outputs, map(model.like, found), strict=True))
            for output in self.outputs:
                if output not in self.tables:
                    self._write(output, rows, column, values[output], repeated)
            return [values[table] for table in self.tables]

        return evaluate

    def _write(
        self,
        output: Operand,
        rows: Rows,
        column: ir.Value,
        vector: Vector,
        repeated: ir.Value | None,
    ) -> None:
        """Stores an output's vector.

        If any output overwrites an input, the repeated lanes were read too late, and so are not
        stored again.
        """
        builder = self.builder
        if repeated is None or not output.is_streamed:
            output.store(rows, column, vector)
            return
        with builder.if_else(self._overwrites_an_input()) as (in_place, apart):
            with in_place:
                output.store(rows, column, vector, self._seen(repeated, vector, len(rows)))
            with apart:
                output.store(rows, column, vector)

    def _overwrites_an_input(self) -> ir.Value:
        builder, found = self.builder, instructions.FALSE

        def starts(operands: list[Operand]) -> list[ir.Value]:
            return [builder.ptrtoint(each.start, I64) for each in operands if each.is_streamed]

        for written, read in itertools.product(starts(self.outputs), starts(self.inputs)):
            found = builder.or_(found, builder.icmp_signed("==", written, read))
        return found

    def _without(self, repeated: ir.Value | None, vector: Vector, lanes: int) -> Vector:
        if repeated is None:
            return vector
        return where(self._seen(repeated, vector, vector.lanes // lanes), 0, vector)

    def _seen(self, repeated: ir.Value, vector: Vector, rows: int) -> Vector:
        count = Vector.broadcast(self.builder, self.builder.trunc(repeated, I32), vector.lanes)
        lanes = list(range(vector.lanes // rows)) * rows
        return count.wrap(ir.Constant(count.value.type, lanes)) < count

    def _zeros(self, lanes: int) -> Vector:
        return Vector(self.builder, ir.Constant(ir.VectorType(self.compute, lanes), None))
