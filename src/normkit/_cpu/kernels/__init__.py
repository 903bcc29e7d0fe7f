"""Kernels: control code in Numba, `control(job, step, task)`, and the formulas that it sweeps.

They check nothing.
"""

from collections.abc import Callable
from typing import Any

from normkit._cpu.control.job import callable_from_control
from normkit._cpu.simd.formulas import Formula, Sweep


def swept(**options: Any) -> Callable[[Formula], Any]:
    """Make a formula a loop that control code calls as `name(job, tile, site)`."""
    return lambda formula: callable_from_control(Sweep(formula, **options))


tabulated = swept(combine=None)
"""For a formula on tables: one row, in float64."""
