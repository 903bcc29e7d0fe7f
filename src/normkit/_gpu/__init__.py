"""GPU kernels: Triton. Reductions have one writer per partial and merge in a fixed order."""

from typing import Any

from normkit._gpu import moments, slices, window
from normkit._ops.plan import Plan, Steps

_FAMILIES: dict[str, Any] = {"moments": moments, "slices": slices, "window": window}


def prepare(plan: Plan) -> Steps:
    steps: Steps = _FAMILIES[plan.op.family].prepare(plan, plan.op)
    return steps
