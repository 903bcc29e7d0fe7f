"""Finds the coefficients of the norms on either side of a convolution."""

import math
from typing import NamedTuple

from normkit._core import moment_formulas
from normkit._core.convolution import AFTER
from normkit._core.hoisting import Hoisted
from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import tabulated
from normkit._cpu.kernels.blocks import row_of
from normkit._cpu.kernels.convolution.strips import site_of_channels, steps_of
from normkit._cpu.kernels.moments.common import coefficients
from normkit._cpu.run import Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs

_with_part = inline(moment_formulas.with_part)


class Settings(NamedTuple):
    group_size: int
    pool: int  # This many samples share their statistics.
    eps: float


class Constants(NamedTuple):
    hoisted: Hoisted
    repeats: bool = False  # The formula `coefficients` asks for this.


PER_CHANNEL = Table(CHANNELS, "channels_length")
TABLES = dict.fromkeys(("new_mean", "new_variance", "mean", "rstd", "is_extreme"), PER_CHANNEL)
"""The first two have the statistics of the pool at hand."""


@tabulated
def _read_running(job: Job, at: At) -> Outputs:
    if "running_mean" not in at or "parts" in at:
        return {}
    return {"new_mean": at.running_mean, "new_variance": at.running_var}


@tabulated
def read_running_after(job: Job, at: At) -> Outputs:
    if AFTER + "running_var" not in at:
        return {}
    return {"after_rstd": functions.rsqrt(at[AFTER + "running_var"] + at.after_eps)}


@inline
def _merge_groups(job: Job, first_sample: int) -> None:
    second_channels = job.channels - job.first_channels
    for group in steps_of(0, job.channels, job.group_size):
        mean, variance, count = 0.0, 0.0, 0
        for sample in range(first_sample, first_sample + job.pool):
            for c in range(group, group + job.group_size):
                pair = job.parts + 2 * (sample * job.first_channels + c)
                if c >= job.first_channels:
                    pair = job.parts1 + 2 * (sample * second_channels + c - job.first_channels)
                count += 1
                mean, variance = _with_part(mean, variance, pair[0], pair[1], 1 / count)
        for c in range(group, group + job.group_size):
            job.new_mean[c], job.new_variance[c] = mean, variance


@inline
def find_statistics(job: Job, pool: int) -> None:
    """Takes a pool's statistics from the sources' moments, or else from the running ones."""
    _read_running(job, row_of(job.channels), site_of_channels(0, 0))
    if job.parts:
        _merge_groups(job, pool * job.pool)
    for c in range(job.channels):
        job.rstd[c] = 1 / math.sqrt(job.new_variance[c] + job.eps)


@inline
def find_coefficients(job: Job, sample: int) -> None:
    for c in range(job.channels):  # The formula overwrites `mean`.
        job.mean[c] = job.new_mean[c]
    coefficients(job, row_of(job.channels), site_of_channels(0, sample * job.channels))
    for c in range(job.channels):
        if job.is_extreme[c] != 0:
            job.out_of_range[0] = 1.0


@inline
def prepare(job: Job, pool: int) -> None:
    find_statistics(job, pool)
    for sample in range(pool * job.pool, (pool + 1) * job.pool):
        find_coefficients(job, sample)


SWEEPS = _read_running, coefficients
