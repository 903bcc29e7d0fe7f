"""CPU kernels: Numba with explicit SIMD."""

from typing import Any

from normkit._cpu import moments, rows, slices, spectral, window
from normkit._cpu.transpose import transposer
from normkit._ops.plan import Plan, Steps

__all__ = ["moments", "prepare", "transposer"]

_FAMILIES: dict[str, Any] = dict(
    moments=moments, rows=rows, slices=slices, spectral=spectral, window=window
)


def prepare(plan: Plan) -> Steps:
    """Bind the plan's kernels. Each is compiled when it is first called."""
    steps: Steps = _FAMILIES[plan.family].prepare(plan, plan.op)
    return steps
