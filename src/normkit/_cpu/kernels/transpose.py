"""Copies (batch, rows, columns) to (batch, columns, rows), bit for bit, one block in each task."""

from typing import NamedTuple

from llvmlite import ir

from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.run import Kernel
from normkit._cpu.simd.frame import Frame, Tile
from normkit._cpu.simd.squares import Matrix, Placement, Transposing


class Settings(NamedTuple):
    all_rows: int  # A matrix has this many rows. The name `rows` is taken by those of a tile.
    columns: int
    row_step: int  # A block has this many rows.
    column_step: int  # A block has this many columns.
    blocks_down: int
    blocks_across: int


class Constants(NamedTuple):
    square_side: int  # Squares of this side are transposed in registers.


class _Corner(NamedTuple):
    """A block's first row and column in its matrix."""

    top: int
    left: int


def _place(frame: Frame) -> Placement:
    """Emits the code that finds a block in x, and its mirror image in y."""
    builder, tile = frame.builder, frame.tile
    top, left = frame.value("top"), frame.value("left")

    def matrix(row: ir.Value, column: ir.Value, stride: ir.Value) -> Matrix:
        within = builder.add(builder.mul(row, stride), column)
        return Matrix(builder.add(tile.offset, within), stride)

    source, target = matrix(top, left, tile.stride), matrix(left, top, frame.value("all_rows"))
    return Placement(tile.rows, tile.width, source, target)


_transposing = callable_from_control(Transposing("transposing", "x", "y", _place))


@inline
def _copy(job: Job, steps: int, task: int) -> None:
    rows, columns = job.all_rows, job.columns
    matrix = task // (job.blocks_down * job.blocks_across)
    top = task // job.blocks_across % job.blocks_down * job.row_step
    left = task % job.blocks_across * job.column_step
    height, width = least(job.row_step, rows - top), least(job.column_step, columns - left)
    _transposing(job, Tile(height, width, matrix * rows * columns, columns), _Corner(top, left))


KERNEL = Kernel("transpose.copy", _copy, (_transposing,), {}, _Corner)
