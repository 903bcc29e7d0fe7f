"""Generates the loops that sweep a formula over a tile.

A row ends with a vector that overlaps the one before, and only a row shorter than a register goes
in smaller steps. So nothing outside the tile is touched, without masked loads, which are slow for
16 bits.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.simd import instructions
from normkit._cpu.simd.frame import Tile, end_of, loop
from normkit._cpu.simd.operands import PER_ELEMENT, PER_ROW, Operand, Rows, Variable
from normkit._cpu.simd.vector import F64, I32, I64, Vector, add_term, where

Combine = Callable[[Vector, Vector], Vector]
Widths = tuple[int, ...]

# A loop works on this many registers at once. Their instructions interleave, which hides latency.
UNROLL = 4
# A pipeline's loop has two formulas, and so takes half as many. Its sweeps alone do the same, so
# that a block has the same sums either way.
PIPELINED_UNROLL = 2
# A row that cannot fill a register goes in steps of this many lanes.
_NARROW = 4
# A lane adds this many terms in float32 before its sum moves to float64.
_TERMS_ALONG_ROW = 32
TERMS_DOWN_COLUMN = 16
# The sums across the lanes of this many rows share their shuffles.
FOLDED_ROWS = 8
_LANES = target.VECTOR_BITS // 32
PIPELINED_STEP = PIPELINED_UNROLL * _LANES
PIPELINED_CHUNK = PIPELINED_STEP * _TERMS_ALONG_ROW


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
        unroll: int,
    ) -> None:
        self.builder, self.tile, self.evaluate = outputs[0].builder, tile, evaluate
        self.inputs, self.outputs, self.is_tiny = inputs, outputs, is_tiny
        self.tables = [
            output
            for output in outputs
            if output.kind is not PER_ELEMENT and not output.view.accumulates
        ]
        self.compute = outputs[0].compute
        self.lanes = target.VECTOR_BITS // (64 if self.compute == F64 else 32)
        self.wide, self.chunk = self.lanes * unroll, _LANES * unroll * _TERMS_ALONG_ROW
        self.widths = (self.lanes, _NARROW, 1) if is_tiny else (self.wide, self.lanes, 1)

    def generate(self, combine: Combine | None, afresh: bool) -> None:
        if combine is None:
            self.tables = []
            self._store_table()
        elif not self.tables:
            self._store()
        elif self.tables[0].kind is PER_ROW and self.is_tiny:
            self._reduce_tiny_rows(combine, afresh)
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

    def _reduce_tiny_rows(self, combine: Combine, afresh: bool) -> None:
        def reduce(rows: Rows) -> None:
            partials = self._reduce_run(combine, rows, I64(0), self.tile.width)
            for table, partial in zip(self.tables, partials, strict=True):
                total = _combine_lanes(partial, 1, combine, len(rows))
                if afresh:
                    table.store(rows, I64(0), total)
                else:
                    table.update(rows, I64(0), combine, total)

        self._walk_rows(reduce)

    def _reduce_rows(self, combine: Combine, afresh: bool) -> None:
        """Leaves a register of partial sums for each of several rows, and folds them together.

        A long row is taken alone and in chunks, whose sums are added in float64.
        """
        builder, tile = self.builder, self.tile
        is_long = builder.icmp_signed(">", tile.width, I64(self.chunk))
        depth = builder.select(is_long, I64(1), I64(FOLDED_ROWS))
        register = self._zeros(self.lanes).value.type
        waiting = [instructions.reserve(builder, register, FOLDED_ROWS) for _ in self.tables]

        def fold(first: ir.Value, slot: ir.Value, count: int, is_fresh: ir.Value) -> None:
            row = [builder.add(first, slot)]  # A table has the next rows' values as its columns.
            for table, registers in zip(self.tables, waiting, strict=True):
                places = [builder.gep(registers, [builder.add(slot, I64(i))]) for i in range(count)]
                partials = Vector.stack([Vector(builder, builder.load(each)) for each in places])
                totals = _combine_lanes(partials, 1, combine, count)
                with builder.if_else(is_fresh) as (fresh, used):
                    with fresh:
                        table.store(row, I64(0), totals)
                    with used:
                        table.update(row, I64(0), combine, totals)

        width = instructions.larger(builder, tile.width, I64(1))  # An empty row has sums too.
        with (
            loop(builder, I64(0), tile.rows, depth) as first,
            loop(builder, I64(0), width, self.chunk) as start,
        ):
            count = end_of(builder, I64(0), depth, builder.sub(tile.rows, first))
            stop = end_of(builder, start, self.chunk, tile.width)
            with loop(builder, I64(0), count) as slot:
                partials = self._reduce_run(combine, [builder.add(first, slot)], start, stop)
                for registers, partial in zip(waiting, partials, strict=True):
                    builder.store(partial.value, builder.gep(registers, [slot]))
            is_fresh = builder.icmp_signed("==", start, I64(0)) if afresh else instructions.FALSE
            with builder.if_else(builder.icmp_signed("==", count, I64(FOLDED_ROWS))) as (all_, few):
                with all_:
                    fold(first, I64(0), FOLDED_ROWS, is_fresh)
                with few, loop(builder, I64(0), count) as slot:
                    fold(first, slot, 1, is_fresh)

    def _walk_rows(self, take: Callable[[Rows], None]) -> None:
        builder, count = self.builder, self.tile.rows
        # A tile under a window is often one row.
        depth = UNROLL if self.is_tiny and not any(o.view.window for o in self.inputs) else 1
        with loop(builder, I64(0), count, depth) as first:
            last = builder.sub(count, I64(1))  # The last row stands in for those past the end.
            take([first, *(end_of(builder, first, i, last) for i in range(1, depth))])

    def _reduce_run(
        self, combine: Combine, rows: Rows, start: ir.Value, stop: ir.Value
    ) -> list[Vector]:
        """Reduces a run of columns, and returns each table's partial sums.

        They fill a register, or have one lane for each of several tiny rows.
        """
        evaluate, depth = self._on(rows), len(rows)
        accumulate = add_term if combine is operator.add else combine
        kinds = sorted(set(self.widths) if self.is_tiny else self.widths[:2], reverse=True)
        totals = {n: [Variable(self._zeros(n * depth)) for _ in self.tables] for n in kinds}

        def visit(column: ir.Value, lanes: int, repeated: ir.Value | None) -> None:
            self._prefetch(rows, column, lanes)
            terms = [self._without(repeated, t, lanes) for t in evaluate(column, lanes, repeated)]
            if lanes not in totals:  # A piece that is shorter than a register sums in one lane.
                lanes, padding = self.lanes, [self._zeros(1)] * (self.lanes - 1)
                terms = [Vector.stack([term, *padding]) for term in terms]
            for total, term in zip(totals[lanes], terms, strict=True):
                total.set(accumulate(total.get(), term))

        def join(wider: Vector, narrower: Vector) -> Vector:
            return combine(_combine_lanes(wider, narrower.lanes // depth, combine, depth), narrower)

        self._cover(start, stop, visit, self.widths)
        return [
            functools.reduce(join, (total.get() for total in by_width))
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
                    if 2 * lanes == widths[0]:  # At most one step is left.
                        with builder.if_then(builder.icmp_signed("<", start, end)):
                            visit(start, lanes, None)
                    else:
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
                if output.view.accumulates:
                    fresh = self._without(repeated, values[output], lanes)
                    output.update(rows, column, add_term, fresh)
                elif output not in self.tables:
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
        if repeated is None or not (output.is_streamed or output.view.is_next):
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
            whole = [o for o in operands if o.kind is PER_ELEMENT and not o.view.window]
            return [builder.ptrtoint(each.start, I64) for each in whole]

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
