"""Moves running statistics towards `job.mean` and `job.inverse`, and joins ranks' statistics."""

from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import tabulated
from normkit._cpu.kernels.blocks import Block, band_at, row_of
from normkit._cpu.run import Kernel, Table
from normkit._cpu.simd.formulas import At, Outputs

BAND = 1024
"""The groups that one task takes."""


@tabulated
def blend_running(job: Job, at: At) -> Outputs:
    if not job.tracks:
        return {}
    pairs = ("running_mean", at.mean), ("running_var", at.inverse)
    return {name: (1 - at.momentum) * at[name] + at.momentum * new for name, new in pairs}


@inline
def join(job: Job, step: int, task: int) -> None:
    first, means, variances = task * BAND, job.mean, job.inverse
    groups, count = least(BAND, job.groups - first), 0.0
    for c in range(groups):
        means[c] = variances[c] = 0.0
    for rank in range(job.ranks):
        part = job.parts + rank * (2 * job.groups + 1)
        count += part[2 * job.groups]
        share = part[2 * job.groups] / count if count else 0.0
        for c in range(groups):
            distance = part[2 * (first + c)] - means[c]
            means[c] += share * distance
            kept = (1 - share) * (variances[c] + share * distance * distance)
            variances[c] = kept + share * part[2 * (first + c) + 1]
    for c in range(groups):
        job.statistics[2 * (first + c)] = means[c]
        job.statistics[2 * (first + c) + 1] = variances[c]
        variances[c] *= count / (count - 1)
    if task == 0:
        job.statistics[2 * job.groups] = count
    if count > 1:
        blend_running(job, row_of(groups), band_at(first, 0))


JOIN = Kernel(join, (blend_running,), dict.fromkeys(("mean", "inverse"), Table(CHANNELS)), Block)
