"""Group and instance norm for groups that fit in registers: a tile is one group, read once."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.activations import activate
from normkit._gpu.kernels.parameters import affine, store_totals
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
    standardize,
    store,
)


@triton.jit
def _find(groups: Size, group_size: Size, positions: Size, T: tl.constexpr) -> Any:
    """The tile, its statistics' offset, and its channels, their cells and their mask."""
    index = program_index(T)
    sample, first, channels = index // groups, index % groups * group_size, groups * group_size
    zero = index * 0
    if T.planar:
        base = index * group_size * positions
        tile = place(base, zero, group_size, zero, positions, positions, T)
    else:
        base = sample * channels * positions + first
        tile = place(base, zero, positions, zero, group_size, channels, T)
    c = channels_from(first, T)
    cell = (sample * channels + c).to(tl.int64)
    return tile, index.to(tl.int64) * 2, c, cell, c < first + group_size


@kernel
def forward(
    y: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    eps: tl.float64,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tile, slot, c, cell, has_c = _find(groups, group_size, positions, T)
    values, valid, count = load(x, tile, T), tile[1], group_size * positions
    center = _total(values) / count
    # The first mean is only as good as float32 sums of large values. This is what it missed.
    offset = _total(tl.where(valid, values - center, 0.0)).to(tl.float64) / count
    deviation = tl.where(valid, values - center - narrow(offset, T), 0.0)
    mean, variance = center + offset, _total(deviation * deviation).to(tl.float64) / count
    tl.store(statistics + slot, mean)
    tl.store(statistics + slot + 1, variance)
    factor, addend = affine(weight, bias, scale, shift, c, cell, has_c, T)
    z = standardize(values, mean, 1 / tl.sqrt(variance + exact(eps)), T) * factor + addend
    store(y, tile, activate(z, ACTIVATION)[0], T)


@kernel
def backward(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    totals: tl.tensor,
    dscale: tl.tensor,
    dshift: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    eps: tl.float64,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tile, slot, c, cell, has_c = _find(groups, group_size, positions, T)
    mean = tl.load(statistics + slot)
    inverse_std = 1 / tl.sqrt(tl.load(statistics + slot + 1) + exact(eps))
    factor, addend = affine(weight, bias, scale, shift, c, cell, has_c, T)
    standard = tl.where(tile[1], standardize(load(x, tile, T), mean, inverse_std, T), 0.0)
    g = load(dy, tile, T) * activate(standard * factor + addend, ACTIVATION)[1]
    sums, products = channel_sums(g, T), channel_sums(g * standard, T)
    store_totals(totals, dscale, dshift, weight, bias, scale, sums, products, c, cell, has_c, T)
    if dx is not None:
        g *= factor
        count = group_size * positions
        p, q = _total(g * standard) / count, _total(g) / count
        # For a single value, a fused multiply-add would leave a rounding error in place of zero.
        centered = tl.where(count == 1, standard, g - (p * standard + q))
        store(dx, tile, narrow(inverse_std, T) * centered, T)


@triton.jit
def _total(values: tl.tensor) -> Any:
    return tl.sum(tl.sum(values, 1))
