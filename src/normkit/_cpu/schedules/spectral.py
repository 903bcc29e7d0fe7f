"""Schedules spectral norm. The whole matrix is one group, so no task does all the steps."""

from normkit._core.problem import Bilinear, Problem, Stage
from normkit._cpu.kernels import spectral
from normkit._cpu.run import Run, Schedule, fields_of
from normkit._cpu.schedules.grid import cut


def schedule(problem: Problem, reduction: Bilinear, stage: Stage) -> Schedule:
    _, outer, channels, inner = problem.collapsed
    if inner > 1:
        grid = cut(outer, channels, inner, 1, planar=True)
    else:
        grid = cut(1, channels, outer, 1, planar=False)
    grid = grid._replace(fused=False)
    run = Run(
        spectral.KERNEL,
        grid.launches(group_size=channels, pool=grid.batch),
        problem.size,
        problem.compute_dtype,
        problem.arrays(stage),
        settings=fields_of(grid.settings(channels), spectral.Settings(partials=grid.partials)),
        constants=fields_of(
            grid.layout(problem.compute_dtype), spectral.Constants(is_forward=stage.is_forward)
        ),
        lengths=fields_of(spectral.Lengths(grid.partials, band_length=grid.channel_step)),
    )
    return (run,)
