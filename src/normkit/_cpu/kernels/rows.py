"""Layer and RMS norm, and group norm without positions: statistics for each position.

Statistics vary along one side of a tile and parameters along the other, so no table has a value
per element. `job.statistics` holds (mean, 1 / std) as (sample, group, position).
"""

import math

from normkit._cpu.kernels.activations import ACTIVATIONS
from normkit._cpu.kernels.blocks import APPLY, PARAMETERS, REDUCE, Block, locate
from normkit._cpu.kernels.parameters import sum_parameter_gradients
from normkit._cpu.kernels.statistics import measure_positions
from normkit._cpu.simd.inlining import inline
from normkit._cpu.simd.job import Job, Pointer
from normkit._cpu.simd.operands import PerChannel, PerPosition
from normkit._cpu.simd.storage import rounded
from normkit._cpu.simd.sweeps import accumulated, elementwise, summed
from normkit._cpu.simd.vector import Vector


def _evaluate(
    job: Job, x: Vector, center: Vector, a: Vector, b: Vector, weight: Vector, bias: Vector
) -> tuple[Vector, Vector, Vector, Vector]:
    """The standardized input, the output, and the output's slopes in the bias and in the first."""
    standard = (x - center) * a + b if job.centered else x * a
    z = standard if job.rounding == "none" else rounded(standard, job.rounding)
    z = z if weight is None else z * weight
    y, slope = ACTIVATIONS[job.activation](z if bias is None else z + bias)
    return standard, y, slope, slope if weight is None else slope * weight


@elementwise
def _add(job: Job, x: Vector, residual: Vector) -> Vector:
    return x + residual


@elementwise
def _normalize(job: Job, *inputs: Vector) -> Vector:
    return _evaluate(job, *inputs)[1]


@accumulated
def _parameter_sums(job: Job, dy: Vector, *inputs: Vector) -> tuple[Vector, Vector]:
    standard, _, slope, _ = _evaluate(job, *inputs)
    return dy * slope, dy * slope * standard


@summed
def _position_sums(job: Job, dy: Vector, *inputs: Vector) -> tuple[Vector, Vector]:
    standard, _, _, slope = _evaluate(job, *inputs)
    return dy * slope if job.centered else dy.like(0.0), dy * slope * standard


@elementwise
def _input_gradient(
    job: Job, dtotal: Vector, a: Vector, p: Vector, q: Vector, dy: Vector, *inputs: Vector
) -> Vector:
    standard, _, _, slope = _evaluate(job, *inputs)
    dx = a * (dy * slope - (p * standard + q if job.centered else p * standard))
    return dx if dtotal is None else dx + dtotal


@inline
def _statistics(job: Job, block: Block) -> Pointer:
    group = block.sample * job.groups + block.first // job.group_size
    return job.statistics + 2 * (group * job.positions + block.start)


@inline
def _inputs(job: Job, block: Block, x: Pointer) -> tuple[Pointer, ...]:
    statistics = _statistics(job, block)
    for i in range(block.positions):
        mean, inverse_std = statistics[2 * i], statistics[2 * i + 1]
        job.center[i] = mean
        job.a[i] = inverse_std
        job.b[i] = (job.center[i] - mean) * inverse_std
    weight, bias = PerChannel(job.weight + block.first), PerChannel(job.bias + block.first)
    return x, PerPosition(job.center), PerPosition(job.a), PerPosition(job.b), weight, bias


@inline
def forward(job: Job, step: int, task: int) -> None:
    block = locate(job, task, job.channels, job.positions, job.group_size, job.position_step)
    x = job.x
    if job.residual:
        _add(job, block.tile, (job.total,), (x, job.residual))
        x = job.total
    measure_positions(job, block.tile, x, job.means, job.squares, block.positions, block.channels)
    statistics, share = _statistics(job, block), 1 / block.channels
    for i in range(block.positions):
        statistics[2 * i] = job.means[i]
        statistics[2 * i + 1] = 1 / math.sqrt(job.squares[i] * share + job.eps)
    _normalize(job, block.tile, (job.y,), _inputs(job, block, x))


@inline
def backward(job: Job, step: int, task: int) -> None:
    """A task takes one band of channels from `job.run` consecutive pieces, into one partial row."""
    if step == PARAMETERS:
        sum_parameter_gradients(job, task)
        return
    row, band = task // job.bands, task % job.bands
    for piece in range(row * job.run, min(row * job.run + job.run, job.all_pieces)):
        sample, within = piece // job.pieces, piece % job.pieces
        index = (sample * job.bands + band) * job.pieces + within
        index = index if job.planar else piece * job.bands + band
        block = locate(job, index, job.channels, job.positions, job.channel_step, job.position_step)
        inputs = (job.dy, *_inputs(job, block, job.x))
        if step & APPLY:
            _position_sums(job, block.tile, (PerPosition(job.q), PerPosition(job.p)), inputs)
            share = 1 / block.channels
            for i in range(block.positions):
                job.p[i] *= share
                job.q[i] *= share
            slopes = job.dtotal, PerPosition(job.a), PerPosition(job.p), PerPosition(job.q)
            _input_gradient(job, block.tile, (job.dx,), slopes + inputs)
        if step & REDUCE:
            partial = row * job.channels + block.first
            sums, products = job.sums + partial, job.products + partial
            for c in range(block.channels if piece == row * job.run else 0):
                sums[c] = products[c] = 0.0
            _parameter_sums(job, block.tile, (PerChannel(sums), PerChannel(products)), inputs)
