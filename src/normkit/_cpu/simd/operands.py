"""Describes how an operand lies over a tile, and emits its loads and stores."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from normkit._core.slots import CHANNELS, ELEMENTS, GROUPS, ITEM_BYTES, POSITIONS, SAMPLE_CHANNELS
from normkit._cpu.simd import instructions, storage
from normkit._cpu.simd.frame import Frame, loop, prefetch
from normkit._cpu.simd.vector import F64, I64, Vector
from normkit._cpu.target import CACHE_LINE

# The hardware prefetcher stops at each 4 KiB page, and this many bytes reach across in time.
_PREFETCH_DISTANCE = 2048
# Beside a row of fewer bytes lies another task's memory, so the prefetch looks this many rows down
# instead.
_SHORT_ROW, _PREFETCH_ROWS = 8192, 4

Rows = Sequence[ir.Value]
"""The values of these rows share a vector."""

NUMBER = "number"
EARLIER_PASSES = "earlier_passes"
"""A pipeline's settling formulas can read how often they have had their block summed again."""
SINGLE = "single"
"""In a formula on tables, a view along this has one value for the whole row."""
PER_ELEMENT, PER_ROW, PER_COLUMN = "element", "row", "column"


class View(NamedTuple):
    """The place of an array or a table over a tile.

    Each integer is given by its name in the site or the job.
    """

    name: str
    along: str  # This is ELEMENTS, CHANNELS, POSITIONS, NUMBER or SINGLE.
    start: str | None = None
    stride: str | None = None  # Rows of elements lie this far apart.
    plane: tuple[int, str] | None = None  # The view starts further on, by the product of these two.
    member: int | None = None  # The array holds pairs, and the view has this member of each.
    is_next: bool = False  # The view lies over a pipeline's next block.
    accumulates: bool = False  # Each row's output is added to this table at once, in its dtype.
    window: tuple[str, str] | None = None  # Given a step and a size, a formula gets `Neighbours`.
    repeat: str | None = None  # Each value serves this many columns.
    ahead: str | None = None  # Prefetching looks this many elements ahead, whatever the tile.


# An array of each role lies over a tile in this way. `view_of` fills in its name.
_BY_ROLE = {
    ELEMENTS: View("", ELEMENTS, start="offset", stride="stride"),
    CHANNELS: View("", CHANNELS, start="first_channel"),
    GROUPS: View("", CHANNELS, start="first_channel"),
    SAMPLE_CHANNELS: View("", CHANNELS, start="sample_channel_index"),
    POSITIONS: View("", POSITIONS, start="sample_position_index"),
}


def view_of(frame: Frame, name: str) -> View:
    """Returns the view that a kernel declares for a table, or that follows from an array's role."""
    if table := frame.variant.kernel.tables.get(name):
        return View(name, table.along, table.start, table.stride)
    field = frame.fields.get(name)
    if field is None or field.role is None:
        return View(name, NUMBER)
    return _BY_ROLE[field.role]._replace(name=name)


class Neighbours(NamedTuple):
    """The values under a window."""

    load: Callable[[ir.Value], Vector]
    size: ir.Value

    def sum(self, term: Callable[[Vector], Vector] = lambda value: value) -> Vector:
        total = Variable(term(self.load(I64(0))))
        with loop(total.builder, I64(1), self.size) as index:
            total.set(total.get() + term(self.load(index)))
        return total.get()


class Variable:
    """A vector that changes from one iteration to the next. LLVM keeps it in registers."""

    def __init__(self, initial: Vector) -> None:
        self.builder = initial.builder
        self._slot = instructions.reserve(self.builder, initial.value.type)
        self.set(initial)

    def get(self) -> Vector:
        return Vector(self.builder, self.builder.load(self._slot))

    def set(self, vector: Vector) -> None:
        self.builder.store(vector.value, self._slot)


