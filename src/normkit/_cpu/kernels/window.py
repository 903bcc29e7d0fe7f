"""Local response norm. Every window is summed afresh, so a large value or a NaN stays local.

With base = k + scale * sum(x²), y = x * base^-beta, and
dx = dy * base^-beta - 2 * scale * beta * x * sum(dy * y / base) over the mirrored window.
"""

from normkit._cpu.simd.functions import power, sqrt
from normkit._cpu.simd.inlining import inline
from normkit._cpu.simd.job import Job, Pointer
from normkit._cpu.simd.operands import Neighbours, Strided, Tile, Window
from normkit._cpu.simd.sweeps import elementwise
from normkit._cpu.simd.vector import Vector


def _damping(
    job: Job, window: Neighbours, k: Vector, scale: Vector, beta: Vector
) -> tuple[Vector, Vector]:
    """base^-beta and 1 / base."""
    base = k + scale * window.sum(lambda x: x * x)
    if job.power == "general":
        return power(base, -beta), 1 / base
    if job.power == "one":
        return 1 / base, 1 / base
    root = 1 / sqrt(base)
    return root if job.power == "half" else root * sqrt(root), root * root


@elementwise
def _respond(job: Job, x: Vector, window: Neighbours, *settings: Vector) -> Vector:
    return x * _damping(job, window, *settings)[0]


@elementwise
def _gradient_terms(
    job: Job, dy: Vector, x: Vector, window: Neighbours, *settings: Vector
) -> tuple[Vector, Vector]:
    damping, inverse = _damping(job, window, *settings)
    return dy * damping, dy * damping * x * inverse


@elementwise
def _input_gradient(job: Job, direct: Vector, x: Vector, cross: Neighbours, rate: Vector) -> Vector:
    return direct - rate * x * cross.sum()


@elementwise
def _copy(job: Job, x: Vector) -> Vector:
    return x


@inline
def _planar_row(job: Job, task: int, channel: int) -> tuple[Tile, Window]:
    """One channel of a task's positions, and its window clipped at the edges."""
    sample, start = task // job.pieces, task % job.pieces * job.position_step
    offset = sample * job.channels * job.positions + start
    width = min(job.position_step, job.positions - start)
    low, high = max(channel - job.before, 0), min(channel + job.after, job.channels - 1)
    window = Window(job.x + (offset + low * job.positions), 0, job.positions, high - low + 1)
    return Tile(1, width, offset + channel * job.positions, 0), window


@inline
def forward_planar(job: Job, step: int, task: int) -> None:
    for channel in range(job.channels):
        tile, window = _planar_row(job, task, channel)
        _respond(job, tile, (job.y,), (job.x, window, job.k, job.scale, job.beta))


@inline
def backward_planar(job: Job, step: int, task: int) -> None:
    """The terms of the latest `size` channels wait in a ring, with zeros beyond the edges."""
    size, pitch = job.before + job.after + 1, job.position_step
    for i in range(size * pitch):
        job.cross[i] = 0.0
    for channel in range(job.channels + job.before):
        slot = channel % size * pitch
        if channel < job.channels:
            tile, window = _planar_row(job, task, channel)
            terms = Strided(job.direct + slot, 0), Strided(job.cross + slot, 0)
            _gradient_terms(job, tile, terms, (job.dy, job.x, window, job.k, job.scale, job.beta))
        else:
            for i in range(pitch):
                job.cross[slot + i] = 0.0
        if channel >= job.before:
            tile, _ = _planar_row(job, task, channel - job.before)
            direct = Strided(job.direct + (channel - job.before) % size * pitch, 0)
            ring = Window(job.cross, 0, pitch, size)
            _input_gradient(job, tile, (job.dx,), (direct, job.x, ring, 2 * job.scale * job.beta))


@inline
def _pad(job: Job, rows: int, table: Pointer, lead: int) -> tuple[Strided, Window]:
    """Zero the margins of a table. Return its interior, and the window that starts `lead` early."""
    margin = job.before + job.after
    pitch = job.channels + margin
    for i in range(margin):
        column = i if i < lead else job.channels + i
        for row in range(rows):
            table[row * pitch + column] = 0.0
    return Strided(table + lead, pitch), Window(table, pitch, 1, margin + 1)


@inline
def _padded_pixels(job: Job, task: int) -> tuple[Tile, Strided, Window]:
    """A task's pixels, copied between zeros so that no window reaches a neighbouring pixel."""
    start = task * job.position_step
    rows = min(job.position_step, job.positions - start)
    tile = Tile(rows, job.channels, start * job.channels, job.channels)
    x, window = _pad(job, rows, job.padded, job.before)
    _copy(job, tile, (x,), (job.x,))
    return tile, x, window


@inline
def forward_channels_last(job: Job, step: int, task: int) -> None:
    tile, x, window = _padded_pixels(job, task)
    _respond(job, tile, (job.y,), (x, window, job.k, job.scale, job.beta))


@inline
def backward_channels_last(job: Job, step: int, task: int) -> None:
    tile, x, window = _padded_pixels(job, task)
    direct = Strided(job.direct, job.channels)
    cross, mirrored = _pad(job, tile.rows, job.cross, job.after)
    _gradient_terms(job, tile, (direct, cross), (job.dy, x, window, job.k, job.scale, job.beta))
    _input_gradient(job, tile, (job.dx,), (direct, x, mirrored, 2 * job.scale * job.beta))
