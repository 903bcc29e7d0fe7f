"""Hands consecutive blocks to a kernel's pipeline, which sums each while it writes the one before.

A thread's first block is summed alone, and its last is written alone. The order and the rounding of
the sums are the same either way, so results do not depend on where a thread's share begins.
"""

from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, callable_from_control
from normkit._cpu.kernels.blocks import locate_task
from normkit._cpu.simd.pipeline import Pipeline, Stretch
from normkit._cpu.steps import FUSED

# A call goes by the name alone, so this stands for each kernel's own pipeline.
_pipeline = callable_from_control(Pipeline)
_ANY_COUNT = 1 << 62


@inline
def pipe(job: Job, first: int, stop: int, end: int, is_summed: bool) -> None:
    """Writes the blocks from `first` to `stop`, and sums the next too if it is before `end`."""
    # Blocks lie at equal distances along one axis, up to a last one that may be smaller.
    period = job.bands if job.bands > 1 else job.pieces if job.pieces > 1 else _ANY_COUNT
    is_even = job.channels % job.channel_step == 0 and job.positions % job.position_step == 0
    alike = period if is_even else period - 1
    while first < stop:
        # The block after each written one is summed, so it must be alike too. One block alone can
        # be followed by any other.
        count = least(most(alike - 1 - first % period, 1), stop - first)
        own = locate_task(job, FUSED, first)
        other_sample = locate_task(job, FUSED, first + job.bands) if job.pool > 1 else own
        stretch = Stretch(1 if is_summed else 0, count, least(count, end - first - 1))
        _pipeline(job, own, locate_task(job, FUSED, first + 1), other_sample, stretch)
        first, is_summed = first + count, True


@inline
def pipe_share(job: Job, task: int) -> None:
    """Does all of the thread's tasks with its first."""
    if task == job.first_task:
        pipe(job, task, job.end_task, job.end_task, False)