class Operand:
    """Loads and stores one view.

    `rows_are` says what a tile's rows stand for: CHANNELS, POSITIONS, or None in a table.
    """

    def __init__(self, frame: Frame, view: View, rows_are: str | None, compute: ir.Type) -> None:
        frame = frame.next if view.is_next else frame
        self.builder = builder = frame.builder
        self.compute, self.view = compute, view
        self.prefetches = True
        is_pass_count = view.name == EARLIER_PASSES
        value = frame.value(view.name) if is_pass_count else frame.field(view.name)
        if view.along == NUMBER:
            value = value if value.type == F64 else builder.sitofp(value, F64)
            self.kind, self.dtype, self.is_streamed = PER_ROW, "float64", False
            self.start, self.stride = instructions.reserve(builder, F64), I64(0)
            builder.store(value, self.start)
            return
        field, first = frame.fields[view.name], frame.value(view.start)
        if view.plane:
            first = builder.add(first, builder.mul(I64(view.plane[0]), frame.value(view.plane[1])))
        if view.member:
            first = builder.add(first, I64(view.member))
        if view.repeat:
            self._repeat, self._first, first = frame.value(view.repeat), first, I64(0)
        self.dtype, self.start = field.dtype, builder.gep(value, [first])
        kinds = {ELEMENTS: PER_ELEMENT, rows_are: PER_ROW, SINGLE: PER_ROW}
        self.kind = kinds.get(view.along, PER_COLUMN)
        self.stride = I64(1) if self.kind is PER_ROW else frame.value(view.stride)
        self._window = view.window and [frame.value(name) for name in view.window]
        self.is_streamed = field.role == ELEMENTS and not view.window
        if self.is_streamed:
            tile, item = frame.tile, ITEM_BYTES[self.dtype]
            is_short = builder.icmp_signed("<", tile.width, I64(_SHORT_ROW // item))
            has_gaps = builder.icmp_signed("<", tile.width, tile.stride)
            down, along = builder.mul(tile.stride, I64(_PREFETCH_ROWS)), _PREFETCH_DISTANCE // item
            self._ahead = builder.select(builder.and_(is_short, has_gaps), down, I64(along))
            if view.ahead:
                self._ahead = frame.value(view.ahead)

    def look_ahead(self, distance: ir.Value) -> None:
        """Fetches the next task's block while this one is written, as a copy overlaps the two."""
        if self.is_streamed:
            is_given = instructions.is_nonzero(self.builder, distance)
            self._ahead = self.builder.select(is_given, distance, self._ahead)

    def address(self, row: ir.Value, column: ir.Value) -> ir.Value:
        row_start = self.builder.gep(self.start, [self.builder.mul(row, self.stride)])
        return self.builder.gep(row_start, [column])

    def reader(self, rows: Rows) -> Callable[[ir.Value, int], Vector | Neighbours]:
        """Returns a function from a column and a lane count to the values there, row after row."""
        builder = self.builder
        if self.kind is PER_ROW:
            # These are read before the rows' loop, since LLVM cannot know that its stores leave
            # them alone.
            singles = [self._load([row], I64(0), 1) for row in rows]
            return lambda column, lanes: Vector.stack([one.pick([0] * lanes) for one in singles])

        def repeated(column: ir.Value, lanes: int) -> Vector:
            places = (builder.add(builder.add(self._first, column), I64(i)) for i in range(lanes))
            return Vector.stack(
                [self._load(rows, builder.udiv(i, self._repeat), 1) for i in places]
            )

        if not self._window:
            return repeated if self.view.repeat else functools.partial(self._load, rows)
        step, size = self._window

        def neighbours(column: ir.Value, lanes: int) -> Neighbours:
            return Neighbours(
                lambda index: self._load(
                    rows, builder.add(column, builder.mul(index, step)), lanes
                ),
                size,
            )

        return neighbours

    def prefetch(self, row: ir.Value, column: ir.Value, lanes: int) -> None:
        """Asks for the cache lines of a large array that the sweep will reach soon."""
        if not self.prefetches:
            return
        if self.is_streamed:
            self.fetch(row, self.builder.add(column, self._ahead), lanes)

    def fetch(self, row: ir.Value, column: ir.Value, lanes: int) -> None:
        if self.is_streamed:
            first = self.address(row, column)
            for line in range(0, lanes, CACHE_LINE // ITEM_BYTES[self.dtype]):
                prefetch(self.builder, self.builder.gep(first, [I64(line)]))

    def store(
        self, rows: Rows, column: ir.Value, vector: Vector, keep: Vector | None = None
    ) -> None:
        addresses = self._addresses(rows, column, vector.lanes // len(rows))
        storage.store(addresses, self.dtype, vector, keep)

    def update(
        self, rows: Rows, column: ir.Value, combine: Callable[..., Vector], vector: Vector
    ) -> None:
        """Combines `vector` into a table, in the table's dtype."""
        previous = self._stored(rows, column, vector.lanes // len(rows))
        self.store(rows, column, combine(previous, vector.to_float(previous.element)))

    def _load(self, rows: Rows, column: ir.Value, lanes: int) -> Vector:
        return self._stored(rows, column, lanes).to_float(self.compute)

    def _stored(self, rows: Rows, column: ir.Value, lanes: int) -> Vector:
        addresses = self._addresses(rows, column, lanes)
        each = lanes * len(rows) // len(addresses)
        return storage.load(self.builder, addresses, self.dtype, each)

    def _addresses(self, rows: Rows, column: ir.Value, lanes: int) -> list[ir.Value]:
        """Returns an address for each row, or for each lane where the values are not adjacent."""
        builder = self.builder
        if self.view.member is None:
            return [self.address(row, column) for row in rows]
        columns = [builder.add(column, I64(lane)) for lane in range(lanes)]
        return [self.address(row, builder.add(each, each)) for row in rows for each in columns]
