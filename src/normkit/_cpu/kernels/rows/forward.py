"""Computes the forward pass: each position's statistics, and then y."""

from typing import NamedTuple

from normkit._core.expression import Expression
from normkit._core.slots import ELEMENTS
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import swept, tabulated
from normkit._cpu.kernels.blocks import Block, locate, row_of
from normkit._cpu.kernels.float_range import leaves_to_float64
from normkit._cpu.kernels.pipelining import pipe_share
from normkit._cpu.kernels.rows.common import (
    COEFFICIENTS,
    STORED_MEAN,
    STORED_RSTD,
    SUM,
    checked_for_range,
    coefficients,
    is_out_of_range,
    x_hat_of,
)
from normkit._cpu.kernels.statistics import deviations, measure, measured, sums_around_zero
from normkit._cpu.layout import REST_IN_FLOAT64
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.pipeline import Pipeline, TableFormula
from normkit._cpu.simd.vector import where


class Constants(NamedTuple):
    staged_h: Expression  # The second sweep reads h through this expression.
    y: Expression


class Lengths(NamedTuple):
    piece_length: int
    staged_block: int


@tabulated
def _store_statistics(job: Job, at: At) -> Outputs:
    if not job.reduces:
        return coefficients(job, at[STORED_MEAN], at[STORED_RSTD])
    if job.clamped:
        norm = functions.sqrt(at.squares)
        rstd = 1 / where(norm < at.eps, at.eps, norm)
    else:
        rstd = 1 / functions.sqrt(at.squares * at.share + at.eps)
    mean = at.means if job.centered else at.squares
    return {**coefficients(job, mean, rstd), STORED_MEAN: mean, STORED_RSTD: rstd}


@swept(rereads=True)
def _normalize(job: Job, at: At) -> Outputs:
    x_hat = x_hat_of(job, at, at.evaluate(job.staged_h))
    return {"y": at.evaluate(job.y, normalized=lambda: x_hat)}


def _settle(job: Job, at: At) -> Outputs:
    if job.centered:
        mean, squares = measured(job, at, at.means, at.squares)
        at = at.given(means=mean, squares=squares)
    return checked_for_range(at, _store_statistics.formula(job, at))


_PIPELINE = Pipeline(
    summing=sums_around_zero,
    summing_again=deviations,
    settling=[TableFormula(_settle, "positions")],
    writing=_normalize,
)


@inline
def _control(job: Job, steps: int, task: int) -> None:
    if job.pipelined and job.attempt != REST_IN_FLOAT64:
        pipe_share(job, task)
        return
    tile, block = locate(job, task, job.channels, job.positions, job.group_size, job.position_step)
    if job.attempt == REST_IN_FLOAT64 and not is_out_of_range(job, block):
        return
    if job.reduces:
        measure(job, tile, block, job.means, job.squares, block.positions, block.channels)
    else:
        deviations(job, tile, block)  # It only stages h.
    _store_statistics(job, row_of(block.positions), block)
    if not leaves_to_float64(job, is_out_of_range(job, block)):
        _normalize(job, tile, block)


KERNEL = Kernel(
    "rows.forward",
    _control,
    sweeps=(deviations, sums_around_zero, _store_statistics, _normalize, _PIPELINE),
    tables={
        **COEFFICIENTS,
        "means": SUM,
        "squares": SUM,
        "staged": Table(ELEMENTS, "staged_block", COMPUTE, stride="width"),
    },
    site=Block,
)
