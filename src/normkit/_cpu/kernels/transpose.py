"""Copies (batch, rows, columns) to (batch, columns, rows), bit for bit."""

from typing import Any, NamedTuple

from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.run import Kernel
from normkit._cpu.simd.frame import Frame, Tile
from normkit._cpu.simd.squares import Matrix, Transposing


def _locate(frame: Frame) -> tuple[Any, Any, Matrix, Matrix]:
    builder, (height, width, offset, columns) = frame.builder, frame.tile
    top, left, rows = map(frame.value, ("top", "left", "all_rows"))

    def matrix(row: Any, column: Any, stride: Any) -> Matrix:
        return Matrix(builder.add(offset, builder.add(builder.mul(row, stride), column)), stride)

    return height, width, matrix(top, left, columns), matrix(left, top, rows)


_transposing = callable_from_control(Transposing("transposing", "x", "y", _locate))


class _Corner(NamedTuple):
    top: int
    left: int


@inline
def copy(job: Job, step: int, task: int) -> None:
    rows, columns = job.all_rows, job.columns
    offset = task // (job.down * job.across) * rows * columns
    top, left = task // job.across % job.down * job.row_step, task % job.across * job.column_step
    tile = Tile(
        least(job.row_step, rows - top), least(job.column_step, columns - left), offset, columns
    )
    _transposing(job, tile, _Corner(top, left))


KERNEL = Kernel(copy, (_transposing,), {}, _Corner)
