"""Schedules for spectral norm."""

from normkit._core.problem import Bilinear, Problem, Stage
from normkit._cpu.kernels import spectral
from normkit._cpu.run import Run, Schedule
from normkit._cpu.schedules.grid import cut
from normkit._cpu.simd.sweeps import is_tiny


def schedule(problem: Problem, reduction: Bilinear, stage: Stage) -> Schedule:
    _, outer, channels, inner = problem.fold
    planar = inner > 1
    sides = (outer, channels, inner) if planar else (1, channels, outer)
    grid = cut(*sides, 1, planar)._replace(fused=False)
    lengths = {"sums": grid.partials, "scale": grid.channel_step, "pull": grid.channel_step}
    settings = {"partials": grid.partials, **grid.settings(channels)}
    tiny = is_tiny(grid.width(planar), problem.compute_dtype)
    constants = {"planar": planar, "tiny": tiny, "is_forward": stage.is_forward}
    launches, sizes = (
        grid.launches(channels, pool=grid.batch),
        (problem.size, problem.compute_dtype),
    )
    arrays = problem.arrays(stage)
    return (
        Run(
            spectral.KERNEL, launches, *sizes, arrays, lengths, tuple(lengths), settings, constants
        ),
    )
