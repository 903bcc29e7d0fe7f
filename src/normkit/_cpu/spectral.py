"""Launch rules for spectral norm."""

from typing import Any

from normkit._cpu.grid import cut
from normkit._cpu.kernels import spectral
from normkit._cpu.program import Program
from normkit._ops.plan import Plan, Steps
from normkit._ops.spectral_norm import SpectralNorm


def prepare(plan: Plan, op: SpectralNorm) -> Steps:
    _, outer, channels, inner = plan.fold
    planar = inner > 1
    sides = (outer, channels, inner) if planar else (1, channels, outer)
    grid = cut(*sides, 1, planar)._replace(fused=False)
    tables = {"sums": ("float64", grid.partials), "pull": ("float64", 1)}
    settings: dict[str, Any] = {"planar": planar, "partials": grid.partials, **grid.settings()}
    forward, backward = (
        Program(kernel, plan, grid.launches(1), arrays, tables, {}, **settings)
        for kernel, arrays in (
            (spectral.forward, plan.forward_arrays()),
            (spectral.backward, plan.backward_arrays()),
        )
    )
    return Steps(forward, backward, backward)
