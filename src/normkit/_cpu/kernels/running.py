"""Updates running statistics, and joins the statistics of several ranks."""

from typing import NamedTuple

from normkit._core.moment_formulas import running_average, with_part
from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import tabulated
from normkit._cpu.kernels.blocks import Block, band_at, row_of
from normkit._cpu.run import Kernel, Table
from normkit._cpu.simd.formulas import At, Outputs

BAND = 1024
"""One task takes this many groups."""


class JoinSettings(NamedTuple):
    ranks: int
    groups: int
    momentum: float


class JoinConstants(NamedTuple):
    updates_running: bool


class Lengths(NamedTuple):
    running_band: int = BAND


TABLES = dict.fromkeys(("new_mean", "new_variance"), Table(CHANNELS, "running_band"))


@tabulated
def blend_running(job: Job, at: At) -> Outputs:
    if not job.updates_running:
        return {}
    return {
        "running_mean": running_average(at.running_mean, at.new_mean, at.momentum),
        "running_var": running_average(at.running_var, at.new_variance, at.momentum),
    }


_with_part = inline(with_part)


@inline
def _join(job: Job, steps: int, task: int) -> None:
    """Takes in one rank after another, each by its share of the values so far."""
    first = task * BAND
    groups = least(BAND, job.groups - first)
    means, variances = job.new_mean, job.new_variance
    for c in range(groups):
        means[c] = variances[c] = 0.0
    count = 0.0
    for rank in range(job.ranks):
        part = job.parts + rank * (2 * job.groups + 1)
        own_count = part[2 * job.groups]
        count += own_count
        share = own_count / count if count else 0.0
        for c in range(groups):
            own = part + 2 * (first + c)
            means[c], variances[c] = _with_part(means[c], variances[c], own[0], own[1], share)
    for c in range(groups):
        job.statistics[2 * (first + c)] = means[c]
        job.statistics[2 * (first + c) + 1] = variances[c]
        variances[c] *= count / (count - 1)
    if task == 0:
        job.statistics[2 * job.groups] = count
    if count > 1:
        blend_running(job, row_of(groups), band_at(first, 0))


JOIN = Kernel("running.join", _join, (blend_running,), TABLES, Block)
