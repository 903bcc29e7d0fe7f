"""Schedules group, instance and batch norm.

The records of settings and constants are defined, and explained, beside the kernels that read them.
"""

from normkit._core import expression, layout
from normkit._core.expression import ZERO, Expression
from normkit._core.formulas import formulas_for
from normkit._core.problem import Join, Moments, Problem, Stage
from normkit._core.slots import CHANNELS, ELEMENTS, ITEM_BYTES, POSITIONS, SAMPLE_CHANNELS
from normkit._cpu.kernels import running
from normkit._cpu.kernels.moments import backward, common, forward
from normkit._cpu.kernels.statistics import Measuring
from normkit._cpu.run import Launch, Run, Schedule, fields_of
from normkit._cpu.schedules.gradient_sweeps import BUFFERED, GradientSweeps
from normkit._cpu.schedules.grid import (
    BLOCK,
    WHOLE_VECTORS,
    Grid,
    cut,
    divide_up,
    even_step,
    plain_blocks,
    stays_in_cache,
)
from normkit._cpu.schedules.pipelining import can_pipeline, pipeline_constants, rows_per_block
from normkit._cpu.schedules.totals import Totals, with_roles
from normkit._cpu.simd.squares import side_for
from normkit._cpu.steps import (
    APPLY,
    CHANNEL_TOTALS,
    FUSED,
    MERGE,
    REDUCE,
    RUNNING,
    SAMPLE_CHANNEL_TOTALS,
    TOTALS,
)

# Batch norm takes about this many adjacent elements from each sample, to keep the prefetcher fed.
_POOLED_RUN = 2048
# Batch norm's shorter rows are summed down the batch, as columns, if that makes fewer sums.
_SHORTEST_ROW = 128
# A pipeline's block is one group, and a smaller one would wait for its coefficients.
_SMALLEST_PIPELINED_GROUP = 1024
# In a block up to this size, keeping dz in cache beats computing an activation's slope again.
_MOST_BUFFERED = 1 << 17
# A result is transposed in parts of about this many elements, which stay in L1, and of whole lines.
_TRANSPOSED_PART, _FEWEST_TRANSPOSED_ROWS = 1 << 12, 32
# With fewer channels or positions, the transposition is better done apart.
_SHORTEST_TRANSPOSED_SIDE = 8

_STEPS = {
    Stage.FORWARD: FUSED,
    Stage.BACKWARD: FUSED | TOTALS,
    Stage.BACKWARD_FROM_BOTH: FUSED | TOTALS,
    Stage.PARAMETERS: REDUCE | MERGE | TOTALS,
    Stage.REBUILD: APPLY,
    Stage.MEASURE: REDUCE | MERGE,
    Stage.APPLY: APPLY,
    Stage.MEASURE_GRADIENT: REDUCE | MERGE | CHANNEL_TOTALS,
    Stage.APPLY_GRADIENT: APPLY | SAMPLE_CHANNEL_TOTALS,
}


def schedule(problem: Problem, reduction: Moments, stage: Stage) -> Schedule:
    planner = _Planner(problem, reduction, stage)
    return (planner.forward_run() if stage.is_forward else planner.backward_run(),)


def transposing(problem: Problem) -> Problem | None:
    """Returns the problem with a planar result, if the kernels can transpose it on their way."""
    x, y, collapsed = problem.x, problem.results["y"], problem.collapsed
    if not isinstance(problem.reduction, Moments):
        return None
    if "lengths" in problem.inputs or "y" in problem.backward_plan.kept or x.dtype != y.dtype:
        return None
    if problem.fusion.stores or any(a.role == POSITIONS for a in problem.inputs.values()):
        return None
    source = layout.memory_order(x.shape, x.strides)
    sides = layout.transposition(
        x.shape, source, layout.memory_order(x.shape, problem.output_strides)
    )
    if sides is None or collapsed.inner != 1 or sides.columns != collapsed.channels:
        return None
    if min(sides.rows, sides.columns) < _SHORTEST_TRANSPOSED_SIDE or problem.size < BLOCK // 2:
        return None
    # Batch norm takes all its samples for one, and must now tell them apart.
    varies_by_sample = any(array.role == SAMPLE_CHANNELS for array in problem.inputs.values())
    may_split = problem.reduction.pooled and not varies_by_sample
    if sides.batch != collapsed.batch and not may_split:
        return None
    return problem._replace(
        collapsed=collapsed._replace(batch=sides.batch, outer=sides.rows),
        results={"y": y._replace(strides=problem.output_strides)},
    )


