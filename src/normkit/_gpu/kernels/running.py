"""Updates the running statistics of instance and batch norm, and joins those of several ranks."""

from __future__ import annotations

import triton
import triton.language as tl

from normkit._core.moment_formulas import running_average, with_part
from normkit._gpu.kernels.arguments import Groups
from normkit._gpu.kernels.merges import extent
from normkit._gpu.kernels.precision import exact
from normkit._gpu.kernels.tiles import Size, kernel, rounded
from normkit._gpu.tracing import traced

_running_average, _with_part = traced(running_average), traced(with_part)


@triton.jit
def _blend(running: tl.tensor, new: tl.tensor, momentum: tl.float64, present: tl.tensor) -> None:
    old = tl.load(running, present).to(tl.float64)
    tl.store(running, rounded(_running_average(old, new, exact(momentum)), running), present)


@kernel
def track(
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    lengths: tl.tensor,
    sizes: Groups,
    correction: Size,
    momentum: tl.float64,
    BAND: tl.constexpr,
) -> None:
    """Moves the running mean and variance towards the average of the pools' statistics.

    The average is over the pools whose count is above 1. Each variance is first multiplied by
    count / (count − correction).
    """
    groups, _, positions, pool, pools = sizes
    c = tl.program_id(0).to(tl.int64) * BAND + tl.arange(0, BAND)
    means = tl.full((BAND,), 0.0, tl.float64)
    variances, used = means, means
    slot = statistics + c * 2
    for index in range(pools):
        count = (
            tl.full((BAND,), 1.0, tl.float64) * extent(lengths, index, positions, pools > 0) * pool
        )
        is_used = (c < groups) & (count > 1)
        means += tl.load(slot, is_used, 0.0)
        variances += tl.load(slot + 1, is_used, 0.0) * (count / tl.maximum(count - correction, 1.0))
        used += is_used.to(tl.float64)
        slot += groups * 2
    _blend(running_mean + c, means / tl.maximum(used, 1.0), momentum, used > 0)
    _blend(running_var + c, variances / tl.maximum(used, 1.0), momentum, used > 0)


@kernel
def join(
    statistics: tl.tensor,
    parts: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    groups: Size,
    ranks: Size,
    momentum: tl.float64,
    BAND: tl.constexpr,
) -> None:
    """Joins the ranks' statistics, one rank after another, and updates the running statistics.

    Each part is a mean and a variance for each group, and then their count. So is the result.
    """
    group = tl.program_id(0).to(tl.int64) * BAND + tl.arange(0, BAND)
    present, part = group < groups, parts
    count = tl.full((), 0.0, tl.float64)
    mean = tl.full((BAND,), 0.0, tl.float64)
    variance = mean
    for _ in range(ranks):
        own = tl.load(part + groups * 2)
        count += own
        share = own / tl.maximum(count, 1.0)
        part_mean = tl.load(part + group * 2, present, 0.0)
        part_variance = tl.load(part + group * 2 + 1, present, 0.0)
        mean, variance = _with_part(mean, variance, part_mean, part_variance, share)
        part += groups * 2 + 1
    tl.store(statistics + group * 2, mean, present)
    tl.store(statistics + group * 2 + 1, variance, present)
    tl.store(statistics + groups * 2, count, tl.program_id(0) == 0)
    if running_mean is not None:
        is_used = present & (tl.full((BAND,), 1.0, tl.float64) * count > 1)
        unbiased = variance * count / tl.maximum(count - 1, 1.0)
        _blend(running_mean + group, mean, momentum, is_used)
        _blend(running_var + group, unbiased, momentum, is_used)
