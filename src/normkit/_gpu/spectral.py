"""Launch rules for spectral norm."""

from normkit._gpu import tiling
from normkit._gpu.kernels import spectral
from normkit._gpu.program import Launch, Program
from normkit._ops.plan import Plan, Steps
from normkit._ops.spectral_norm import SpectralNorm


def prepare(plan: Plan, op: SpectralNorm) -> Steps:
    _, outer, channels, inner = plan.fold
    sides = (outer, channels, inner) if inner > 1 else (1, channels, outer)
    split = tiling.split(plan, *sides, planar=inner > 1, skew=False)
    count, warps = split.appliers, split.tiling.warps
    settings = {**split.settings(), "count": count, "BLOCK": tiling.merge_block(count)}
    launches = [
        Launch(spectral.reduce, count, warps, settings),
        Launch(spectral.merge, 1, 4, settings),
        Launch(spectral.apply, count, warps, settings),
    ]
    tables = {"partials": ("float64", count)}
    backward = Program(launches, plan.backward_arrays(), tables | {"dot": ("float64", 1)})
    return Steps(Program(launches, plan.forward_arrays(), tables), backward, backward)
