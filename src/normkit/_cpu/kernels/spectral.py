"""Spectral norm's scaling. Channels are the matrix's rows. `job.statistics` holds sigma."""

from normkit._cpu.kernels.blocks import APPLY, MERGE, REDUCE, Block, locate
from normkit._cpu.simd.inlining import inline
from normkit._cpu.simd.job import Job
from normkit._cpu.simd.operands import PerChannel, PerPosition
from normkit._cpu.simd.sweeps import elementwise, summed
from normkit._cpu.simd.vector import Vector


@summed
def _bilinear(job: Job, x: Vector, u: Vector, v: Vector) -> Vector:
    return u * x * v


@summed
def _dot(job: Job, dy: Vector, x: Vector) -> Vector:
    return dy * x


@elementwise
def _scale(job: Job, x: Vector, scale: Vector) -> Vector:
    return x * scale


@elementwise
def _input_gradient(
    job: Job, dy: Vector, scale: Vector, pull: Vector, u: Vector, v: Vector
) -> Vector:
    return scale * dy - pull * u * v


@inline
def _vectors(job: Job, block: Block) -> tuple[PerChannel, PerPosition]:
    column = block.sample * job.positions + block.start
    return PerChannel(job.u + block.first), PerPosition(job.v + column)


@inline
def _total(job: Job) -> float:
    total = 0.0
    for i in range(job.partials):
        total += job.sums[i]
    return total


@inline
def forward(job: Job, step: int, task: int) -> None:
    block = locate(job, task, job.channels, job.positions, job.channel_step, job.position_step)
    if step == REDUCE:
        sums = PerChannel(job.sums + block.partial)
        _bilinear(job, block.tile, (sums,), (job.x, *_vectors(job, block)))
    elif step == MERGE:
        job.statistics[0] = _total(job)
    elif step == APPLY:
        sigma = job.statistics[0]
        _scale(job, block.tile, (job.y,), (job.x, 1 / sigma if sigma else 1.0))


@inline
def backward(job: Job, step: int, task: int) -> None:
    block = locate(job, task, job.channels, job.positions, job.channel_step, job.position_step)
    sigma = job.statistics[0]
    if step == REDUCE:
        _dot(job, block.tile, (PerChannel(job.sums + block.partial),), (job.dy, job.x))
    elif step == MERGE:
        job.pull[0] = _total(job) / sigma / sigma if sigma else 0.0
    elif step == APPLY:
        factors = 1 / sigma if sigma else 1.0, job.pull[0]
        _input_gradient(job, block.tile, (job.dx,), (job.dy, *factors, *_vectors(job, block)))
