"""Group and instance norm for groups that fit in registers: a tile is one group, read once."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import divided, halves, inverse_std_of, joined
from normkit._gpu.kernels.tiles import (
    Size,
    channel_sums,
    channels_from,
    kernel,
    load,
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
    arrays: tl.tuple,
    number: tl.float64,
    groups: Size,
    group_size: Size,
    positions: Size,
    eps: tl.float64,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    tile, slot, c, cell, has_c = _find(groups, group_size, positions, T)
    values, valid, count = load(x, tile, T), tile[1], group_size * positions
    center = divided(_total(values), count, T)
    # The first mean is only as good as float32 sums of large values. This is what it missed.
    mean = center, divided(_total(tl.where(valid, values - center, 0.0)), count, T)
    deviation = tl.where(valid, values - mean[0] - mean[1], 0.0)
    variance = divided(_total(deviation * deviation), count, T)
    tl.store(statistics + slot, joined(mean))
    tl.store(statistics + slot + 1, variance)
    links, site = (arrays, number), (tile, c, cell, has_c)
    factor, addend, _ = CHAIN("coefficients", 0, 0, links, site, T)
    z = standardize(values, mean, inverse_std_of(variance, eps, T)) * factor + addend
    store(y, tile, CHAIN("after", z, 0, links, site, T), T)


@kernel
def backward(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    arrays: tl.tuple,
    number: tl.float64,
    totals: tl.tensor,
    plane: Size,
    groups: Size,
    group_size: Size,
    positions: Size,
    eps: tl.float64,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    tile, slot, c, cell, has_c = _find(groups, group_size, positions, T)
    mean = halves(tl.load(statistics + slot), T)
    inverse_std = inverse_std_of(tl.load(statistics + slot + 1), eps, T)
    links, site = (arrays, number), (tile, c, cell, has_c)
    factor, addend, _ = CHAIN("coefficients", 0, 0, links, site, T)
    standard = tl.where(tile[1], standardize(load(x, tile, T), mean, inverse_std), 0.0)
    found = CHAIN("after_gradient", standard * factor + addend, load(dy, tile, T), links, site, T)
    CHAIN("store_terms", found, tile[1], links, site, T)
    g = found[0]
    sums, products = channel_sums(g, T), channel_sums(g * standard, T)
    places = totals + cell, plane.to(tl.int64)
    CHAIN("store_coefficient_gradients", (sums, products), places, links, site, T)
    if dx is not None:
        g *= factor
        count = group_size * positions
        p, q = _total(g * standard) / count, _total(g) / count
        # For a single value, a fused multiply-add would leave a rounding error in place of zero.
        centered = tl.where(count == 1, standard, g - (p * standard + q))
        store(dx, tile, inverse_std * centered, T)


@triton.jit
def _total(values: tl.tensor) -> Any:
    return tl.sum(tl.sum(values, 1))
