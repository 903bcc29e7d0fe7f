"""Computes local response norm. Windows are summed afresh, so a large value or NaN stays local.

base = k + scale · Σ x² over the window,  damping = base^−beta,  y = x · damping
direct = dy · damping,  cross = direct · x / base
dx = direct − rate · x · Σ cross over the mirrored window
"""

from typing import NamedTuple

from normkit._core.slots import ELEMENTS
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd import avx512
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.functions import power, sqrt
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.vector import Vector


class Settings(NamedTuple):
    """The settings that a kernel takes beside the fields of `Window`."""

    rate: float  # 2 * scale * beta
    largest_base: float
    size: int
    pitch: int  # A channels-last pixel is this long with its margins of zeros.
    channels: int
    positions: int
    position_step: int
    pieces: int
    one: int = 1  # A window takes this step in channels-last memory.


class Constants(NamedTuple):
    power: str  # `Window.power` gives this class of beta.


class Lengths(NamedTuple):
    table_length: int


class Kernels(NamedTuple):
    forward: Kernel
    backward: Kernel


class _Site(NamedTuple):
    """One planar channel's window, clipped at the edges, and its place in the ring."""

    low: int  # The window's first channel lies at this offset.
    reach: int  # The window has this many channels.
    slot: int


class _Views(NamedTuple):
    x: View | str
    window: View
    direct: View
    cross: View
    mirrored: View


# The key says whether the layout is planar. Otherwise each pixel is copied to a row, between zeros.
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
    """Returns base^−beta and 1 / base."""
    base = at.k + at.scale * at[_VIEWS[job.planar].window].sum(lambda x: x * x)
    if job.compute == "float32":
        at.out_of_range_if(base > at.largest_base)
    if job.power == "general":
        return power(base, -at.beta), 1 / base
    if job.power == "one":
        return 1 / base, 1 / base
    if job.power == "three_quarters" and avx512.serves(base):
        return _from_estimates(base)
    root = 1 / sqrt(base)
    return root if job.power == "half" else root * sqrt(root), root * root


def _from_estimates(base: Vector) -> tuple[Vector, Vector]:
    """Returns base^−3/4 and 1 / base, from the processor's estimates of inverse roots.

    Two exact roots and a division would take three times as long as a copy. With q near base^−1/4
    and e = 1 − base · q⁴, the results are q³ (1 − e)^−3/4 and q⁴ / (1 − e).
    In float32 the base is at least k, which is positive.
    """
    root = avx512.estimated_rsqrt(base)
    q = root * avx512.estimated_rsqrt(root)
    square = q * q
    cube, fourth = square * q, square * square
    e = 1 - (base * q) * cube
    return cube + cube * (e * (3 / 4 + e * (21 / 32))), fourth + fourth * (e + e * e)


@swept()
def _respond(job: Job, at: At) -> Outputs:
    return {"y": at[_VIEWS[job.planar].x] * _damping(job, at)[0]}


@swept()
def _gradient_terms(job: Job, at: At) -> Outputs:
    views = _VIEWS[job.planar]
    damping, inverse_base = _damping(job, at)
    direct = at.dy * damping
    return {views.direct: direct, views.cross: direct * at[views.x] * inverse_base}


@swept()
def _input_gradient(job: Job, at: At) -> Outputs:
    views = _VIEWS[job.planar]
    return {"dx": at[views.direct] - at.rate * at[views.x] * at[views.mirrored].sum()}


@swept()
def _copy(job: Job, at: At) -> Outputs:
    return {_VIEWS[False].x: at.x}


@inline
def _planar_row(job: Job, task: int, channel: int) -> tuple[Tile, _Site]:
    """Returns the tile and the site of one channel at a task's positions."""
    sample, start = task // job.pieces, task % job.pieces * job.position_step
    offset = sample * job.channels * job.positions + start
    width = least(job.position_step, job.positions - start)
    low, high = most(channel - job.before, 0), least(channel + job.after, job.channels - 1)
    site = _Site(
        offset + low * job.positions, high - low + 1, channel % job.size * job.position_step
    )
    return Tile(1, width, offset + channel * job.positions, 0), site


@inline
def _forward_planar(job: Job, steps: int, task: int) -> None:
    for channel in range(job.channels):
        tile, site = _planar_row(job, task, channel)
        _respond(job, tile, site)


@inline
def _backward_planar(job: Job, steps: int, task: int) -> None:
    """Walks the channels. The latest `size` terms wait in a ring, with zeros beyond the edges."""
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
    """Copies a task's pixels between zeros, so that no window reaches a neighbouring pixel."""
    start = task * job.position_step
    rows = least(job.position_step, job.positions - start)
    tile = Tile(rows, job.channels, start * job.channels, job.channels)
    _zero_margins(job, rows, job.padded, job.before)
    _copy(job, tile, _Site(0, 0, 0))
    return tile


@inline
def _forward_channels_last(job: Job, steps: int, task: int) -> None:
    _respond(job, _padded_pixels(job, task), _Site(0, 0, 0))


@inline
def _backward_channels_last(job: Job, steps: int, task: int) -> None:
    tile = _padded_pixels(job, task)
    _zero_margins(job, tile.rows, job.cross, job.after)
    _gradient_terms(job, tile, _Site(0, 0, 0))
    _input_gradient(job, tile, _Site(0, 0, 0))


_TABLE = Table(ELEMENTS, "table_length", COMPUTE)

PLANAR = Kernels(
    Kernel("window.forward_planar", _forward_planar, (_respond,), {}, _Site),
    Kernel(
        "window.backward_planar",
        _backward_planar,
        (_gradient_terms, _input_gradient),
        dict.fromkeys(("direct", "cross"), _TABLE),
        _Site,
    ),
)
CHANNELS_LAST = Kernels(
    Kernel(
        "window.forward_channels_last",
        _forward_channels_last,
        (_copy, _respond),
        {"padded": _TABLE},
        _Site,
    ),
    Kernel(
        "window.backward_channels_last",
        _backward_channels_last,
        (_copy, _gradient_terms, _input_gradient),
        dict.fromkeys(("padded", "direct", "cross"), _TABLE),
        _Site,
    ),
)
