"""Computes local response norm. Windows are summed afresh, so a large value or NaN stays local.

base = k + scale · Σ x² over the window,  damping = base^−beta,  y = x · damping
direct = dy · damping,  cross = direct · x / base
dx = direct − rate · x · Σ cross over the mirrored window

A task walks through *lines*: the channels at its planar positions, or runs of channels-last pixels.
The sweep that takes the power also fetches the coming lines, so that memory works while it does.
"""

from typing import NamedTuple

from normkit._core.slots import ELEMENTS
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd import estimates
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.functions import power, sqrt
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.vector import Vector


class Settings(NamedTuple):
    """The settings that a kernel takes beside the fields of `Window` and `Cut`."""

    rate: float  # 2 * scale * beta
    largest_base: float
    size: int
    channels: int
    positions: int  # Channels-last samples count as one.
    one: int = 1  # A window takes this step in channels-last memory.


class Cut(NamedTuple):
    """The cut of a tensor into tasks and lines."""

    pieces: int  # This many tasks share a sample's positions.
    grain: int  # A piece starts at a multiple of this. A channels-last line has this many pixels.
    slot_length: int  # A table keeps each line in a slot of this length.
    pitch: int  # A channels-last pixel is this long in a slot, with its margins of zeros.
    lookahead: int  # The elements to prefetch lie this far ahead.
    x_lookahead: int  # A planar window reads x early, and so needs it sooner.


class Constants(NamedTuple):
    power: str  # `Window.power` gives this class of beta.


class Lengths(NamedTuple):
    terms_length: int
    squares_length: int


class Kernels(NamedTuple):
    forward: Kernel
    backward: Kernel


class _Channel(NamedTuple):
    """One planar channel's window, clipped at the edges, and its place in the ring of terms."""

    low: int  # The window's first channel lies at this offset.
    reach: int  # The window has this many channels.
    slot: int


class _Pixels(NamedTuple):
    """The places of a channels-last line's squares, and of the next line and its squares."""

    slot: int
    next_offset: int
    next_slot: int


class _Views(NamedTuple):
    window: View
    direct: View
    cross: View
    mirrored: View


_Y, _DY, _DX = (View(n, ELEMENTS, "offset", "stride", ahead="lookahead") for n in ("y", "dy", "dx"))
_X = View("x", ELEMENTS, "offset", "stride", ahead="x_lookahead")
_NEXT_X = _X._replace(start="next_offset")
_NEXT_SQUARES = View("squares", ELEMENTS, "next_slot", "pitch", plane=(1, "before"))

# The key says whether the layout is planar. Otherwise windows slide over pixels between zeros.
_VIEWS = {
    True: _Views(
        View("x", ELEMENTS, "low", window=("positions", "reach")),
        View("direct", ELEMENTS, "slot"),
        View("cross", ELEMENTS, "slot"),
        View("cross", ELEMENTS, window=("slot_length", "size")),
    ),
    False: _Views(
        View("squares", ELEMENTS, "slot", "pitch", window=("one", "size")),
        View("direct", ELEMENTS, None, "channels"),
        View("cross", ELEMENTS, "after", "pitch"),
        View("cross", ELEMENTS, None, "pitch", window=("one", "size")),
    ),
}


def _damping(job: Job, at: At) -> tuple[Vector, Vector]:
    """Returns base^−beta and 1 / base."""
    window = at[_VIEWS[job.planar].window]
    base = at.k + at.scale * (window.sum(lambda x: x * x) if job.planar else window.sum())
    at.out_of_range_if(base > at.largest_base)
    if job.power == "general":
        return power(base, -at.beta), 1 / base
    if job.power == "one":
        return 1 / base, 1 / base
    if job.power == "three_quarters" and estimates.serve(base):
        # In float32 the base is at least k, which is normal.
        return estimates.inverse_three_quarters(base), 1 / base
    root = 1 / sqrt(base)
    return root if job.power == "half" else root * sqrt(root), root * root


def _next_squares(job: Job, at: At) -> Outputs:
    """Squares the next channels-last line. A planar window is as quick when it reads x itself."""
    return {} if job.planar else {_NEXT_SQUARES: at[_NEXT_X] * at[_NEXT_X]}


_first_squares = swept()(_next_squares)


@swept()
def _respond(job: Job, at: At) -> Outputs:
    return {_Y: at[_X] * _damping(job, at)[0], **_next_squares(job, at)}


@swept()
def _gradient_terms(job: Job, at: At) -> Outputs:
    views = _VIEWS[job.planar]
    damping, inverse_base = _damping(job, at)
    direct = at[_DY] * damping
    cross = direct * at[_X] * inverse_base
    return {views.direct: direct, views.cross: cross, **_next_squares(job, at)}


