"""Schedules renorm and weight norm."""

from normkit._core.problem import Problem, Slices, Stage
from normkit._cpu.kernels import slices
from normkit._cpu.run import Run, Schedule, fields_of
from normkit._cpu.schedules.grid import cut
from normkit._cpu.schedules.pipelining import can_pipeline, pipeline_constants, rows_per_block
from normkit._cpu.steps import FUSED, MERGE, REDUCE

# A slice made of shorter runs is summed down columns, which needs no sum across lanes.
_SHORTEST_RUN = 128
# A block of whole slices has this many elements, so that backward finds x and dy in L1 again.
_SMALL_BLOCK = 1 << 12


def schedule(problem: Problem, reduction: Slices, stage: Stage) -> Schedule:
    _, outer, count, inner = problem.collapsed
    if outer == 1 or inner >= _SHORTEST_RUN:
        grid = cut(outer, count, inner, 1, planar=True, small_block=_SMALL_BLOCK)
        grid = grid._replace(fused=grid.fused and outer == 1)
    else:
        grid = cut(1, count * inner, outer, inner, planar=False)
    group_size = grid.channels // count
    # Small whole powers multiply out.
    norm = str(int(reduction.p)) if reduction.p in (3, 4) else reduction.norm
    constants = slices.Constants(norm, needs_peak=norm not in ("1", "2"), needs_sum=norm != "max")
    pipelined = grid.planar and can_pipeline(grid, problem.compute_dtype)
    pipelined = pipelined and not constants.needs_peak and stage is not Stage.PARAMETERS
    if stage.is_forward and inner > _SMALL_BLOCK:  # Such a row stays in L1 only if it is alone.
        pipelined = False
    if pipelined:
        grid = grid._replace(channel_step=rows_per_block(count, inner, problem.compute_dtype))
    settings = slices.Settings(
        p=float(reduction.p),
        max_norm=float(reduction.max_norm),
        eps=float(reduction.eps),
        partial_rows=grid.batch * grid.pieces,
    )
    lengths = slices.Lengths(
        partial_sums=grid.partials,
        partial_peaks=grid.partials if constants.needs_peak else 0,
        slices=count,
        band_length=grid.channel_step,
    )
    steps = REDUCE | MERGE if stage is Stage.PARAMETERS else FUSED
    run = Run(
        slices.FORWARD if stage.is_forward else slices.BACKWARD,
        grid.launches(group_size, steps, pool=grid.batch),
        problem.size,
        problem.compute_dtype,
        problem.arrays(stage),
        settings=fields_of(grid.settings(group_size), settings),
        constants=fields_of(
            grid.layout(problem.compute_dtype), pipeline_constants(grid, pipelined), constants
        ),
        lengths=fields_of(lengths),
    )
    return (run,)
