"""Schedules layer norm, RMS norm, `normalize`, and group norm without positions."""

import math

from normkit._core.expression import operand, replace
from normkit._core.formulas import formulas_for, reads_dh
from normkit._core.fusion import X
from normkit._core.problem import Problem, Rows, Stage
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS, SAMPLE_CHANNELS
from normkit._cpu.kernels.rows import backward, common, forward
from normkit._cpu.kernels.statistics import Measuring
from normkit._cpu.kernels.totals import Terms
from normkit._cpu.run import Launch, Run, Schedule, fields_of
from normkit._cpu.schedules.grid import WHOLE_VECTORS, Grid, divide_up, even_step
from normkit._cpu.schedules.pipelining import (
    BLOCK_BYTES,
    can_pipeline,
    pipeline_constants,
    rows_per_block,
)
from normkit._cpu.schedules.totals import Totals, with_roles
from normkit._cpu.simd.sweeps import TERMS_DOWN_COLUMN
from normkit._cpu.steps import APPLY, FUSED, REDUCE

# Without a pipeline, a block has this many elements. Forward reads it again from L1, and backward
# twice from L2.
_FORWARD_BLOCK, _BACKWARD_BLOCK = 1 << 12, 1 << 15
# More rows that lie a power of two apart would evict each other from L1.
_MOST_ROWS = 32
# A pipeline adds to the parameters' sums in each row. For several, that pays while they stay in L1.
_MOST_RECENT_SUMS = 3072
# Planar blocks cut across memory, and shorter runs would defeat the prefetcher.
_SHORTEST_RUN = 256
# A row of partial parameter gradients takes at least this many positions, to outweigh its cost.
_POSITIONS_PER_PARTIAL, _MOST_PARTIALS = 32, 64
# With fewer such rows, a large tensor's parameter gradients get a pass of their own, in bands.
_ENOUGH_TASKS, _LARGE, _BAND = 4, 1 << 16, 1024


def schedule(problem: Problem, reduction: Rows, stage: Stage) -> Schedule:
    planner = _Planner(problem, reduction, stage)
    if stage.is_forward:
        return (planner.forward_run(),)
    steps = 0 if stage is Stage.PARAMETERS else APPLY
    sums = planner.terms(CHANNELS, SAMPLE_CHANNELS)
    if sums:
        steps |= REDUCE
    has_enough_tasks = (
        reduction.groups > 1 or planner.partial_rows >= _ENOUGH_TASKS or problem.size < _LARGE
    )
    if has_enough_tasks or not sums or any(reads_dh(term) for _, term in sums):
        return (planner.backward_run(steps, planner.group_size),)
    parameters = planner.backward_run(REDUCE, _BAND)
    if not steps & APPLY:
        return (parameters,)
    return planner.backward_run(APPLY, planner.group_size), parameters


