"""Group norm: reduce blocks, merge them in a fixed order, then apply per-channel coefficients.

Statistics are reduced over cells. A cell is a channel in channels-last memory, and a whole group
in planar memory, where a group is one run. `job.statistics` holds (mean, 1 / std) per group.
"""

import math

from normkit._cpu.kernels.activations import ACTIVATIONS
from normkit._cpu.kernels.blocks import (
    APPLY,
    FUSED,
    MERGE,
    PARAMETERS,
    REDUCE,
    Block,
    groups_in,
    locate,
)
from normkit._cpu.kernels.statistics import measure
from normkit._cpu.simd.job import Job, inline
from normkit._cpu.simd.operands import PerChannel
from normkit._cpu.simd.sweeps import elementwise, summed
from normkit._cpu.simd.vector import Vector


@elementwise
def _normalize(job: Job, x: Vector, center: Vector, a: Vector, b: Vector) -> Vector:
    return ACTIVATIONS[job.activation]((x - center) * a + b)[0]


@summed
def _gradient_sums(
    job: Job, dy: Vector, x: Vector, center: Vector, a: Vector, b: Vector
) -> tuple[Vector, Vector]:
    g = dy * ACTIVATIONS[job.activation]((x - center) * a + b)[1]
    return g, g * (x - center)


@elementwise
def _input_gradient(
    job: Job, dy: Vector, x: Vector, center: Vector, a: Vector, b: Vector, p: Vector, q: Vector
) -> Vector:
    g = dy * ACTIVATIONS[job.activation]((x - center) * a + b)[1]
    return a * g + (p * (x - center) + q)


@inline
def _merge(job: Job, sample: int, group: int) -> None:
    cells = job.cells // job.groups
    pieces = (job.cell_length + job.cell_position_step - 1) // job.cell_position_step
    start = sample * pieces * job.cells + group * cells
    # Sums are taken around one of the means, so that a constant group comes out exact.
    anchor = job.means[start]
    offset = squares = 0.0
    for piece in range(pieces):
        count = min(job.cell_position_step, job.cell_length - piece * job.cell_position_step)
        for cell in range(start + piece * job.cells, start + piece * job.cells + cells):
            distance = job.means[cell] - anchor
            offset += count * distance
            squares += job.squares[cell] + count * distance * distance
    offset /= cells * job.cell_length
    variance = squares / (cells * job.cell_length) - offset * offset
    job.statistics[2 * (sample * job.groups + group)] = anchor + offset
    job.statistics[2 * (sample * job.groups + group) + 1] = 1 / math.sqrt(variance + job.eps)


@inline
def _fill_coefficients(job: Job, block: Block) -> None:
    """Make (x - center) * a + b the normalized value. b takes up the rounding of the center."""
    size, first, end = job.group_size, block.first, block.first + block.channels
    for group in groups_in(job, block):
        statistics = job.statistics + 2 * (block.sample * job.groups + group)
        mean, inverse_std = statistics[0], statistics[1]
        for c in range(max(group * size, first), min(group * size + size, end)):
            a = inverse_std * job.weight[c]
            job.center[c - first] = mean
            job.a[c - first] = a
            job.b[c - first] = job.bias[c] - (mean - job.center[c - first]) * a


@inline
def forward(job: Job, step: int, task: int) -> None:
    if step == MERGE:
        _merge(job, task // job.groups, task % job.groups)
    if step & REDUCE:
        cells = locate(job, task, job.cells, job.cell_length, job.cell_step, job.cell_position_step)
        measure(job, cells.tile, job.means + cells.partial, job.squares + cells.partial)
    if step & APPLY:
        block = locate(job, task, job.channels, job.positions, job.channel_step, job.position_step)
        if step == FUSED:
            for group in groups_in(job, block):
                _merge(job, block.sample, group)
        _fill_coefficients(job, block)
        coefficients = PerChannel(job.center), PerChannel(job.a), PerChannel(job.b)
        _normalize(job, block.tile, (job.y,), (job.x, *coefficients))


@inline
def _merge_gradient(job: Job, sample: int, group: int) -> None:
    """Leave the sample's parameter gradients in its first piece, and p and q in `job.slopes`."""
    index = sample * job.groups + group
    mean, inverse_std = job.statistics[2 * index], job.statistics[2 * index + 1]
    job.rounded[0] = mean
    residue = mean - job.rounded[0]
    first, end = group * job.group_size, (group + 1) * job.group_size
    sums = job.sums + sample * job.pieces * job.channels
    products = job.products + sample * job.pieces * job.channels
    for piece in range(1, job.pieces):
        for c in range(first, end):
            sums[c] += sums[piece * job.channels + c]
            products[c] += products[piece * job.channels + c]
    total = correlation = 0.0
    for c in range(first, end):
        products[c] = (products[c] - residue * sums[c]) * inverse_std
        total += job.weight[c] * sums[c]
        correlation += job.weight[c] * products[c]
    factor = -inverse_std / (job.group_size * job.positions)
    job.slopes[2 * index] = factor * inverse_std * correlation
    job.slopes[2 * index + 1] = factor * total - job.slopes[2 * index] * residue


@inline
def _fill_slopes(job: Job, block: Block) -> None:
    size, first, end = job.group_size, block.first, block.first + block.channels
    for group in groups_in(job, block):
        slopes = job.slopes + 2 * (block.sample * job.groups + group)
        p, q = slopes[0], slopes[1]
        for c in range(max(group * size, first), min(group * size + size, end)):
            job.p[c - first] = p
            job.q[c - first] = q


@inline
def sum_parameter_gradients(job: Job, task: int) -> None:
    """Add up the rows of partial sums, for one band of channels."""
    first = task * job.parameter_step
    end = min(first + job.parameter_step, job.channels)
    sums, products = job.sums, job.products
    for row in range(1, job.partial_rows):
        for c in range(first, end):
            sums[c] += sums[row * job.partial_stride + c]
            products[c] += products[row * job.partial_stride + c]
    for c in range(first, end):
        job.dbias[c] = sums[c]
        job.dweight[c] = products[c]


@inline
def backward(job: Job, step: int, task: int) -> None:
    if step == MERGE:
        _merge_gradient(job, task // job.groups, task % job.groups)
    elif step == PARAMETERS:
        sum_parameter_gradients(job, task)
    else:
        block = locate(job, task, job.channels, job.positions, job.channel_step, job.position_step)
        _fill_coefficients(job, block)
        inputs = job.dy, job.x, PerChannel(job.center), PerChannel(job.a), PerChannel(job.b)
        if step & REDUCE:
            sums = PerChannel(job.sums + block.partial), PerChannel(job.products + block.partial)
            _gradient_sums(job, block.tile, sums, inputs)
        if step & MERGE:
            for group in groups_in(job, block):
                _merge_gradient(job, block.sample, group)
        if step & APPLY:
            _fill_slopes(job, block)
            slopes = PerChannel(job.p), PerChannel(job.q)
            _input_gradient(job, block.tile, (job.dx,), inputs + slopes)
