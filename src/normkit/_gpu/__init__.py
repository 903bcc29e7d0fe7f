"""Runs problems on a GPU, with Triton.

Each partial sum has one writer and is merged in a fixed order, so results are deterministic.
"""

from collections.abc import Callable
from typing import Any

import triton.language as tl

from normkit._core.arrays import ArrayT
from normkit._core.problem import Bilinear, Moments, NoNorm, Problem, Rows, Slices, Stage, Window
from normkit._gpu import program
from normkit._gpu.launch import Schedule
from normkit._gpu.program import Program as bind
from normkit._gpu.schedules import elementwise, moments, rows, slices, spectral, totals, window
from normkit._gpu.schedules.moments import schedule_join

__all__ = [
    "bind",
    "bind_inference",
    "rehearse",
    "schedule",
    "schedule_join",
    "schedule_transposition",
    "transposing",
]

# Each scheduler takes the kind of reduction that is its key.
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


def schedule_transposition(*_: object) -> None:
    """Returns None, since the framework's own copy serves on a GPU."""


def transposing(problem: Problem) -> None:
    """Returns None, since no GPU kernel transposes its result."""


def bind_inference(*_: object) -> None:
    """Returns None, since a GPU's workspace comes from the same allocator as its statistics."""


def rehearse(memory: program.DeviceMemory[ArrayT]) -> None:
    """Builds and loads a small kernel, and launches none of its programs. Triton may raise."""
    launch = totals.adding_up({"x": "dx"}, totals.Partials(0, 0, 0))
    pointers = dict.fromkeys(("x", "dx"), program.Pointer(tl.float32, 0, 0))
    program.launcher(launch, pointers)(memory.stream(), [0])
