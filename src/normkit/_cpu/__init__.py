"""The CPU kernels have their control code in Numba, and their inner loops in explicit SIMD."""

from collections.abc import Callable
from typing import Any

from normkit._core.arrays import ArrayT
from normkit._core.interfaces import Inference, Memory
from normkit._core.problem import Bilinear, Moments, NoNorm, Problem, Rows, Slices, Stage, Window
from normkit._cpu.program import Program, bind
from normkit._cpu.run import Schedule
from normkit._cpu.schedules import elementwise, moments, rows, slices, spectral, window
from normkit._cpu.schedules.convolution import (
    schedule_convolution,
    schedule_filters,
    transformed_filters,
)
from normkit._cpu.schedules.convolution_coefficients import (
    schedule_coefficients,
    schedule_corrections,
)
from normkit._cpu.schedules.convolution_costs import estimate_convolution, estimate_weight_gradient
from normkit._cpu.schedules.convolution_gradient import schedule_weight_gradient
from normkit._cpu.schedules.moments import schedule_join, transposing
from normkit._cpu.schedules.transpose import schedule_transposition

__all__ = [
    "bind",
    "bind_inference",
    "estimate_convolution",
    "estimate_weight_gradient",
    "schedule",
    "schedule_coefficients",
    "schedule_convolution",
    "schedule_corrections",
    "schedule_filters",
    "schedule_join",
    "schedule_transposition",
    "schedule_weight_gradient",
    "transformed_filters",
    "transposing",
]

_SCHEDULERS: dict[type, Callable[[Problem, Any, Stage], Schedule]] = {
    Moments: moments.schedule,
    Rows: rows.schedule,
    Slices: slices.schedule,
    Bilinear: spectral.schedule,
    Window: window.schedule,
    NoNorm: elementwise.schedule,
}


def schedule(problem: Problem, stage: Stage) -> Schedule:
    return _SCHEDULERS[type(problem.reduction)](problem, problem.reduction, stage)


def bind_inference(problem: Problem, memory: Memory[ArrayT]) -> Inference[ArrayT] | None:
    """A workspace lasts for one run, so it cannot hold the statistics of several."""
    runs = schedule(problem, Stage.FORWARD)
    if len(runs) != 1:
        return None
    # Python calls a method faster than it calls an object.
    return Program(runs[0], memory, [*problem.results, *problem.inputs]).__call__
