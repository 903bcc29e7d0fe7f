"""Sweeps a dense tile of narrow rows as one of fewer, wide rows, which fill the registers.

Channels-last rows of 3 to 48 channels would spend their time on tails. So several adjacent rows
count as one. What varies by column is repeated that often on the stack, and what is summed down
the columns is gathered there, and folded at the end.
"""

import copy
from collections.abc import Callable, Sequence

from llvmlite import ir

from normkit._core.slots import POSITIONS
from normkit._cpu.simd import instructions
from normkit._cpu.simd.frame import Tile, loop
from normkit._cpu.simd.operands import PER_COLUMN, PER_ELEMENT, Operand, View
from normkit._cpu.simd.sweeps import Combine
from normkit._cpu.simd.vector import F64, I64

NARROW = 64
"""Rows of fewer elements can be joined."""
_LONGEST = 1024
# Either many rows are joined, or few. Both make whole registers of any width.
_MANY, _FEW = 64, 16
_MANY_UP_TO = _LONGEST // _MANY

SweepTile = Callable[[Tile, list[Operand], list[Operand]], None]
"""Such a function generates the loops over a tile, given its inputs and outputs.

Sums add to what is there.
"""


def rows_joined(width: int) -> int:
    return _MANY if width <= _MANY_UP_TO else _FEW


def can_join(views: Sequence[View]) -> bool:
    """Returns whether no view tells one channels-last row from the next."""
    return all(view.along != POSITIONS and not view.window for view in views)


def sweep_joined(
    tile: Tile,
    inputs: list[Operand],
    outputs: list[Operand],
    sweep: SweepTile,
    combine: Combine,
    afresh: bool,
) -> None:
    builder = outputs[0].builder
    takes_many = builder.icmp_signed("<=", tile.width, I64(_MANY_UP_TO))
    count = builder.select(takes_many, I64(_MANY), I64(_FEW))
    length, whole_rows = builder.mul(count, tile.width), builder.udiv(tile.rows, count)
    rest = builder.mul(builder.urem(tile.rows, count), tile.width)
    repeated = {o: _repeated(o, tile.width, length) for o in inputs if o.kind is PER_COLUMN}
    gathered = {o: _zeros(o, length) for o in outputs if o.kind is PER_COLUMN}
    on_stack = repeated | gathered

    with loop(builder, I64(0), I64(2)) as part:  # The second part is one row of what is left over.
        is_rest = builder.icmp_signed("==", part, I64(1))
        skipped = builder.select(is_rest, builder.mul(whole_rows, length), I64(0))

        def widened(operand: Operand) -> Operand:
            if operand.kind is not PER_ELEMENT:
                return on_stack.get(operand, operand)
            wide = copy.copy(operand)
            wide.start, wide.stride = builder.gep(operand.start, [skipped]), length
            return wide

        rows = builder.select(is_rest, I64(1), whole_rows)
        width = builder.select(is_rest, rest, length)
        sweep(
            Tile(rows, width, tile.offset, length),
            [*map(widened, inputs)],
            [*map(widened, outputs)],
        )

    for table, sums in gathered.items():
        _fold(table, sums, tile.width, length, combine, afresh)


def _on_stack(operand: Operand, element: ir.Type) -> Operand:
    moved = copy.copy(operand)
    moved.start = instructions.reserve(operand.builder, element, _LONGEST)
    moved.start.align = 64
    moved.dtype = "float64" if element == F64 else "float32"
    return moved


def _repeated(operand: Operand, width: ir.Value, length: ir.Value) -> Operand:
    builder, moved = operand.builder, _on_stack(operand, operand.compute)
    read = operand.reader([I64(0)])
    with loop(builder, I64(0), width) as column:
        moved.store([I64(0)], column, read(column, 1))  # type: ignore[arg-type]
    with loop(builder, I64(0), I64(_MANY.bit_length() - 1)) as doublings:
        filled = builder.shl(width, doublings)
        with builder.if_then(builder.icmp_signed("<", filled, length)):
            item = 8 if operand.compute == F64 else 4
            target = builder.gep(moved.start, [filled])
            instructions.copy(builder, target, moved.start, builder.mul(filled, I64(item)))
    return moved


def _zeros(table: Operand, length: ir.Value) -> Operand:
    moved = _on_stack(table, F64)
    instructions.zero(table.builder, moved.start, table.builder.mul(length, I64(8)))
    return moved


def _fold(
    table: Operand, sums: Operand, width: ir.Value, length: ir.Value, combine: Combine, afresh: bool
) -> None:
    builder, row = table.builder, [I64(0)]
    if afresh:
        instructions.zero(builder, table.start, builder.mul(width, I64(8)))
    wide_sums = copy.copy(sums)
    wide_sums.compute = F64
    read = wide_sums.reader(row)
    count = builder.udiv(length, width)
    with loop(builder, I64(0), count) as index, loop(builder, I64(0), width) as column:
        place = builder.add(builder.mul(index, width), column)
        table.update(row, column, combine, read(place, 1))  # type: ignore[arg-type]
