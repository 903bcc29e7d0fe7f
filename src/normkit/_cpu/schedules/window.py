"""Schedules for local response norm."""

from normkit._core.problem import Problem, Stage, Window
from normkit._cpu.kernels import window
from normkit._cpu.run import Run, Schedule
from normkit._cpu.schedules.grid import WHOLE_VECTORS, divide_up, even_step
from normkit._cpu.simd.sweeps import is_tiny

# Planar runs are long enough for the prefetcher, unless that leaves cores without a task.
_LONG_RUN, _SHORT_RUN, _ENOUGH_TASKS = 4096, 512, 16
# Elements in a block of channels-last pixels, whose three tables should stay in L1.
_PIXEL_BLOCK = 2048


def schedule(problem: Problem, reduction: Window, stage: Stage) -> Schedule:
    _, outer, channels, inner = problem.fold
    size, planar = reduction.before + reduction.after + 1, inner > 1
    if planar:
        run = min(max(outer * inner // _ENOUGH_TASKS, _SHORT_RUN), _LONG_RUN)
        positions, step = inner, even_step(inner, run, WHOLE_VECTORS)
        tasks, length = outer * divide_up(inner, step), size * step
    else:
        positions, step = outer, even_step(outer, _PIXEL_BLOCK // channels)
        tasks, length = divide_up(outer, step), step * (channels + size - 1)
    settings = reduction._asdict() | {
        "rate": 2 * reduction.scale * reduction.beta,
        "size": size,
        "pitch": channels + size - 1,
        "one": 1,
        "channels": channels,
        "positions": positions,
        "position_step": step,
        "pieces": divide_up(positions, step),
    }
    tiny = is_tiny(step if planar else channels, problem.compute_dtype)
    constants = {"planar": planar, "tiny": tiny, "power": reduction.power}
    kernel, sizes = window.KERNELS[planar, stage.is_forward], (problem.size, problem.compute_dtype)
    lengths = dict.fromkeys(kernel.tables, length)
    return (
        Run(kernel, [(0, tasks)], *sizes, problem.arrays(stage), lengths, (), settings, constants),
    )
