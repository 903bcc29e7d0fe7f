"""Group, instance and batch norm: reduce blocks, merge them in a fixed order, apply coefficients.

Statistics are reduced over cells. A cell is a channel, or a whole group where that is one run.
`job.statistics` holds (mean, var) for each group of each pool: `job.pool` samples that share them.
A fused task takes its band of channels from every sample of a pool.

Of the chain, `job.before` and `job.affine` change only the coefficients, and `job.late` works on
elements. With `job.repeats`, a group's channels are one parameter's columns.

With a `job.side`, the input is channels-last, and the result and its gradient are planar. The
result is turned from a table in cache, and the gradient into the place of the input's.
"""

import math

from numba import int64

from normkit._core import chain
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._cpu.control.entry import APPLY, CELL_TOTALS, CHANNEL_TOTALS, MERGE, REDUCE, RUNNING
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept, tabulated, totals
from normkit._cpu.kernels.blocks import Block, band_at, locate, row_of
from normkit._cpu.kernels.running import BAND as RUNNING_BAND
from normkit._cpu.kernels.running import blend_running
from normkit._cpu.kernels.statistics import deviations, measure
from normkit._cpu.kernels.totals import add_up
from normkit._cpu.kernels.turning import turn_gradient, turn_result
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.vector import Vector


def _parameters(job: Job, at: At) -> chain.Read:
    return lambda name: at[at.view(name)._replace(repeat="group_size" if job.repeats else None)]


@tabulated
def _displace(job: Job, at: At) -> Outputs:
    if not job.before or not job.measures:
        return {}
    return {"means": chain.forward(None, job.before, at.means, at.read)}


@tabulated
def _coefficients(job: Job, at: At) -> Outputs:
    """Make (x - center) * a + b the normalized value. b takes up the rounding of the center."""
    factor, addend = chain.coefficients(job.affine, _parameters(job, at))
    mean = at.mean - chain.forward(None, job.before, 0.0, at.read)
    center, a = functions.rounded(mean, job.compute), at.inverse * factor
    return {"center": center, "a": a, "b": addend - (mean - center) * a, "mean": mean - center}


@swept(rereads=True)
def _normalize(job: Job, at: At) -> Outputs:
    z = (at.x - at.center) * at.a + at.b
    y = chain.forward(functions, job.late, z, at.read)
    return {"unturned" if job.side else "y": y} if "y" in at else {}


@swept()
def _pad(job: Job, at: At) -> Outputs:
    return dict.fromkeys(job.padded, 0.0)


@tabulated
def _read_running(job: Job, at: At) -> Outputs:
    return {"mean": at.running_mean, "inverse": at.running_var} if job.adopts else {}


@inline
def _extent(job: Job, sample: int, full: int) -> int:
    """How many of `full` positions come before the padding."""
    if not job.lengths:
        return full
    length = job.lengths[sample]
    return 0 if length < 0 else int64(length) if length < full else full


@inline
def _unpad(job: Job, tile: Tile, block: Block, full: int) -> tuple[Tile, Tile, int]:
    """The tile's valid part, its padding, and its number of valid positions."""
    valid = least(most(_extent(job, block.sample, full) - block.start, 0), block.positions)
    rows, width, offset, stride = tile
    if job.planar:
        padding = Tile(rows, width - valid, offset + valid, stride)
        return Tile(rows, valid, offset, stride), padding, valid
    padding = Tile(rows - valid, width, offset + valid * stride, stride)
    return Tile(valid, width, offset, stride), padding, valid


@inline
def _spread(
    job: Job, block: Block, pairs: Pointer, one: Pointer, other: Pointer, inverts: bool
) -> None:
    """Give each channel its group's pair. A variance becomes 1 / std."""
    size, channels, eps = job.group_size, block.channels, job.eps
    if size == 1:
        for c in range(channels):
            second = pairs[2 * c + 1]
            one[c], other[c] = pairs[2 * c], 1 / math.sqrt(second + eps) if inverts else second
        return
    start = -(block.first % size)
    while start < channels:
        first, second = pairs[0], 1 / math.sqrt(pairs[1] + eps) if inverts else pairs[1]
        for c in range(most(start, 0), least(start + size, channels)):
            one[c], other[c] = first, second
        pairs, start = pairs + 2, start + size