def _partial_rows(positions: int) -> int:
    """Returns how many tasks share the sums for the parameters.

    Each row of partial sums crosses between cores, which costs as much as several positions. So
    their count grows with the root of the positions, in powers of two, which share out evenly.
    """
    root = math.isqrt(positions // _ENOUGH_TASKS) or 1
    power_of_two = 1 << root.bit_length() - 1
    return min(power_of_two, positions // _POSITIONS_PER_PARTIAL or 1, _MOST_PARTIALS)


class _Planner:
    def __init__(self, problem: Problem, reduction: Rows, stage: Stage) -> None:
        batch, outer, self.channels, inner = problem.collapsed
        self.problem, self.reduction, self.stage = problem, reduction, stage
        self.arrays, self.formulas = problem.arrays(stage), formulas_for(problem, stage)
        self.planar = inner > 1
        self.varies_by_sample = any(a.role == SAMPLE_CHANNELS for a in problem.inputs.values())
        self.samples = batch if self.planar or self.varies_by_sample else 1
        self.positions = batch * outer * inner // self.samples
        self.group_size = self.channels // reduction.groups
        self.partial_rows = _partial_rows(self.samples * self.positions)

    def terms(self, *roles: str) -> Terms:
        return tuple(with_roles(self.formulas.outputs, self.arrays, roles).items())

    def forward_run(self) -> Run:
        problem, h = self.problem, self.formulas.h
        grid = self._grid(self.group_size, _FORWARD_BLOCK // self.group_size)
        pipelined = self.stage is not Stage.REBUILD and self._can_pipeline(grid)
        if pipelined:
            most_rows = _MOST_ROWS if grid.bands > 1 else self.positions
            grid = self._for_pipeline(grid, BLOCK_BYTES, most_rows)
        layout = grid.layout(problem.compute_dtype)
        staging = "" if h == X else "staged"
        if "total" in self.arrays:
            staging = "total"
        measuring = Measuring(self.reduction.centered, layout.tiny, h, staging)
        staged_h = operand(staging) if staging else X
        own = forward.Constants(staged_h, replace(self.formulas.outputs["y"], h, staged_h))
        lengths = forward.Lengths(grid.position_step, grid.block_size if staging == "staged" else 0)
        return Run(
            forward.KERNEL,
            [Launch(FUSED, grid.tasks)],
            problem.size,
            problem.compute_dtype,
            self.arrays,
            settings=self._settings(grid),
            constants=fields_of(
                layout, pipeline_constants(grid, pipelined), self._constants(), own, measuring
            ),
            lengths=fields_of(lengths),
            numbers=problem.numbers,
        )

    def backward_run(self, steps: int, band: int) -> Run:
        problem = self.problem
        grid = self._grid(band, _BACKWARD_BLOCK // min(band, self.group_size))
        channel_terms = self.terms(CHANNELS, SAMPLE_CHANNELS) if steps & REDUCE else ()
        sums_fit = len(channel_terms) == 1 or len(channel_terms) * band <= _MOST_RECENT_SUMS
        pipelined = bool(steps & APPLY) and sums_fit and self._can_pipeline_backward(grid)
        if pipelined:
            # It reads twice as much as forward, and a block's rows are summed in float32.
            grid = self._for_pipeline(grid, BLOCK_BYTES // 2, most_rows=TERMS_DOWN_COLUMN)
        sections = self.samples if self.varies_by_sample else 1
        pieces_per_section = self.samples * grid.pieces // sections
        pieces_per_task = 1
        if steps & REDUCE:
            pieces_per_task = divide_up(pieces_per_section, divide_up(self.partial_rows, sections))
        rows_per_section = divide_up(pieces_per_section, pieces_per_task)
        own = backward.Constants(
            h=self.formulas.h,
            g=self.formulas.g,
            element_terms=self.terms(ELEMENTS) if steps & APPLY else (),
            channel_terms=() if pipelined else channel_terms,
            recent_terms=channel_terms if pipelined else (),
            position_terms=self.terms(POSITIONS) if steps & APPLY else (),
        )
        summed = dict(channel_terms)
        totals = Totals(
            per_channel=list(with_roles(summed, self.arrays, [CHANNELS])),
            per_sample_channel=list(with_roles(summed, self.arrays, [SAMPLE_CHANNELS])),
            per_position=list(dict(own.position_terms)),
            grid=grid,
            channel_rows=sections * rows_per_section,
            sample_rows=rows_per_section,
        )
        closing_period = max(TERMS_DOWN_COLUMN // grid.position_step, 1)
        walk = backward.Settings(pieces_per_task, pieces_per_section, closing_period)
        turn_step = grid.position_step if pipelined else 0
        lengths = backward.Lengths(
            grid.position_step + turn_step, recent_sums=len(own.recent_terms) * band
        )
        layout = grid.layout(problem.compute_dtype)
        # A launch that only applies takes its tasks in reverse, which a pipeline cannot.
        main_launch = Launch(FUSED if pipelined else steps, totals.channel_rows * grid.bands)
        return Run(
            backward.KERNEL,
            [main_launch, *totals.launches()],
            problem.size,
            problem.compute_dtype,
            {name: array for name, array in self.arrays.items() if name != "dx" or steps & APPLY},
            settings=self._settings(grid, turn_step) | fields_of(walk, totals.settings()),
            constants=fields_of(
                layout,
                pipeline_constants(grid, pipelined),
                self._constants(),
                own,
                totals.constants(),
            ),
            lengths=fields_of(lengths, totals.lengths()),
            numbers=problem.numbers,
        )

    def _grid(self, band: int, wanted_positions: int) -> Grid:
        if self.planar:
            step = even_step(self.positions, max(wanted_positions, _SHORTEST_RUN), WHOLE_VECTORS)
        else:
            step = even_step(self.positions, min(wanted_positions, _MOST_ROWS))
        return Grid(
            self.samples, self.channels, self.positions, band, step, fused=True, planar=self.planar
        )

    def _can_pipeline(self, grid: Grid) -> bool:
        return not self.planar and can_pipeline(grid, self.problem.compute_dtype)

    def _can_pipeline_backward(self, grid: Grid) -> bool:
        """Returns whether one walk along whole rows, one at a time, can give every gradient."""
        has_whole_rows = grid.bands == 1 and not grid.layout(self.problem.compute_dtype).tiny
        has_other_sums = bool(self.terms(POSITIONS))
        if not has_whole_rows or has_other_sums or "dx" not in self.arrays:
            return False
        return self._can_pipeline(grid)

    def _for_pipeline(self, grid: Grid, size: int, most_rows: int) -> Grid:
        step = rows_per_block(most_rows, grid.channel_step, self.problem.compute_dtype, size)
        return grid._replace(position_step=min(step, self.positions))

    def _settings(self, grid: Grid, turn_step: int = 0) -> dict[str, float]:
        own = common.Settings(
            eps=float(self.reduction.eps),
            share=1 / self.group_size,
            statistics_plane=self.problem.statistics.shape[0] // 2,
        )
        return fields_of(grid.settings(self.group_size, turn_step=turn_step), own)

    def _constants(self) -> common.Constants:
        return common.Constants(
            centered=self.reduction.centered,
            clamped=self.reduction.clamped,
            reduces=self.stage is not Stage.REBUILD,
        )
