"""Schedules local response norm."""

import math

from normkit._core.problem import Problem, Stage, Window
from normkit._core.slots import ITEM_BYTES
from normkit._cpu.kernels import window
from normkit._cpu.kernels.blocks import Layout
from normkit._cpu.run import Launch, Run, Schedule, fields_of
from normkit._cpu.schedules.grid import WHOLE_VECTORS, divide_up
from normkit._cpu.simd.generated import odd_lines
from normkit._cpu.simd.sweeps import is_tiny

# The planar lines that a window needs, in x and in the rings, stay in L1 if they have these bytes.
_CACHED_BYTES = 16 << 10
# A line of about this many elements outweighs the call of a sweep.
_LINE = 512
# A wide window's lines go to L2 before they become shorter than this.
_SHORTEST_LINE = 384
# A channels-last task has this many elements or more, to outweigh the filling of its tables.
_SMALLEST_TASK, _LARGEST_TASK = 1 << 13, 1 << 15
_ENOUGH_TASKS = 16
# Prefetching looks this many lines of the usual length ahead.
_LINES_AHEAD = 2
# With this few channels, a planar task prefetches all of the next one instead.
_FEW_CHANNELS = 16


def schedule(problem: Problem, reduction: Window, stage: Stage) -> Schedule:
    _, outer, channels, inner = problem.collapsed
    planar = inner > 1
    settings = window.Settings(
        rate=2 * reduction.scale * reduction.beta,
        largest_base=reduction.largest_base,
        size=reduction.before + reduction.after + 1,
        channels=channels,
        positions=inner if planar else outer,
    )
    if planar:
        kernels, samples, width = window.PLANAR, outer, inner
        ring_bytes = 0 if stage.is_forward else 2 * ITEM_BYTES[problem.compute_dtype]
        item_bytes = ITEM_BYTES[problem.inputs["x"].dtype] + ring_bytes
        cut = _planar_cut(settings, samples, reduction.after, item_bytes)
        lengths = window.Lengths(terms_length=settings.size * cut.slot_length, squares_length=0)
    else:
        kernels, samples, width = window.CHANNELS_LAST, 1, channels
        cut = _channels_last_cut(settings)
        lengths = window.Lengths(terms_length=cut.slot_length, squares_length=2 * cut.slot_length)
    layout = Layout(planar, is_tiny(width, problem.compute_dtype))
    run = Run(
        kernels.forward if stage.is_forward else kernels.backward,
        [Launch(0, samples * cut.pieces)],
        problem.size,
        problem.compute_dtype,
        problem.arrays(stage),
        settings=fields_of(reduction, settings, cut),
        constants=fields_of(layout, window.Constants(reduction.power)),
        lengths=fields_of(lengths),
    )
    return (run,)


def _planar_cut(settings: window.Settings, samples: int, after: int, item_bytes: int) -> window.Cut:
    """Cuts lines for L1, where each element under the window takes `item_bytes`."""
    positions = settings.positions
    cached = max(_CACHED_BYTES // (settings.size * item_bytes), _SHORTEST_LINE)
    shared_out = max(samples * positions // _ENOUGH_TASKS, _LINE)
    pieces = _pieces(positions, min(cached, shared_out), WHOLE_VECTORS)
    widest = min(divide_up(positions, pieces * WHOLE_VECTORS) * WHOLE_VECTORS, positions)
    if settings.channels <= _FEW_CHANNELS and pieces > 1:
        lookahead = x_lookahead = widest
    else:
        lookahead = max(_LINES_AHEAD, _LINE // widest) * positions
        x_lookahead = lookahead + after * positions
    return window.Cut(pieces, WHOLE_VECTORS, odd_lines(widest), 0, lookahead, x_lookahead)


def _channels_last_cut(settings: window.Settings) -> window.Cut:
    pixels, channels = settings.positions, settings.channels
    rows, pitch = min(max(round(_LINE / channels), 1), pixels), channels + settings.size - 1
    elements = min(max(pixels * channels // _ENOUGH_TASKS, _SMALLEST_TASK), _LARGEST_TASK)
    pieces, lookahead = _pieces(pixels, elements / channels, rows), _LINES_AHEAD * _LINE
    return window.Cut(pieces, rows, odd_lines(rows * pitch), pitch, lookahead, lookahead)


def _pieces(positions: int, length: float, grain: int) -> int:
    """Counts pieces of about this length. A power of two fills the usual counts of cores evenly."""
    nearest_power = 1 << max(round(math.log2(positions / length)), 0)
    return min(nearest_power, divide_up(positions, grain))