def schedule_join(join: Join) -> Schedule:
    run = Run(
        running.JOIN,
        [Launch(0, max(divide_up(join.groups, running.BAND), 1))],
        size=join.ranks * join.groups,
        compute_dtype="float64",
        arrays=join.arrays,
        settings=fields_of(running.JoinSettings(join.ranks, join.groups, float(join.momentum))),
        constants=fields_of(running.JoinConstants(updates_running=bool(join.running))),
        lengths=fields_of(running.Lengths()),
    )
    return (run,)


def _cut_pooled(batch: int, channels: int, positions: int) -> Grid:
    """Gives a task of planar batch norm a few channels of every sample, if those fit in cache."""
    step = even_step(channels, _POOLED_RUN // positions)
    if stays_in_cache(batch * step * positions, divide_up(channels, step)):
        return Grid(batch, channels, positions, step, positions, fused=True, planar=True)
    return cut(batch, channels, positions, 1, planar=True)._replace(fused=False)


def _groups_as_runs(grid: Grid, groups: int) -> Grid:
    """Returns a grid in which each group of planar memory is one long row."""
    group_size = grid.channels // groups
    length = group_size * grid.positions
    runs = grid._replace(channels=groups, positions=length)
    if grid.fused:
        return runs._replace(channel_step=grid.channel_step // group_size, position_step=length)
    return runs._replace(channel_step=1, position_step=even_step(length, BLOCK, WHOLE_VECTORS))


class _Planner:
    def __init__(self, problem: Problem, reduction: Moments, stage: Stage) -> None:
        self.problem, self.reduction, self.stage = problem, reduction, stage
        self.arrays = problem.arrays(stage)
        self.formulas = formulas_for(problem, stage)
        self.reads_running = reduction.frozen and stage is Stage.FORWARD
        self.steps = APPLY if self.reads_running else _STEPS[stage]
        self.transposes = problem.results["y"].strides != problem.x.strides

        batch, outer, channels, inner = problem.collapsed
        self.repeat = 1
        has_short_rows = outer == 1 and inner < min(batch, _SHORTEST_ROW)
        if reduction.pooled and has_short_rows and self._reads_only_elements():
            # Each sample becomes one row, in which a channel has `inner` columns.
            self.repeat = inner
            batch, outer, channels, inner = 1, batch, channels * inner, 1
        if outer == 1 and not self._tells_channels_apart():  # A planar group is then one row.
            channels, inner = reduction.groups, channels // reduction.groups * inner
        self.group_size = channels // reduction.groups
        self.pool = batch if reduction.pooled else 1
        positions, planar = outer * inner, outer == 1
        if with_roles(self.formulas.outputs, self.arrays, [POSITIONS]):
            self.grid = plain_blocks(batch, channels, positions, planar, sums_positions=True)
        elif self.pool == 1:
            self.grid = cut(batch, channels, positions, self.group_size, planar)
        elif planar:
            self.grid = _cut_pooled(batch, channels, positions)
        else:
            self.grid = plain_blocks(batch, channels, positions, planar)
        if "gradient_means" in self.arrays or not self.steps & REDUCE:
            self.grid = self.grid._replace(fused=False)  # No task has all that it needs.
        self.pipelined = self._takes_pipeline()
        if self.pipelined and self.pool == 1:
            rows = rows_per_block(channels, positions, problem.compute_dtype)
            self.grid = self.grid._replace(
                channel_step=self.group_size if self.group_size > 1 else rows
            )

    def _tells_channels_apart(self) -> bool:
        return any(array.role != ELEMENTS for array in self.problem.inputs.values())

    def _takes_pipeline(self) -> bool:
        grid, formulas, compute_dtype = self.grid, self.formulas, self.problem.compute_dtype
        does_all_steps = self.steps & FUSED == FUSED
        if not (does_all_steps and grid.planar and can_pipeline(grid, compute_dtype, self.pool)):
            return False
        # A pipeline adds up its channels' sums as they are, over rows of one length.
        has_offset = self.stage.is_forward and formulas.hoisted.offset != ZERO
        if has_offset or "lengths" in self.arrays:
            return False
        # With 16 bits, arithmetic bounds an activation, and that needs the longer unrolling.
        late = formulas.outputs["y"] if self.stage.is_forward else formulas.g
        if ITEM_BYTES[self.problem.x.dtype] == 2 and expression.operation_count(late) > 0:
            return False
        if self.pool > 1:
            return grid.positions >= _SHORTEST_ROW
        return self.group_size == 1 or self._has_groups_for_pipeline()

    def _has_groups_for_pipeline(self) -> bool:
        """Returns whether one group makes a good block, which is summed channel by channel."""
        grid = self.grid
        is_small = self.group_size * grid.positions < _SMALLEST_PIPELINED_GROUP
        many_share_a_block = grid.channel_step > 2 * self.group_size
        if is_small and many_share_a_block:
            return False
        if self.stage.is_forward:  # Without a pipeline, forward sums a group as one long row.
            return grid.positions >= _SHORTEST_ROW
        return not grid.layout(self.problem.compute_dtype).tiny

    def _has_only_elements(self, *expressions: Expression) -> bool:
        """Returns whether the expressions need neither an element's channel nor its position."""
        read = [self.arrays.get(name) for name in expression.operands(*expressions)]
        return all(array is None or array.role == ELEMENTS for array in read)

    def _reads_only_elements(self) -> bool:
        """Returns whether all that varies by channel has been hoisted, in this stage."""
        outputs = self.formulas.outputs
        if any(self.arrays[name].role != ELEMENTS for name in outputs):
            return False
        return self._has_only_elements(self.formulas.h, self.formulas.g, *outputs.values())

    def forward_run(self) -> Run:
        grid, reduction, problem = self.grid, self.reduction, self.problem
        runs = grid
        groups_are_runs = grid.planar and self.group_size > 1 and "lengths" not in self.arrays
        h, offset = self.formulas.h, self.formulas.hoisted.offset
        if groups_are_runs and offset == ZERO and self._has_only_elements(h):
            runs = _groups_as_runs(grid, reduction.groups)

        launches = self._block_launches()
        if not grid.fused and self.steps & REDUCE:
            launches[0] = Launch(REDUCE, runs.tasks)
        updates_running = self.stage is Stage.FORWARD and bool(problem.updated)
        use_running = Launch(RUNNING, divide_up(reduction.groups, running.BAND))
        if self.reads_running:
            launches.insert(0, use_running)
        if updates_running:
            launches.append(use_running)

        rows_at_once = max(grid.channel_step, grid.position_step)
        if self.transposes:
            multiples = divide_up(_TRANSPOSED_PART, grid.channel_step * _FEWEST_TRANSPOSED_ROWS)
            rows_at_once = multiples * _FEWEST_TRANSPOSED_ROWS
        settings = forward.Settings(
            rows_at_once=rows_at_once,
            pools=grid.batch // self.pool,
            momentum=float(reduction.momentum),
            correction=int(reduction.unbiased),
            runs=runs.channels,
            runs_per_group=runs.channels // reduction.groups,
            run_length=runs.positions,
            run_step=runs.channel_step,
            run_position_step=runs.position_step,
            run_pieces=runs.pieces,
            run_pitch=runs.channel_step if grid.fused else runs.channels,
        )
        results = dict(self.formulas.outputs)
        if self.transposes:
            results = {"untransposed": results["y"]}
        lengths = forward.Lengths(
            band_length=self._widest_band(),
            partial_sums=self._partial_sums(grid if self.pipelined else runs),
            rows_to_transpose=rows_at_once * grid.channel_step if self.transposes else 0,
        )
        return Run(
            forward.KERNEL,
            launches,
            problem.size,
            problem.compute_dtype,
            self.arrays,
            settings=self._common_settings() | fields_of(settings),
            constants=self._common_constants(written=["y"])
            | fields_of(
                forward.Constants(self.reads_running, updates_running, tuple(results.items())),
                Measuring(centered=True, tiny_runs=runs.layout(problem.compute_dtype).tiny, h=h),
            ),
            lengths=fields_of(lengths, running.Lengths()),
            numbers=problem.numbers,
        )

    def backward_run(self) -> Run:
        grid, problem = self.grid, self.problem
        totals = self._totals()
        can_buffer = grid.fused and self.pool == 1 and grid.block_size <= _MOST_BUFFERED
        sweeps = GradientSweeps(self.formulas, self.arrays, self.steps, problem.compute_dtype)
        constants = sweeps.constants(self.reduction.frozen, self.transposes, can_buffer)
        widest = self._widest_band()
        lengths = backward.Lengths(
            band_length=2 * widest if self.pipelined else widest,
            partial_sums=self._partial_sums(grid),
            gradient_mean_pairs=2 * widest if grid.fused else problem.statistics.shape[0],
            buffered_block=grid.block_size if constants.dz_again == BUFFERED else 0,
        )
        written = [f"d{name}" for name in ("x", *problem.with_role(ELEMENTS))]
        return Run(
            backward.KERNEL,
            self._block_launches() + totals.launches(self.steps),
            problem.size,
            problem.compute_dtype,
            self.arrays,
            settings=self._common_settings() | fields_of(totals.settings()),
            constants=self._common_constants(written) | fields_of(constants, totals.constants()),
            lengths=fields_of(lengths, totals.lengths()),
            numbers=problem.numbers,
        )

    def _totals(self) -> Totals:
        grid, formulas = self.grid, self.formulas
        per_channel = list(with_roles(formulas.outputs, self.arrays, [CHANNELS]))
        channel_rows = grid.batch * grid.pieces
        if not per_channel:  # `hoist` has left all such gradients to the coefficients, or none.
            channel_rows = grid.batch // self.pool
            if channel_rows > 1 or self.repeat > 1:  # Otherwise one task has a whole gradient.
                hoisted = formulas.coefficient_gradients
                per_channel = list(with_roles(hoisted, self.arrays, [CHANNELS]))
        return Totals(
            per_channel=per_channel,
            per_sample_channel=list(with_roles(formulas.outputs, self.arrays, [SAMPLE_CHANNELS])),
            per_position=list(with_roles(formulas.outputs, self.arrays, [POSITIONS])),
            grid=grid,
            channel_rows=channel_rows,
            sample_rows=grid.pieces,
            repeat=self.repeat,
        )

    def _widest_band(self) -> int:
        grid = self.grid
        if grid.fused:
            return grid.channel_step
        return max(grid.channel_step, grid.merge_step(self.group_size))

    def _block_launches(self) -> list[Launch]:
        return self.grid.launches(self.group_size, self.steps & FUSED, self.pool)

    def _partial_sums(self, grid: Grid) -> int:
        if not self.steps & REDUCE:
            return 0
        return self.pool * grid.channel_step if grid.fused else grid.partials

    def _common_settings(self) -> dict[str, float]:
        grid, parts = self.grid, self.pool * self.group_size
        takes_turns = self.pipelined and not self.stage.is_forward
        own = common.Settings(
            eps=float(self.reduction.eps),
            share=1 / (parts * grid.positions),
            partial_count=parts,
            partial_step=grid.channel_step if self.pool > 1 else 1,
        )
        turn_step = grid.channel_step if takes_turns else 0
        return fields_of(grid.settings(self.group_size, self.pool, turn_step), own)

    def _common_constants(self, written: list[str]) -> dict[str, object]:
        grid = self.grid
        padded = [name for name in written if name in self.arrays and "lengths" in self.arrays]
        constants = common.Constants(
            reduces=bool(self.steps & REDUCE),
            h=self.formulas.h,
            hoisted=self.formulas.hoisted,
            repeats=self.repeat > 1,
            has_groups=self.group_size > 1,
            padded=tuple(padded),
            square_side=side_for(grid.position_step, grid.channel_step) if self.transposes else 0,
        )
        tiles = grid.layout(self.problem.compute_dtype)
        if self.transposes:  # A transposing kernel takes too few rows at once to join them.
            tiles = tiles._replace(joins_rows=False)
        return fields_of(tiles, pipeline_constants(grid, self.pipelined, self.pool), constants)
