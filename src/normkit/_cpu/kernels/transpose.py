"""Copies (batch, rows, columns) to (batch, columns, rows), bit for bit."""

from normkit._cpu.simd.inlining import inline
from normkit._cpu.simd.job import Job
from normkit._cpu.simd.squares import SIDE, copy_element, transpose_square

# Rows that are read together. Their squares fill whole cache lines of the result.
_BAND = 4 * SIDE


@inline
def copy(job: Job, step: int, task: int) -> None:
    rows, columns = job.rows, job.columns
    offset = task // (job.down * job.across) * rows * columns
    x, y = job.x + offset, job.y + offset
    top, left = task // job.across % job.down * job.row_step, task % job.across * job.column_step
    bottom, right = min(top + job.row_step, rows), min(left + job.column_step, columns)
    if rows < SIDE or columns < SIDE:
        for column in range(left, right):
            for row in range(top, bottom):
                copy_element(y + (column * rows + row), x + (row * columns + column))
        return
    for band in range(top, bottom, _BAND):
        for start in range(left, right, SIDE):
            # A last square overlaps the one before, and writes the same values again.
            column = min(start, columns - SIDE)
            for first in range(band, min(band + _BAND, bottom), SIDE):
                row = min(first, rows - SIDE)
                transpose_square(
                    y + (column * rows + row), rows, x + (row * columns + column), columns
                )
