"""Spectral norm's scaling. Channels are the matrix's rows. `job.statistics` holds sigma."""

from normkit._core.slots import CHANNELS
from normkit._cpu.control.entry import MERGE, REDUCE
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import swept
from normkit._cpu.kernels.blocks import Block, locate
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd.formulas import At, Outputs


@swept()
def _reduce(job: Job, at: At) -> Outputs:
    return {"sums": at.u * at.x * at.v if job.is_forward else at.dy * at.x}


@swept()
def _apply(job: Job, at: At) -> Outputs:
    if job.is_forward:
        return {"y": at.x * at.scale}
    return {"dx": at.scale * at.dy - at.pull * at.u * at.v}


@inline
def control(job: Job, step: int, task: int) -> None:
    tile, block = locate(
        job, task, job.channels, job.positions, job.channel_step, job.position_step
    )
    if step == MERGE:
        total = 0.0
        for i in range(job.partials):
            total += job.sums[i]
        if job.is_forward:
            job.statistics[0] = total
        sigma = job.statistics[0]
        for c in range(job.channel_step):
            job.scale[c] = 1 / sigma if sigma else 1.0
            job.pull[c] = total / sigma / sigma if sigma else 0.0
    elif step == REDUCE:
        _reduce(job, tile, block)
    else:
        _apply(job, tile, block)


_TABLES = {"sums": Table(CHANNELS, start="partial")} | dict.fromkeys(
    ("scale", "pull"), Table(CHANNELS, COMPUTE)
)
KERNEL = Kernel(control, (_reduce, _apply), _TABLES, Block)
