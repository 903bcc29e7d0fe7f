"""Evaluates maps and sums, forward and backward. They are expressions without a statistic.

Each output is an expression. One with elements is stored, and any other is summed over the axes
that it lacks: in float32 for a few terms, and from there in float64, in a fixed order.
"""

from typing import NamedTuple

from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import swept, totals
from normkit._cpu.kernels.blocks import Block, locate_task
from normkit._cpu.kernels.totals import Terms, add_up
from normkit._cpu.run import Kernel
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.steps import TOTALS


class Constants(NamedTuple):
    """The terms of each sweep. Positions have their own, since a sweep sums along one side."""

    terms: Terms
    position_terms: Terms


@swept()
def _evaluate(job: Job, at: At) -> Outputs:
    return totals.routed(job, at.evaluate_all(job.terms), "partial_index")


@swept()
def _position_sums(job: Job, at: At) -> Outputs:
    return totals.routed(job, at.evaluate_all(job.position_terms), "partial_index")


@inline
def _control(job: Job, steps: int, task: int) -> None:
    if steps & TOTALS:
        add_up(job, steps, task)
        return
    tile, block = locate_task(job, steps, task)
    _evaluate(job, tile, block)
    _position_sums(job, tile, block)


KERNEL = Kernel(
    "elementwise",
    _control,
    sweeps=(_evaluate, _position_sums, *totals.SWEEPS),
    tables=totals.TABLES,
    site=Block,
)
