"""Schedules for slices: renorm and weight norm."""

from normkit._core.problem import Problem, Slices, Stage
from normkit._cpu.control.entry import APPLY, FUSED
from normkit._cpu.kernels import slices
from normkit._cpu.run import Run, Schedule
from normkit._cpu.schedules.grid import cut
from normkit._cpu.simd.sweeps import is_tiny

# A slice made of shorter runs is summed down columns, which needs no sum across lanes.
_SHORTEST_RUN = 128


def schedule(problem: Problem, reduction: Slices, stage: Stage) -> Schedule:
    _, outer, count, inner = problem.fold
    planar = outer == 1 or inner >= _SHORTEST_RUN
    if planar:
        grid = cut(outer, count, inner, 1, planar)
        grid = grid._replace(fused=grid.fused and outer == 1)
    else:
        grid = cut(1, count * inner, outer, inner, planar)
    p, size = reduction.p, grid.channels // count
    norm = str(int(p)) if p in (3, 4) else reduction.norm  # Small whole powers multiply out.
    constants = {
        "planar": planar,
        "tiny": is_tiny(grid.width(planar), problem.compute_dtype),
        "norm": norm,
        "needs_peak": norm not in ("1", "2"),
        "needs_sum": norm != "max",
    }
    numbers = {name: float(value) for name, value in reduction._asdict().items()}
    settings = numbers | {"partial_rows": grid.batch * grid.pieces} | grid.settings(size)
    settings["lookahead"] = grid.lookahead(planar)
    shared = {"sums": grid.partials, "peaks": grid.partials * (norm not in ("1", "2"))}
    shared |= {"scales": count, "pulls": 0 if stage.is_forward else count}
    lengths = shared | dict.fromkeys(("scale", "pull", "norms"), grid.channel_step)
    kernel = slices.FORWARD if stage.is_forward else slices.BACKWARD
    launches = grid.launches(
        size, FUSED & ~APPLY if stage is Stage.PARAMETERS else FUSED, grid.batch
    )
    sizes = problem.size, problem.compute_dtype
    return (
        Run(
            kernel,
            launches,
            *sizes,
            problem.arrays(stage),
            lengths,
            tuple(shared),
            settings,
            constants,
        ),
    )
