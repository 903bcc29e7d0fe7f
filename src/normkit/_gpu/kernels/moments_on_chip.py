"""Group norm for groups that fit in registers: each is read once.

A tile is one group. With FLAT, for input without positions, each row is one sample's group.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.activations import activate
from normkit._gpu.kernels.tiles import (
    Size,
    channel_sums,
    channels_from,
    exact,
    kernel,
    load,
    narrow,
    place,
    program_index,
    store,
)


@triton.jit
def _find(
    batch: Size,
    groups: Size,
    group_size: Size,
    positions: Size,
    T: tl.constexpr,
    FLAT: tl.constexpr,
) -> Any:
    """The tile, its statistics' offsets and their mask, and its channels and their mask."""
    index = program_index(T)
    sample, first, channels = index // groups, index % groups * group_size, groups * group_size
    zero = index * 0
    if FLAT:
        tile = place(first, sample * T.rows, batch, zero, group_size, channels, T)
        samples = sample * T.rows + tl.arange(0, T.rows)[:, None]
    else:
        samples = sample + tl.full((1, 1), 0, tl.int32)
        if T.planar:
            tile = place(
                index * group_size * positions, zero, group_size, zero, positions, positions, T
            )
        else:
            base = sample * channels * positions + first
            tile = place(base, zero, positions, zero, group_size, channels, T)
    c = channels_from(first, T)
    slot = (samples * groups + index % groups).to(tl.int64) * 2
    return tile, slot, samples < batch, c, c < first + group_size


@triton.jit
def _group_sums(values: tl.tensor, FLAT: tl.constexpr) -> Any:
    sums = tl.sum(values, 1, keep_dims=True)
    if not FLAT:
        sums = tl.sum(sums, 0, keep_dims=True)
    return sums


@triton.jit
def _standardize(
    values: tl.tensor, mean: tl.tensor, inverse_std: tl.tensor, T: tl.constexpr
) -> Any:
    center = narrow(mean, T)
    return (values - center - narrow(mean - center, T)) * narrow(inverse_std, T)


@kernel
def forward(
    y: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    batch: Size,
    groups: Size,
    group_size: Size,
    positions: Size,
    eps: tl.float64,
    T: tl.constexpr,
    FLAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tile, slot, has_slot, c, has_c = _find(batch, groups, group_size, positions, T, FLAT)
    values, valid, count = load(x, tile, T), tile[1], group_size * positions
    center = _group_sums(values, FLAT) / count
    # The first mean is only as good as float32 sums of large values. This is what it missed.
    offset = (_group_sums(tl.where(valid, values - center, 0.0), FLAT).to(tl.float64)) / count
    deviation = tl.where(valid, values - center - narrow(offset, T), 0.0)
    variance = _group_sums(deviation * deviation, FLAT).to(tl.float64) / count
    mean, inverse_std = center + offset, 1 / tl.sqrt(variance + exact(eps))
    tl.store(statistics + slot, mean, has_slot)
    tl.store(statistics + slot + 1, inverse_std, has_slot)
    scale, shift = (
        narrow(tl.load(weight + c, has_c, 0.0), T),
        narrow(tl.load(bias + c, has_c, 0.0), T),
    )
    z = _standardize(values, mean, inverse_std, T) * scale + shift
    store(y, tile, activate(z, ACTIVATION)[0], T)


@kernel
def backward(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    totals: tl.tensor,
    batch: Size,
    groups: Size,
    group_size: Size,
    positions: Size,
    T: tl.constexpr,
    FLAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tile, slot, has_slot, c, has_c = _find(batch, groups, group_size, positions, T, FLAT)
    mean = tl.load(statistics + slot, has_slot, 0.0)
    inverse_std = tl.load(statistics + slot + 1, has_slot, 0.0)
    scale, shift = (
        narrow(tl.load(weight + c, has_c, 0.0), T),
        narrow(tl.load(bias + c, has_c, 0.0), T),
    )
    standard = tl.where(tile[1], _standardize(load(x, tile, T), mean, inverse_std, T), 0.0)
    g = load(dy, tile, T) * activate(standard * scale + shift, ACTIVATION)[1]
    total = totals + (program_index(T) // groups * groups * group_size + c).to(tl.int64) * 2
    tl.store(total, channel_sums(g, T), has_c)
    tl.store(total + 1, channel_sums(g * standard, T), has_c)
    if dx is not None:
        g *= scale
        count = group_size * positions
        p, q = _group_sums(g * standard, FLAT) / count, _group_sums(g, FLAT) / count
        # For a single value, a fused multiply-add would leave a rounding error in place of zero.
        centered = tl.where(count == 1, standard, g - (p * standard + q))
        store(dx, tile, narrow(inverse_std, T) * centered, T)
