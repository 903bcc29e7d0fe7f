"""Schedules maps and sums."""

from normkit._core.formulas import formulas_for
from normkit._core.problem import NoNorm, Problem, Stage
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, SAMPLE_CHANNELS
from normkit._cpu.kernels import elementwise
from normkit._cpu.run import Launch, Run, Schedule, fields_of
from normkit._cpu.schedules.grid import plain_blocks
from normkit._cpu.schedules.totals import Totals, with_roles
from normkit._cpu.steps import FUSED

# Nothing is read twice, so blocks can be small, and share out evenly among the threads.
_BLOCK = 1 << 14


def schedule(problem: Problem, reduction: NoNorm, stage: Stage) -> Schedule:
    batch, outer, channels, inner = problem.collapsed
    arrays, outputs = problem.arrays(stage), formulas_for(problem, stage).outputs
    position_terms = with_roles(outputs, arrays, [POSITIONS])
    terms = with_roles(outputs, arrays, [ELEMENTS, CHANNELS, SAMPLE_CHANNELS])
    grid = plain_blocks(
        batch, channels, outer * inner, inner > 1, _BLOCK, sums_positions=bool(position_terms)
    )
    totals = Totals(
        per_channel=list(with_roles(outputs, arrays, [CHANNELS])),
        per_sample_channel=list(with_roles(outputs, arrays, [SAMPLE_CHANNELS])),
        per_position=list(position_terms),
        grid=grid,
        channel_rows=batch * grid.pieces,
        sample_rows=grid.pieces,
    )
    constants = elementwise.Constants(tuple(terms.items()), tuple(position_terms.items()))
    run = Run(
        elementwise.KERNEL,
        [Launch(FUSED, grid.tasks), *totals.launches()],
        problem.size,
        problem.compute_dtype,
        arrays,
        settings=fields_of(grid.settings(group_size=1), totals.settings()),
        constants=fields_of(grid.layout(problem.compute_dtype), constants, totals.constants()),
        lengths=fields_of(totals.lengths()),
        numbers=problem.numbers,
    )
    return (run,)
