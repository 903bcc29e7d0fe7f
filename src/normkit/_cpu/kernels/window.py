"""Local response norm. Every window is summed afresh, so a large value or a NaN stays local.

With base = k + scale * sum(x²), y = x * base^-beta, and
dx = dy * base^-beta - 2 * scale * beta * x * sum(dy * y / base) over the mirrored window.
"""

from typing import NamedTuple

from normkit._core.slots import ELEMENTS
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.functions import power, sqrt
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.vector import Vector


class _Site(NamedTuple):
    """Of one planar channel: its window, clipped at the edges, and its place in the ring."""

    low: int
    reach: int
    slot: int


class _Views(NamedTuple):
    x: View | str
    window: View
    direct: View
    cross: View
    mirrored: View


# By whether the layout is planar. Pixels are copied between zeros, a row each.
_VIEWS = {
    True: _Views(
        "x",
        View("x", ELEMENTS, "low", window=("positions", "reach")),
        View("direct", ELEMENTS, "slot"),
        View("cross", ELEMENTS, "slot"),
        View("cross", ELEMENTS, window=("position_step", "size")),
    ),
    False: _Views(
        View("padded", ELEMENTS, "before", "pitch"),
        View("padded", ELEMENTS, None, "pitch", window=("one", "size")),
        View("direct", ELEMENTS, None, "channels"),
        View("cross", ELEMENTS, "after", "pitch"),
        View("cross", ELEMENTS, None, "pitch", window=("one", "size")),
    ),
}


def _damping(job: Job, at: At) -> tuple[Vector, Vector]:
    """base^-beta and 1 / base."""
    base = at.k + at.scale * at[_VIEWS[job.planar].window].sum(lambda x: x * x)
    if job.power == "general":
        return power(base, -at.beta), 1 / base
    if job.power == "one":
        return 1 / base, 1 / base
    root = 1 / sqrt(base)
    return root if job.power == "half" else root * sqrt(root), root * root


@swept()
def _respond(job: Job, at: At) -> Outputs:
    return {"y": at[_VIEWS[job.planar].x] * _damping(job, at)[0]}


@swept()
def _gradient_terms(job: Job, at: At) -> Outputs:
    views, (damping, inverse) = _VIEWS[job.planar], _damping(job, at)
    direct = at.dy * damping
    return {views.direct: direct, views.cross: direct * at[views.x] * inverse}


@swept()
def _input_gradient(job: Job, at: At) -> Outputs:
    views = _VIEWS[job.planar]
    return {"dx": at[views.direct] - at.rate * at[views.x] * at[views.mirrored].sum()}


@swept()
def _copy(job: Job, at: At) -> Outputs:
    return {_VIEWS[False].x: at.x}


@inline
def _planar_row(job: Job, task: int, channel: int) -> tuple[Tile, _Site]:
    """One channel of a task's positions."""
    sample, start = task // job.pieces, task % job.pieces * job.position_step
    offset = sample * job.channels * job.positions + start
    width = least(job.position_step, job.positions - start)
    low, high = most(channel - job.before, 0), least(channel + job.after, job.channels - 1)
    site = _Site(
        offset + low * job.positions, high - low + 1, channel % job.size * job.position_step
    )
    return Tile(1, width, offset + channel * job.positions, 0), site


@inline
def forward_planar(job: Job, step: int, task: int) -> None:
    for channel in range(job.channels):
        tile, site = _planar_row(job, task, channel)
        _respond(job, tile, site)


@inline
def backward_planar(job: Job, step: int, task: int) -> None:
    """The terms of the latest `size` channels wait in a ring, with zeros beyond the edges."""
    for i in range(job.size * job.position_step):
        job.cross[i] = 0.0
    for channel in range(job.channels + job.before):
        tile, site = _planar_row(job, task, channel)
        if channel < job.channels:
            _gradient_terms(job, tile, site)
        else:
            for i in range(job.position_step):
                job.cross[site.slot + i] = 0.0
        if channel >= job.before:
            tile, site = _planar_row(job, task, channel - job.before)
            _input_gradient(job, tile, site)


@inline
def _zero_margins(job: Job, rows: int, table: Pointer, lead: int) -> None:
    for i in range(job.size - 1):
        column = i if i < lead else job.channels + i
        for row in range(rows):
            table[row * job.pitch + column] = 0.0


@inline
def _padded_pixels(job: Job, task: int) -> Tile:
    """A task's pixels, copied between zeros so that no window reaches a neighbouring pixel."""
    start = task * job.position_step
    rows = least(job.position_step, job.positions - start)
    tile = Tile(rows, job.channels, start * job.channels, job.channels)
    _zero_margins(job, rows, job.padded, job.before)
    _copy(job, tile, _Site(0, 0, 0))
    return tile


@inline
def forward_channels_last(job: Job, step: int, task: int) -> None:
    _respond(job, _padded_pixels(job, task), _Site(0, 0, 0))


@inline
def backward_channels_last(job: Job, step: int, task: int) -> None:
    tile = _padded_pixels(job, task)
    _zero_margins(job, tile.rows, job.cross, job.after)
    _gradient_terms(job, tile, _Site(0, 0, 0))
    _input_gradient(job, tile, _Site(0, 0, 0))


def _kernel(control: object, sweeps: tuple[object, ...], *tables: str) -> Kernel:
    return Kernel(control, sweeps, dict.fromkeys(tables, Table(ELEMENTS, COMPUTE)), _Site)


_BACKWARD = _gradient_terms, _input_gradient
KERNELS = {  # by whether it is planar, and whether it is the forward pass
    (True, True): _kernel(forward_planar, (_respond,)),
    (True, False): _kernel(backward_planar, _BACKWARD, "direct", "cross"),
    (False, True): _kernel(forward_channels_last, (_copy, _respond), "padded"),
    (False, False): _kernel(
        backward_channels_last, (_copy, *_BACKWARD), "padded", "direct", "cross"
    ),
}
