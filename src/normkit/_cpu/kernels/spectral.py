"""Scales a weight for spectral norm. Channels are the rows, and `job.statistics` holds sigma.

sigma = Σ u · x · v,  scale = 1 / sigma,  y = x · scale
dx = scale · dy − coefficient · u · v,  where coefficient = Σ(dy · x) / sigma²

Where sigma is zero, the scale is 1 and the coefficient 0.
"""

import math
from typing import NamedTuple

from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import swept
from normkit._cpu.kernels.blocks import Block, locate
from normkit._cpu.kernels.float_range import is_extreme, leaves_to_float64
from normkit._cpu.run import COMPUTE, Kernel, Sharing, Table
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.steps import MERGE, REDUCE


class Settings(NamedTuple):
    partials: int  # The merge adds up this many partial sums.


class Constants(NamedTuple):
    is_forward: bool


class Lengths(NamedTuple):
    partial_sums: int
    band_length: int


@swept()
def _reduce(job: Job, at: At) -> Outputs:
    return {"sums": at.u * at.x * at.v if job.is_forward else at.dy * at.x}


@swept()
def _apply(job: Job, at: At) -> Outputs:
    if job.is_forward:
        return {"y": at.x * at.scale}
    return {"dx": at.scale * at.dy - at.coefficient * at.u * at.v}


@inline
def _control(job: Job, steps: int, task: int) -> None:
    tile, block = locate(
        job, task, job.channels, job.positions, job.channel_step, job.position_step
    )
    if steps == MERGE:
        total = 0.0
        for i in range(job.partials):
            total += job.sums[i]
        if job.is_forward:
            job.statistics[0] = total
        sigma = job.statistics[0]
        # A NaN may come from terms of both signs that overflowed, which float64 would hold.
        if leaves_to_float64(job, is_extreme(abs(sigma)) | math.isnan(sigma)):
            return
        for c in range(job.channel_step):
            job.scale[c] = 1 / sigma if sigma else 1.0
            job.coefficient[c] = total / sigma / sigma if sigma else 0.0
    elif steps == REDUCE:
        _reduce(job, tile, block)
    else:
        _apply(job, tile, block)


_COEFFICIENT = Table(CHANNELS, "band_length", COMPUTE, Sharing.SHARED)
_TABLES = {
    "sums": Table(CHANNELS, "partial_sums", sharing=Sharing.SHARED, start="partial_index"),
    "scale": _COEFFICIENT,
    "coefficient": _COEFFICIENT,
}
KERNEL = Kernel("spectral.scale", _control, (_reduce, _apply), _TABLES, Block)