@swept()
def _input_gradient(job: Job, at: At) -> Outputs:
    views = _VIEWS[job.planar]
    return {_DX: at[views.direct] - at.rate * at[_X] * at[views.mirrored].sum()}


@inline
def _piece_start(job: Job, piece: int) -> int:
    grains = (job.positions + job.grain - 1) // job.grain
    return least(piece * grains // job.pieces * job.grain, job.positions)


@inline
def _zero(start: Pointer, count: int) -> None:
    for i in range(count):
        start[i] = 0.0


@inline
def _first_channel(job: Job, task: int) -> Tile:
    sample, piece = task // job.pieces, task % job.pieces
    start = _piece_start(job, piece)
    offset = sample * job.channels * job.positions + start
    return Tile(1, _piece_start(job, piece + 1) - start, offset, job.positions)


@inline
def _planar_line(job: Job, first: Tile, channel: int) -> tuple[Tile, _Channel]:
    low, high = most(channel - job.before, 0), least(channel + job.after, job.channels - 1)
    slot = channel % job.size * job.slot_length
    site = _Channel(first.offset + low * job.positions, high - low + 1, slot)
    return Tile(1, first.width, first.offset + channel * job.positions, first.stride), site


@inline
def _forward_planar(job: Job, steps: int, task: int) -> None:
    first = _first_channel(job, task)
    for channel in range(job.channels):
        tile, site = _planar_line(job, first, channel)
        _respond(job, tile, site)


@inline
def _backward_planar(job: Job, steps: int, task: int) -> None:
    """Walks the channels. The latest `size` terms wait in a ring, with zeros beyond the edges."""
    first = _first_channel(job, task)
    _zero(job.cross + (job.before + 1) * job.slot_length, job.after * job.slot_length)
    for channel in range(job.channels + job.before):
        tile, site = _planar_line(job, first, channel)
        if channel < job.channels:
            _gradient_terms(job, tile, site)
        else:
            _zero(job.cross + site.slot, tile.width)
        if channel >= job.before:
            tile, site = _planar_line(job, first, channel - job.before)
            _input_gradient(job, tile, site)


@inline
def _pixel_line(job: Job, start: int, stop: int, line: int) -> tuple[Tile, _Pixels]:
    """Locates a line. The last one overlaps the one before, so that all have the same shape."""
    rows = least(job.grain, stop - start)
    own, following = start + line * rows, start + (line + 1) * rows
    site = _Pixels(
        (line & 1) * job.slot_length,
        least(following, stop - rows) * job.channels,
        (~line & 1) * job.slot_length,
    )
    return Tile(rows, job.channels, least(own, stop - rows) * job.channels, job.channels), site


@inline
def _begin_pixels(job: Job, task: int) -> tuple[int, int, int]:
    """Squares the first line, and returns the task's range of pixels and its count of lines.

    The zeros remain between the pixels, so that no window reaches a neighbouring one.
    """
    start, stop = _piece_start(job, task), _piece_start(job, task + 1)
    _zero(job.squares, 2 * job.slot_length)
    tile, site = _pixel_line(job, start, stop, -1)
    _first_squares(job, tile, site)
    return start, stop, (stop - start + job.grain - 1) // job.grain


@inline
def _forward_channels_last(job: Job, steps: int, task: int) -> None:
    start, stop, lines = _begin_pixels(job, task)
    for line in range(lines):
        tile, site = _pixel_line(job, start, stop, line)
        _respond(job, tile, site)


@inline
def _backward_channels_last(job: Job, steps: int, task: int) -> None:
    start, stop, lines = _begin_pixels(job, task)
    _zero(job.cross, job.slot_length)
    for line in range(lines):
        tile, site = _pixel_line(job, start, stop, line)
        _gradient_terms(job, tile, site)
        _input_gradient(job, tile, site)


_SQUARES = {"squares": Table(ELEMENTS, "squares_length", COMPUTE)}
_TERMS = dict.fromkeys(("direct", "cross"), Table(ELEMENTS, "terms_length", COMPUTE))

PLANAR = Kernels(
    Kernel("window.forward_planar", _forward_planar, (_respond,), {}, _Channel),
    Kernel(
        "window.backward_planar",
        _backward_planar,
        (_gradient_terms, _input_gradient),
        _TERMS,
        _Channel,
    ),
)
CHANNELS_LAST = Kernels(
    Kernel(
        "window.forward_channels_last",
        _forward_channels_last,
        (_first_squares, _respond),
        _SQUARES,
        _Pixels,
    ),
    Kernel(
        "window.backward_channels_last",
        _backward_channels_last,
        (_first_squares, _gradient_terms, _input_gradient),
        _SQUARES | _TERMS,
        _Pixels,
    ),
)
