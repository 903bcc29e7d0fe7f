"""The running statistics of instance and batch norm."""

from __future__ import annotations

import triton.language as tl

from normkit._gpu.kernels.moments import extent
from normkit._gpu.kernels.tiles import Size, exact, kernel, rounded


@kernel
def adopt(
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    groups: Size,
    pools: Size,
    BAND: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BAND + tl.arange(0, BAND)
    present, c = index < pools.to(tl.int64) * groups, index % groups
    tl.store(statistics + index * 2, tl.load(running_mean + c).to(tl.float64), present)
    tl.store(statistics + index * 2 + 1, tl.load(running_var + c).to(tl.float64), present)


@kernel
def track(
    statistics: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    lengths: tl.tensor,
    groups: Size,
    pools: Size,
    pool: Size,
    positions: Size,
    correction: Size,
    momentum: tl.float64,
    BAND: tl.constexpr,
) -> None:
    """Move them towards the average of the pools that have two values or more."""
    c = tl.program_id(0).to(tl.int64) * BAND + tl.arange(0, BAND)
    means = tl.full((BAND,), 0.0, tl.float64)
    variances, used = means, means
    slot = statistics + c * 2
    for index in range(pools):
        count = (
            tl.full((BAND,), 1.0, tl.float64) * extent(lengths, index, positions, pools > 0) * pool
        )
        counts = (c < groups) & (count > 1)
        means += tl.load(slot, counts, 0.0)
        variances += tl.load(slot + 1, counts, 0.0) * (count / tl.maximum(count - correction, 1.0))
        used += counts.to(tl.float64)
        slot += groups * 2
    old, new = 1 - exact(momentum), exact(momentum) / tl.maximum(used, 1.0)
    means = old * tl.load(running_mean + c, used > 0).to(tl.float64) + new * means
    variances = old * tl.load(running_var + c, used > 0).to(tl.float64) + new * variances
    tl.store(running_mean + c, rounded(means, running_mean), used > 0)
    tl.store(running_var + c, rounded(variances, running_var), used > 0)
