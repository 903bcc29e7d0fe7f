"""Schedules for moments: group, instance and batch norm."""

from typing import Any

from normkit._core import layout
from normkit._core.activations import ACTIVATIONS
from normkit._core.chain import inputs_of
from normkit._core.problem import Join, Moments, Problem, Stage
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._cpu.control.entry import (
    APPLY,
    CELL_TOTALS,
    CHANNEL_TOTALS,
    FUSED,
    MERGE,
    REDUCE,
    RUNNING,
)
from normkit._cpu.kernels import moments
from normkit._cpu.kernels.running import BAND, JOIN
from normkit._cpu.run import Run, Schedule
from normkit._cpu.schedules.grid import (
    BLOCK,
    WHOLE_VECTORS,
    Grid,
    cut,
    divide_up,
    even_step,
    stays_in_cache,
)
from normkit._cpu.schedules.totals import Totals
from normkit._cpu.simd.squares import side_for
from normkit._cpu.simd.sweeps import is_tiny

# Batch norm takes about this many adjacent elements from each sample, to keep the prefetcher fed.
_POOLED_RUN = 2048
# Its shorter rows are summed down the batch, as columns, if that makes fewer sums.
_SHORTEST_ROW = 128
# In a block up to this size, keeping an activation's slope in cache beats computing it again.
_MOST_KEPT = 1 << 17
# A result is turned in bands of about this many elements, which stay in L1, and of whole lines.
_TURNED_BAND, _FEWEST_TURNED_ROWS = 1 << 12, 32

# With fewer channels or positions, the transposition is better done apart.
_FEWEST_TURNED = 8

_STEPS = {
    Stage.FORWARD: FUSED,
    Stage.BACKWARD: FUSED | CHANNEL_TOTALS | CELL_TOTALS,
    Stage.PARAMETERS: REDUCE | MERGE | CHANNEL_TOTALS,
    Stage.REBUILD: APPLY,
    Stage.MEASURE: REDUCE | MERGE,
    Stage.APPLY: APPLY,
    Stage.MEASURE_GRADIENT: REDUCE | MERGE | CHANNEL_TOTALS,
    Stage.APPLY_GRADIENT: APPLY | CELL_TOTALS,
}


def schedule(problem: Problem, reduction: Moments, stage: Stage) -> Schedule:
    rules = _Rules(problem, reduction, stage)
    return (rules.forward() if stage.is_forward else rules.backward(),)


def turned(problem: Problem) -> Problem | None:
    """With the result in the caller's strides, if kernels can transpose it on their way."""
    (_, outer, channels, _), x, y = problem.fold, problem.x, problem.results["y"]
    orders = (layout.memory_order(x.shape, each) for each in (x.strides, problem.output_strides))
    is_plain = "lengths" not in problem.inputs and "y" not in problem.tape.kept
    if not isinstance(problem.reduction, Moments) or problem.reduction.pooled or not is_plain:
        return None
    if x.dtype != y.dtype or min(outer, channels) < _FEWEST_TURNED or problem.size < BLOCK // 2:
        return None
    if (*(layout.transposition(x.shape, *orders) or ()), 1) != problem.fold:
        return None
    return problem._replace(results={"y": y._replace(strides=problem.output_strides)})


def joining(join: Join) -> Schedule:
    settings = {"ranks": join.ranks, "groups": join.groups, "momentum": float(join.momentum)}
    launches, lengths = (
        [(0, max(divide_up(join.groups, BAND), 1))],
        dict.fromkeys(JOIN.tables, BAND),
    )
    sizes, constants = (join.ranks * join.groups, "float64"), {"tracks": bool(join.running)}
    return (Run(JOIN, launches, *sizes, join.arrays, lengths, (), settings, constants),)


