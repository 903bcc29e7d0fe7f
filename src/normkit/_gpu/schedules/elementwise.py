"""Schedules maps and sums."""

from normkit._core.problem import NoNorm, Problem, Stage
from normkit._gpu.kernels import elementwise
from normkit._gpu.launch import Launch, Schedule
from normkit._gpu.schedules import tiling
from normkit._gpu.schedules.outputs import Outputs


def schedule(problem: Problem, reduction: NoNorm, stage: Stage) -> Schedule:
    batch, outer, channels, inner = problem.collapsed
    skew = not tiling.varies_by_position(problem)
    split = tiling.split(problem, batch, channels, outer * inner, inner > 1, skew)
    outputs = Outputs(problem, stage, batch, split.bands)
    formulas = outputs.formulas(early=outputs.routed(outputs.terms, split.pieces))
    settings = {**split.settings(), **outputs.settings(formulas)}
    launch = Launch(elementwise.evaluate, split.reducers, split.tiling.warps, settings)
    return Schedule([launch, *outputs.adding_up()], outputs.arrays, outputs.tables)
