"""Group norm without positions: each row of a tile is one sample's group.

Statistics vary down the tile and parameters across it, so no table has a value per element.
"""

import math

from normkit._cpu.kernels.activations import ACTIVATIONS
from normkit._cpu.kernels.blocks import APPLY, PARAMETERS
from normkit._cpu.kernels.moments import sum_parameter_gradients
from normkit._cpu.kernels.statistics import measure
from normkit._cpu.simd.job import Job, Pointer, inline
from normkit._cpu.simd.operands import PerColumn, PerRow, Tile
from normkit._cpu.simd.sweeps import elementwise, summed
from normkit._cpu.simd.vector import Vector


def _evaluate(
    job: Job, x: Vector, center: Vector, a: Vector, b: Vector, weight: Vector, bias: Vector
) -> tuple[Vector, Vector, Vector]:
    """The standardized input, the output and the activation's slope."""
    standard = (x - center) * a + b
    return standard, *ACTIVATIONS[job.activation](standard * weight + bias)


@elementwise
def _normalize(job: Job, *inputs: Vector) -> Vector:
    return _evaluate(job, *inputs)[1]


@summed
def _parameter_sums(job: Job, dy: Vector, *inputs: Vector) -> tuple[Vector, Vector]:
    standard, _, slope = _evaluate(job, *inputs)
    return dy * slope, dy * slope * standard


@summed
def _group_sums(job: Job, weight: Vector, dy: Vector, *inputs: Vector) -> tuple[Vector, Vector]:
    standard, _, slope = _evaluate(job, *inputs)
    return weight * dy * slope, weight * dy * slope * standard


@elementwise
def _input_gradient(
    job: Job, a: Vector, p: Vector, q: Vector, weight: Vector, dy: Vector, *inputs: Vector
) -> Vector:
    standard, _, slope = _evaluate(job, *inputs)
    return a * (weight * dy * slope - (p * standard + q))


@inline
def _locate(job: Job, task: int) -> tuple[Tile, int, Pointer]:
    """The tile, its first channel and its first row's statistics."""
    sample, group = task // job.groups * job.sample_step, task % job.groups
    first = group * job.group_size
    rows = min(job.sample_step, job.batch - sample)
    tile = Tile(rows, job.group_size, sample * job.channels + first, job.channels)
    return tile, first, job.statistics + 2 * (sample * job.groups + group)


@inline
def _inputs(job: Job, rows: int, first: int, statistics: Pointer) -> tuple[Pointer, ...]:
    for row in range(rows):
        mean, inverse_std = statistics[2 * row * job.groups], statistics[2 * row * job.groups + 1]
        job.center[row] = mean
        job.a[row] = inverse_std
        job.b[row] = (job.center[row] - mean) * inverse_std
    weight, bias = PerColumn(job.weight + first), PerColumn(job.bias + first)
    return job.x, PerRow(job.center), PerRow(job.a), PerRow(job.b), weight, bias


@inline
def forward(job: Job, step: int, task: int) -> None:
    tile, first, statistics = _locate(job, task)
    measure(job, tile, job.means, job.squares)
    share = 1 / tile.width
    for row in range(tile.rows):
        job.squares[row] = 1 / math.sqrt(job.squares[row] * share + job.eps)
    for row in range(tile.rows):
        statistics[2 * row * job.groups] = job.means[row]
        statistics[2 * row * job.groups + 1] = job.squares[row]
    _normalize(job, tile, (job.y,), _inputs(job, tile.rows, first, statistics))


@inline
def backward(job: Job, step: int, task: int) -> None:
    if step == PARAMETERS:
        sum_parameter_gradients(job, task)
        return
    tile, first, statistics = _locate(job, task)
    inputs = (job.dy, *_inputs(job, tile.rows, first, statistics))
    partial = task // job.groups * job.channels + first
    sums = PerColumn(job.sums + partial), PerColumn(job.products + partial)
    _parameter_sums(job, tile, sums, inputs)
    if step & APPLY:
        weighted = (PerColumn(job.weight + first), *inputs)
        _group_sums(job, tile, (PerRow(job.q), PerRow(job.p)), weighted)
        share = 1 / tile.width
        for row in range(tile.rows):
            job.p[row] *= share
            job.q[row] *= share
        slopes = PerRow(job.a), PerRow(job.p), PerRow(job.q)
        _input_gradient(job, tile, (job.dx,), slopes + weighted)
