"""Schedules for rows: layer norm, RMS norm, `normalize`, and group norm without positions."""

from typing import Any

from normkit._core.problem import Problem, Rows, Stage
from normkit._core.slots import CELLS, CHANNELS, ELEMENTS
from normkit._cpu.control.entry import APPLY, FUSED, REDUCE
from normkit._cpu.kernels import rows
from normkit._cpu.run import Run, Schedule
from normkit._cpu.schedules.grid import WHOLE_VECTORS, Grid, divide_up, even_step
from normkit._cpu.schedules.totals import Totals
from normkit._cpu.simd.sweeps import is_tiny

# Elements in a block. Forward reads it again from L1, and backward twice from L2.
_FORWARD_BLOCK, _BACKWARD_BLOCK = 1 << 12, 1 << 15
# More rows that lie a power of two apart would evict each other from L1.
_MOST_ROWS = 32
# Planar blocks cut across memory, and shorter runs would defeat the prefetcher.
_SHORTEST_RUN = 256
# A row of partial parameter gradients takes at least this many positions, to outweigh its cost.
_POSITIONS_PER_PARTIAL, _MOST_PARTIALS = 32, 64
# With fewer such rows, a large tensor's parameter gradients get a pass of their own, in bands.
_ENOUGH_TASKS, _LARGE, _BAND = 4, 1 << 16, 1024


def schedule(problem: Problem, reduction: Rows, stage: Stage) -> Schedule:
    rules = _Rules(problem, reduction, stage)
    if stage.is_forward:
        return (rules.forward(),)
    sums = REDUCE * bool(problem.with_role(CHANNELS) or problem.with_role(CELLS))
    applies = APPLY * (stage is not Stage.PARAMETERS)
    is_enough = reduction.groups > 1 or rules.partial_rows >= _ENOUGH_TASKS or problem.size < _LARGE
    if is_enough or not sums:
        return (rules.backward(sums | applies, rules.size),)
    return (rules.backward(APPLY, rules.size),) * bool(applies) + (rules.backward(REDUCE, _BAND),)


class _Rules:
    def __init__(self, problem: Problem, reduction: Rows, stage: Stage) -> None:
        batch, outer, self.channels, inner = problem.fold
        self.problem, self.reduction, self.planar = problem, reduction, inner > 1
        self.arrays, self.chain = problem.arrays(stage), problem.chain_in(stage)
        self.has_cells = any(array.role == CELLS for array in problem.inputs.values())
        self.samples = batch if self.planar or self.has_cells else 1
        self.positions = batch * outer * inner // self.samples
        self.size = self.channels // reduction.groups
        wanted = self.samples * self.positions // _POSITIONS_PER_PARTIAL
        self.partial_rows = min(max(wanted, 1), _MOST_PARTIALS)

    def forward(self) -> Run:
        grid = self._grid(self.size, _FORWARD_BLOCK // self.size)
        lengths = dict.fromkeys(("center", "a", "b", "means", "squares"), grid.position_step)
        staging = self.chain.stores or "staged"
        if self.chain.before:
            lengths[staging] = grid.position_step * self.size
        tiny = is_tiny(grid.width(self.planar), self.problem.compute_dtype)
        constants = {"measures": True, "staging": staging, "tiny_cells": tiny}
        return self._run(
            rows.FORWARD, grid, [(FUSED, grid.tasks)], self.arrays, lengths, {}, constants
        )

    def backward(self, steps: int, band: int) -> Run:
        problem, grid = self.problem, self._grid(band, _BACKWARD_BLOCK // min(band, self.size))
        sections = self.samples if self.has_cells else 1
        span = self.samples * grid.pieces // sections
        run = divide_up(span, divide_up(self.partial_rows, sections)) if steps & REDUCE else 1
        each = divide_up(span, run)
        channels, cells = (
            problem.with_role(r) if steps & REDUCE else [] for r in (CHANNELS, CELLS)
        )
        totals = Totals(channels, cells, self.channels, sections * each, sections, each)
        launches = [(steps, sections * each * grid.bands), *totals.launches()]
        arrays = {name: a for name, a in self.arrays.items() if name != "dx" or steps & APPLY}
        tables = "center", "a", "b", "p", "q", "sums", "products"
        lengths = dict.fromkeys(tables, grid.position_step) | totals.lengths()
        settings = {"span": span, "run": run, **totals.settings()}
        constants = {"per_element": tuple(problem.with_role(ELEMENTS)), **totals.constants()}
        return self._run(rows.BACKWARD, grid, launches, arrays, lengths, settings, constants)

    def _grid(self, band: int, wanted: int) -> Grid:
        if self.planar:
            step = even_step(self.positions, max(wanted, _SHORTEST_RUN), WHOLE_VECTORS)
        else:
            step = even_step(self.positions, min(wanted, _MOST_ROWS))
        return Grid(self.samples, self.channels, self.positions, band, step, True)

    def _run(
        self,
        kernel: Any,
        grid: Grid,
        launches: Any,
        arrays: Any,
        lengths: Any,
        settings: Any,
        constants: Any,
    ) -> Run:
        problem, reduction = self.problem, self.reduction
        count = problem.statistics.shape[0] // 2
        settings |= {"eps": float(reduction.eps), "share": 1 / self.size, "count": count}
        settings["lookahead"] = grid.lookahead(self.planar)
        constants |= {
            "planar": self.planar,
            "tiny": is_tiny(grid.width(self.planar), problem.compute_dtype),
            "centered": reduction.centered,
            "clamped": reduction.clamped,
            "early": self.chain.before,
            "late": self.chain.after,
        }
        sizes, settings = (problem.size, problem.compute_dtype), settings | grid.settings(self.size)
        return Run(
            kernel,
            launches,
            *sizes,
            arrays,
            lengths,
            ("totals",),
            settings,
            constants,
            problem.numbers,
        )