@inline
def _first_group(job: Job, block: Block) -> int:
    """Twice its index among all pools' groups."""
    return 2 * (block.sample // job.pool * job.groups + block.first // job.group_size)


@inline
def _prepare(job: Job, block: Block) -> None:
    """Afterwards `job.mean` holds what rounding the center has left of the mean."""
    _spread(job, block, job.statistics + _first_group(job, block), job.mean, job.inverse, True)
    _coefficients(job, row_of(block.channels), block)


@inline
def _merge(job: Job, block: Block) -> None:
    cells, step = job.group_cells, job.cell_position_step
    extent = _extent(job, block.sample, job.cell_length)
    share = 1 / most(job.pool * cells * extent, 1)
    statistics, pitch = job.statistics + _first_group(job, block), job.cell_pitch
    origin = block.sample * job.cell_pieces * pitch + block.first // job.group_size * cells
    means = job.means + (0 if job.local else origin)
    partial_squares = job.squares + (0 if job.local else origin)
    for group in range(block.channels // job.group_size):
        start = group * cells
        # Sums are taken around one of the means, so that a constant group comes out exact.
        anchor = means[start]
        offset = squares = 0.0
        for _ in range(job.pool):
            for piece in range(job.cell_pieces):
                count = most(least(step, extent - piece * step), 0)
                for cell in range(start, start + cells):
                    distance = means[cell] - anchor
                    offset += count * distance
                    squares += partial_squares[cell] + count * distance * distance
                start += pitch
        offset *= share
        variance = squares * share - offset * offset
        statistics[2 * group] = anchor + offset
        statistics[2 * group + 1] = 0.0 if variance < 0 else variance


@inline
def _use_running(job: Job, task: int) -> None:
    """Adopt the running statistics, or move them towards the average of the input's."""
    first, means, variances = task * RUNNING_BAND, job.mean, job.inverse
    groups, used = least(RUNNING_BAND, job.groups - first), 0
    for c in range(groups):
        means[c] = variances[c] = 0.0
    _read_running(job, row_of(groups), band_at(first, 0))
    for pool in range(job.pools):
        statistics = job.statistics + 2 * (pool * job.groups + first)
        count = job.pool * job.group_size * _extent(job, pool, job.positions)
        if job.adopts:
            for c in range(groups):
                statistics[2 * c], statistics[2 * c + 1] = means[c], variances[c]
        elif count > 1:
            used += 1
            share, unbias = 1 / used, count / (count - job.correction)
            for c in range(groups):
                means[c] = means[c] * (1 - share) + statistics[2 * c] * share
                variances[c] = variances[c] * (1 - share) + statistics[2 * c + 1] * unbias * share
    if used:
        blend_running(job, row_of(groups), band_at(first, 0))


@inline
def _find(job: Job, step: int, task: int) -> tuple[Tile, Block]:
    size = job.merge_step if step == MERGE else job.channel_step
    length = 0 if step == MERGE else job.position_step
    return locate(job, task, job.channels, job.positions, size, length)


@inline
def forward(job: Job, step: int, task: int) -> None:
    if step == RUNNING:
        _use_running(job, task)
        return
    depth, length = job.pool if job.local else 1, job.cell_length
    for member in range(depth if step & REDUCE else 0):
        index = task + member * job.bands
        whole, cells = locate(job, index, job.cells, length, job.cell_step, job.cell_position_step)
        tile, padding, count = _unpad(job, whole, cells, length)
        means, squares = job.means + cells.scratch, job.squares + cells.scratch
        measure(job, tile, cells, means, squares, cells.channels, count)
        _displace(job, row_of(cells.channels), cells)
    for member in range(depth if step & (MERGE | APPLY) else 0):
        whole, block = _find(job, step, task + member * job.bands)
        if step & MERGE and member == 0:
            _merge(job, block)
        if step & APPLY:
            if member == 0:
                _prepare(job, block)
            tile, padding, _valid = _unpad(job, whole, block, job.positions)
            rows, width, offset, stride = tile
            while rows > 0:
                band = Tile(least(rows, job.turned_rows), width, offset, stride)
                _normalize(job, band, block)
                turn_result(job, band, block)
                rows, offset = rows - job.turned_rows, offset + job.turned_rows * stride
            _pad(job, padding, block)


def _upstream(job: Job, at: At) -> tuple[Vector, dict[str, Vector]]:
    """The gradient after the affine steps, and those of the later steps' arrays."""
    z = (at.x - at.center) * at.a + at.b if job.needs_values else 0.0
    return chain.backward(functions, job.late, z, at.read, at.dx if job.side else at.dy)


@swept()
def _gradient_sums(job: Job, at: At) -> Outputs:
    """`job.holder`, if any, keeps g for the input's gradient."""
    if not job.measures:
        return {}
    g, terms = _upstream(job, at)
    stored = {f"d{name}": term for name, term in terms.items() if f"d{name}" in at}
    held = {job.holder: g} if job.holder else {}
    return stored | held | {"sums": g, "products": g * (at.x - at.center)}


@tabulated
def _weigh(job: Job, at: At) -> Outputs:
    """Turn a pool's sums into the affine steps' gradients, and into terms of the slopes."""
    if not job.measures:
        return {}
    read, products = _parameters(job, at), (at.products - at.mean * at.sums) * at.inverse
    terms = chain.coefficient_gradients(job.affine, read, at.sums, products)
    stored = {f"d{name}": term for name, term in terms.items() if name not in job.per_channel}
    factor, _ = chain.coefficients(job.affine, read)
    weighted = {"sums": at.sums * factor, "products": products * factor}
    return stored | weighted | totals.into_totals(job, terms, "cell")


@tabulated
def _pulls(job: Job, at: At) -> Outputs:
    """Make a * g + p * (x - center) + q the input's gradient."""
    p = -(at.inverse * at.inverse * at.correlation)
    return {"p": p, "q": -(at.inverse * at.drift) - p * at.mean}


@swept()
def _input_gradient(job: Job, at: At) -> Outputs:
    if "dx" not in at:
        return {}
    dh = at.a * (at[job.holder] if job.holder else _upstream(job, at)[0])
    dh = dh if job.frozen else dh + (at.p * (at.x - at.center) + at.q)
    dx, terms = chain.backward(None, job.before, 0.0, lambda name: 0.0, dh)
    return {"dx": dx} | totals.into_totals(job, terms, "partial")


@inline
def _merge_gradient(job: Job, block: Block, slopes: Pointer) -> None:
    sums, products = job.sums + block.scratch, job.products + block.scratch
    size, pitch = job.group_size, job.channel_step if job.local else job.channels
    for row in range(1, job.pool * job.pieces):
        for c in range(block.channels):
            sums[c] += sums[row * pitch + c]
            products[c] += products[row * pitch + c]
    _weigh(job, row_of(block.channels), block)
    share = 1 / most(job.pool * size * _extent(job, block.sample, job.positions), 1)
    for group in range(block.channels // size):
        total = correlation = 0.0
        for c in range(group * size, group * size + size):
            total += sums[c]
            correlation += products[c]
        slopes[2 * group], slopes[2 * group + 1] = share * total, share * correlation


@inline
def backward(job: Job, step: int, task: int) -> None:
    if step & (CHANNEL_TOTALS | CELL_TOTALS):
        add_up(job, step, task)
        return
    depth = job.pool if job.local else 1
    whole, block = _find(job, step, task)
    slopes = job.slopes if job.slopes else job.own_slopes
    slopes = slopes + (0 if job.local else _first_group(job, block))
    _prepare(job, block)
    tile, padding, _valid = _unpad(job, whole, block, job.positions)
    for member in range(depth if step & REDUCE else 0):
        own_tile, own = _find(job, step, task + member * job.bands) if member else (tile, block)
        turn_gradient(job, own_tile, own)
        _gradient_sums(job, own_tile, own)
    if step & MERGE:
        _merge_gradient(job, block, slopes)
    if step & APPLY:
        _spread(job, block, slopes, job.drift, job.correlation, False)
        _pulls(job, row_of(block.channels), block)
        rows, width, offset, stride = tile
        for member in range(depth):
            start = offset + member * job.channels * job.positions
            _input_gradient(job, Tile(rows, width, start, stride), block)
        _pad(job, padding, block)


_PARTIALS, _EXACT, _ROUNDED = (
    Table(CHANNELS, start="scratch"),
    Table(CHANNELS),
    Table(CHANNELS, COMPUTE),
)
_COEFFICIENTS = dict(center=_ROUNDED, a=_ROUNDED, b=_ROUNDED, mean=_EXACT, inverse=_EXACT)
_UNTURNED = Table(ELEMENTS, COMPUTE, stride="width", stored_as="x")
_WRITING = _coefficients, _normalize, turn_result, _pad
_SUMMING = turn_gradient, _gradient_sums, _weigh

FORWARD = Kernel(
    forward,
    (deviations, _displace, *_WRITING, _read_running, blend_running),
    _COEFFICIENTS | dict(means=_PARTIALS, squares=_PARTIALS, unturned=_UNTURNED),
    Block,
)
BACKWARD = Kernel(
    backward,
    (_coefficients, *_SUMMING, _pulls, _input_gradient, _pad, *totals.SWEEPS),
    _COEFFICIENTS
    | dict(p=_ROUNDED, q=_ROUNDED, drift=_EXACT, correlation=_EXACT, own_slopes=_EXACT)
    | dict(sums=_PARTIALS, products=_PARTIALS, kept=Table(ELEMENTS, COMPUTE, stride="width"))
    | totals.TABLES,
    Block,
)
