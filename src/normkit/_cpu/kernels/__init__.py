"""Holds the CPU kernels, which check nothing.

A kernel is its control code in Numba, `control(job, steps, task)`, and the formulas that it sweeps.
"""

from collections.abc import Callable
from typing import Any

from normkit._cpu.control.job import callable_from_control
from normkit._cpu.simd.formulas import Formula, Sweep


def swept(**options: Any) -> Callable[[Formula], Any]:
    """Makes a formula a loop that control code calls as `name(job, tile, site)`.

    Other formulas call it as `name.formula(job, at)`.
    """

    def decorate(formula: Formula) -> Any:
        sweep = callable_from_control(Sweep(formula, **options))
        sweep.formula = formula
        return sweep

    return decorate


tabulated = swept(combine=None)
"""This decorator makes a formula on tables a loop over one row, in float64."""