def _cut_pooled(batch: int, channels: int, positions: int) -> Grid:
    step = even_step(channels, _POOLED_RUN // positions)
    if stays_in_cache(batch * step * positions, divide_up(channels, step)):
        return Grid(batch, channels, positions, step, positions, True)
    return cut(batch, channels, positions, 1, planar=True)._replace(fused=False)


def _runs(grid: Grid, groups: int) -> Grid:
    """Blocks in which each group of planar memory is one long row."""
    size = grid.channels // groups
    length = size * grid.positions
    if grid.fused:
        return Grid(grid.batch, groups, length, grid.channel_step // size, length, True)
    return Grid(grid.batch, groups, length, 1, even_step(length, BLOCK, WHOLE_VECTORS), False)


class _Rules:
    def __init__(self, problem: Problem, reduction: Moments, stage: Stage) -> None:
        batch, outer, channels, inner = problem.fold
        self.problem, self.reduction, self.stage = problem, reduction, stage
        self.arrays, self.steps = problem.arrays(stage), _STEPS[stage]
        sums_columns = reduction.pooled and inner < min(batch, _SHORTEST_ROW)
        self.repeat = inner if sums_columns else 1
        if sums_columns:
            batch, outer, channels, inner = 1, batch, channels * inner, 1
        self.planar, self.size = outer == 1, channels // reduction.groups
        self.pool = batch if reduction.pooled else 1
        if self.pool > 1:
            self.grid = _cut_pooled(batch, channels, inner)
        else:
            self.grid = cut(batch, channels, outer * inner, self.size, self.planar)
        self.turns = problem.results["y"].strides != problem.x.strides
        self.adopts = reduction.frozen and stage is Stage.FORWARD
        if self.adopts:
            self.steps = APPLY
        if "slopes" in self.arrays or not self.steps & REDUCE:  # No task has all that it needs.
            self.grid = self.grid._replace(fused=False)
        self.chain = problem.chain_in(stage)
        count = problem.coefficient_steps(stage)
        self.affine, self.late = self.chain.after[:count], self.chain.after[count:]

    def forward(self) -> Run:
        grid, reduction, launches = self.grid, self.reduction, self._launches()
        has_runs = self.planar and self.size > 1 and "lengths" not in self.arrays
        cells = _runs(grid, reduction.groups) if has_runs and not self.chain.before else grid
        if not grid.fused and self.steps & REDUCE:
            launches[0] = REDUCE, cells.tasks
        tracks = self.stage is Stage.FORWARD and bool(self.problem.updated)
        running = [(RUNNING, divide_up(reduction.groups, BAND))]
        partials = self.pool * cells.channel_step if grid.fused else cells.partials
        lengths = dict.fromkeys(("center", "a", "b"), grid.channel_step)
        lengths |= dict.fromkeys(("mean", "inverse"), max(grid.channel_step, BAND))
        lengths |= dict.fromkeys(("means", "squares"), partials if self.steps & REDUCE else 0)
        rows = max(grid.channel_step, grid.position_step)
        if self.turns:
            rows = (
                divide_up(_TURNED_BAND, grid.channel_step * _FEWEST_TURNED_ROWS)
                * _FEWEST_TURNED_ROWS
            )
            lengths["unturned"] = rows * grid.channel_step
        settings = {
            "turned_rows": rows,
            "momentum": float(reduction.momentum),
            "correction": int(reduction.unbiased),
            "pools": grid.batch // self.pool,
            "cells": cells.channels,
            "group_cells": cells.channels // reduction.groups,
            "cell_length": cells.positions,
            "cell_step": cells.channel_step,
            "cell_position_step": cells.position_step,
            "cell_pieces": cells.pieces,
            "cell_pitch": cells.channel_step if grid.fused else cells.channels,
        }
        constants = {
            "tiny_cells": is_tiny(cells.width(self.planar), self.problem.compute_dtype),
            "early": (),
            "centered": True,
            "adopts": self.adopts,
            "tracks": tracks,
            "padded": ("y",) * ("lengths" in self.arrays),
        }
        launches = running * self.adopts + launches + running * tracks
        shared = () if grid.fused else ("means", "squares")
        return self._run(moments.FORWARD, launches, lengths, shared, settings, constants)

    def backward(self) -> Run:
        grid, problem, pools = self.grid, self.problem, self.grid.batch // self.pool
        is_direct = pools == self.repeat == 1  # One task has a channel's whole gradient.
        early = inputs_of(self.chain.before)
        per_channel = [] if is_direct else problem.with_role(CHANNELS)
        totals = Totals(
            per_channel, early, grid.channels, pools, grid.batch, grid.pieces, self.repeat
        )
        holder, block = self._holder(), grid.channel_step * grid.position_step
        widest = (
            grid.channel_step if grid.fused else max(grid.channel_step, grid.merge_step(self.size))
        )
        partials = self.pool * grid.channel_step if grid.fused else grid.partials
        slopes = 2 * widest if grid.fused else problem.statistics.shape[0]
        lengths = dict.fromkeys(("center", "a", "b", "p", "q"), widest)
        lengths |= dict.fromkeys(("mean", "inverse", "drift", "correlation"), widest)
        lengths |= dict.fromkeys(("sums", "products"), partials if self.steps & REDUCE else 0)
        lengths |= {"own_slopes": slopes, "kept": block * (holder == "kept"), **totals.lengths()}
        written = ["dx"] * ("dx" in self.arrays) + [f"d{n}" for n in problem.with_role(ELEMENTS)]
        constants = {
            "frozen": self.reduction.frozen,
            "holder": holder,
            "needs_values": any(step.kind not in ("add", "activated") for step in self.late),
            "padded": tuple(written) * ("lengths" in self.arrays),
            **totals.constants(),
        }
        launches = self._launches() + totals.launches(self.steps)
        shared = "totals", *(() if grid.fused else ("sums", "products", "own_slopes"))
        return self._run(moments.BACKWARD, launches, lengths, shared, totals.settings(), constants)

    def _holder(self) -> str | None:
        """Where the gradient before the late steps can wait for the input's, if anywhere."""
        grid, late = self.grid, self.late
        if not late or not self.steps & APPLY or not self.steps & REDUCE:
            return None
        if late[0].kind == "add" and (stored := self.arrays.get(f"d{late[0].inputs[0]}")):
            # That array's gradient is the very one, unless storing it rounds.
            only_masks = all(s.kind == "activated" and len(s.inputs) == 1 for s in late[1:])
            exact = self.problem.compute_dtype, self.arrays["dy"].dtype * only_masks
            if stored.dtype in exact:
                return f"d{late[0].inputs[0]}"
        is_costly = any(s.option and not ACTIVATIONS[s.option].keeps_sign for s in late)
        fits = (
            grid.fused and self.pool == 1 and grid.channel_step * grid.position_step <= _MOST_KEPT
        )
        return "kept" if is_costly and fits else None

    def _launches(self) -> list[tuple[int, int]]:
        return self.grid.launches(self.size, self.steps & FUSED, self.pool)

    def _run(
        self, kernel: Any, launches: Any, lengths: Any, shared: Any, settings: Any, constants: Any
    ) -> Run:
        grid, problem = self.grid, self.problem
        settings |= grid.settings(self.size, self.pool, grid.fused) | {
            "eps": float(self.reduction.eps),
            "lookahead": grid.lookahead(self.planar),
        }
        constants |= {
            "planar": self.planar,
            "tiny": is_tiny(grid.width(self.planar), problem.compute_dtype),
            "measures": bool(self.steps & REDUCE),
            "side": side_for(grid.position_step, grid.channel_step) if self.turns else 0,
            "repeats": self.repeat > 1,
            "before": self.chain.before,
            "affine": self.affine,
            "late": self.late,
        }
        sizes = problem.size, problem.compute_dtype
        return Run(
            kernel,
            launches,
            *sizes,
            self.arrays,
            lengths,
            shared,
            settings,
            constants,
            problem.numbers,
        )
