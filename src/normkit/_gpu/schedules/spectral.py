"""Schedules spectral norm as three launches: reduce, merge and apply."""

from normkit._core.problem import Bilinear, Problem, Stage
from normkit._gpu.kernels import spectral
from normkit._gpu.launch import Launch, Schedule, Table
from normkit._gpu.schedules import tiling


def schedule(problem: Problem, reduction: Bilinear, stage: Stage) -> Schedule:
    _, outer, channels, inner = problem.collapsed
    sides = (outer, channels, inner) if inner > 1 else (1, channels, outer)
    split = tiling.split(problem, *sides, planar=inner > 1, skew=False)
    count, warps = split.appliers, split.tiling.warps
    settings = {**split.settings(), "count": count, "BLOCK": tiling.merge_block(count)}
    launches = [
        Launch(spectral.reduce, count, warps, settings),
        Launch(spectral.merge, 1, 4, settings),
        Launch(spectral.apply, count, warps, settings),
    ]
    tables = {"partials": Table("float64", count)}
    if not stage.is_forward:
        tables["dot"] = Table("float64", 1)
    return Schedule(launches, problem.arrays(stage), tables)
