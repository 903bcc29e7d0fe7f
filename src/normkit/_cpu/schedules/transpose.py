"""Schedules copies between planar and channels-last memory."""

import math

from normkit._core import layout
from normkit._core.layout import Shape
from normkit._core.problem import Operand
from normkit._core.slots import ELEMENTS
from normkit._cpu.kernels import transpose
from normkit._cpu.run import Launch, Run, Schedule, fields_of
from normkit._cpu.schedules.grid import divide_up, even_step
from normkit._cpu.simd.squares import BAND, side_for

# Below this many elements, the framework's copy is not worth compiling a kernel for.
_SMALLEST = 1 << 15
# A block of this many elements, and with no shorter side, stays in L2 while it is read across.
_BLOCK, _SHORTEST = 1 << 15, 128


def schedule_transposition(
    shape: Shape, source: Shape, target: Shape, dtype: str
) -> Schedule | None:
    """Schedules a copy to the target's strides, if that is a large transposition."""
    order = layout.memory_order(shape, source)
    if not layout.is_dense(shape, source, order):
        return None
    sides = layout.transposition(shape, order, layout.memory_order(shape, target))
    if math.prod(shape) < _SMALLEST or sides is None:
        return None
    batch, rows, columns = sides
    row_step = even_step(rows, max(_BLOCK // columns, _SHORTEST), BAND)
    column_step = even_step(columns, _BLOCK // row_step, BAND)
    down, across = divide_up(rows, row_step), divide_up(columns, column_step)
    arrays = {
        "x": Operand(ELEMENTS, shape, source, dtype),
        "y": Operand(ELEMENTS, shape, target, dtype),
    }
    settings = transpose.Settings(rows, columns, row_step, column_step, down, across)
    run = Run(
        transpose.KERNEL,
        [Launch(0, batch * down * across)],
        size=math.prod(shape),
        compute_dtype="float32",  # A copy computes nothing, so any dtype serves.
        arrays=arrays,
        settings=fields_of(settings),
        constants=fields_of(transpose.Constants(square_side=side_for(rows, columns))),
    )
    return (run,)
