"""GPU kernels: Triton. Reductions have one writer per partial and merge in a fixed order."""

from typing import Any

from normkit._gpu import moments, rows, slices, spectral, window
from normkit._ops.plan import Plan, Steps

_FAMILIES: dict[str, Any] = dict(
    moments=moments, rows=rows, slices=slices, spectral=spectral, window=window
)


def prepare(plan: Plan) -> Steps:
    steps: Steps = _FAMILIES[plan.family].prepare(plan, plan.op)
    return steps


def transposer(*_: Any) -> None:
    """The framework's own copy serves on a GPU."""
