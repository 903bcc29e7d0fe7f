"""Schedules local response norm."""

from normkit._core.problem import Problem, Stage, Window
from normkit._cpu.kernels import window
from normkit._cpu.kernels.blocks import Layout
from normkit._cpu.run import Launch, Run, Schedule, fields_of
from normkit._cpu.schedules.grid import WHOLE_VECTORS, divide_up, even_step
from normkit._cpu.simd.sweeps import is_tiny

# Planar runs are long enough for the prefetcher, unless that leaves cores without a task.
_LONG_RUN, _SHORT_RUN, _ENOUGH_TASKS = 4096, 512, 16
# A block of channels-last pixels has this many elements, so that its three tables stay in L1.
_PIXEL_BLOCK = 2048


def schedule(problem: Problem, reduction: Window, stage: Stage) -> Schedule:
    _, outer, channels, inner = problem.collapsed
    size = reduction.before + reduction.after + 1
    planar = inner > 1
    padded_width = channels + size - 1
    if planar:
        positions = inner
        run_length = min(max(outer * inner // _ENOUGH_TASKS, _SHORT_RUN), _LONG_RUN)
        step = even_step(positions, run_length, WHOLE_VECTORS)
        tasks = outer * divide_up(positions, step)
        table_length = size * step
    else:
        positions = outer
        step = even_step(positions, _PIXEL_BLOCK // channels)
        tasks = divide_up(positions, step)
        table_length = step * padded_width
    settings = window.Settings(
        rate=2 * reduction.scale * reduction.beta,
        largest_base=reduction.largest_base,
        size=size,
        pitch=padded_width,
        channels=channels,
        positions=positions,
        position_step=step,
        pieces=divide_up(positions, step),
    )
    layout = Layout(planar, is_tiny(step if planar else channels, problem.compute_dtype))
    kernels = window.PLANAR if planar else window.CHANNELS_LAST
    run = Run(
        kernels.forward if stage.is_forward else kernels.backward,
        [Launch(0, tasks)],
        problem.size,
        problem.compute_dtype,
        problem.arrays(stage),
        settings=fields_of(reduction, settings),
        constants=fields_of(layout, window.Constants(reduction.power)),
        lengths=fields_of(window.Lengths(table_length)),
    )
    return (run,)
