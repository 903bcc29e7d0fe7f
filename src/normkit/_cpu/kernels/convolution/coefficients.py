"""The two small kernels that turn a norm into a map in training, and finish its backward pass.

With z = (x − center) · a + b, the map's backward pass gives dx = dz · a, and the sums
da = Σ dz · (x − center) and db = Σ dz. Those are all that the norm's own backward pass needs.
"""

from typing import NamedTuple

from normkit._core.convolution import COEFFICIENTS
from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import tabulated
from normkit._cpu.kernels.blocks import row_of
from normkit._cpu.kernels.convolution import norms
from normkit._cpu.kernels.convolution.strips import Site, site_of_channels, steps_of
from normkit._cpu.kernels.moments.backward import affine_gradients, dx_coefficients
from normkit._cpu.kernels.running import blend_running
from normkit._cpu.kernels.totals import Terms
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd.formulas import At, Outputs


class Settings(NamedTuple):
    channels: int
    first_channels: int
    share: float  # This is the inverse of the count of values that share a statistic.
    momentum: float
    unbias: float  # The running variance takes this multiple of the biased one.


class Constants(NamedTuple):
    updates_running: bool
    frozen: bool
    coefficient_terms: Terms
    reduces: bool = True  # The formula `affine_gradients` asks for this.


class Lengths(NamedTuple):
    channels_length: int


@inline
def _forward(job: Job, steps: int, pool: int) -> None:
    norms.prepare(job, pool)
    # Only batch norm has running statistics here, and so there is a single task. If that is out of
    # range, the caller runs the norm in another way, which updates them.
    if job.updates_running & (job.out_of_range[0] == 0):
        for c in range(job.channels):
            job.new_variance[c] *= job.unbias
        blend_running(job, row_of(job.channels), site_of_channels(0, 0))


@tabulated
def _read_sums(job: Job, at: At) -> Outputs:
    return {"sums": at.db, "products": at.da}


@inline
def _backward(job: Job, steps: int, pool: int) -> None:
    norms.find_statistics(job, pool)
    row, first, end = row_of(job.channels), pool * job.pool, (pool + 1) * job.pool
    for c in range(job.channels):
        job.mean_g[c] = job.mean_g_x_hat[c] = 0.0
    for sample in range(first, end):
        norms.find_coefficients(job, sample)
        site = site_of_channels(0, sample * job.channels)
        _read_sums(job, row, site)
        affine_gradients(job, row, site)
        for c in range(job.channels):
            job.mean_g[c] += job.sums[c]
            job.mean_g_x_hat[c] += job.products[c]
    for group in steps_of(0, job.channels, job.group_size):
        sum_g = sum_g_x_hat = 0.0
        for c in range(group, group + job.group_size):
            sum_g += job.mean_g[c]
            sum_g_x_hat += job.mean_g_x_hat[c]
        for c in range(group, group + job.group_size):
            job.mean_g[c], job.mean_g_x_hat[c] = job.share * sum_g, job.share * sum_g_x_hat
    for sample in range(first, end):
        dx_coefficients(job, row, site_of_channels(0, sample * job.channels))


FORWARD = Kernel(
    "convolution.coefficients",
    _forward,
    (*norms.SWEEPS, blend_running),
    norms.TABLES,
    Site,
    widens=False,
)
BACKWARD = Kernel(
    "convolution.corrections",
    _backward,
    (*norms.SWEEPS, _read_sums, affine_gradients, dx_coefficients),
    norms.TABLES
    | dict.fromkeys(("sums", "products", "mean_g", "mean_g_x_hat"), norms.PER_CHANNEL)
    | dict.fromkeys(COEFFICIENTS, Table(CHANNELS, "channels_length", COMPUTE)),
    Site,
    widens=False,
)
