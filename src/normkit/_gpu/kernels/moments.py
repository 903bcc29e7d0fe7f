"""Group norm for groups that do not fit on chip: reduce pieces, merge them, then apply.

`partials` is (batch, channels, pieces, values), so one group's partials are adjacent.
`statistics` holds (mean, 1 / std) per group, and `totals` each sample's (dbias, dweight).
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.activations import activate
from normkit._gpu.kernels.tiles import (
    Size,
    band_channels,
    band_tile,
    channel_peaks,
    channel_sums,
    exact,
    kernel,
    load,
    locate,
    narrow,
    rounded,
    store,
    zeros,
)


@kernel
def reduce(
    x: tl.tensor,
    partials: tl.tensor,
    channels: Size,
    positions: Size,
    bands: Size,
    pieces: Size,
    steps: Size,
    T: tl.constexpr,
) -> None:
    """Count, mean and squared deviations, summed around the mean of the piece's first tile."""
    sample, band, piece = locate(bands, pieces, T)
    tile = band_tile(sample, band, piece * steps, channels, positions, T)
    values, valid = load(x, tile, T), tile[1]
    counts = narrow(valid, T)
    count = channel_sums(counts, T)
    # Starting from one of the values makes a constant channel come out exact.
    center = tl.where(count > 0, channel_peaks(tl.where(valid, values, -float("inf")), T), 0.0)
    center += channel_sums(tl.where(valid, values - center, 0.0), T) / tl.maximum(count, 1.0)
    sums = tl.where(valid, values - center, 0.0)
    squares = sums * sums
    for step in range(1, steps):
        later = band_tile(sample, band, piece * steps + step, channels, positions, T)
        deviation = tl.where(later[1], load(x, later, T) - center, 0.0)
        counts += narrow(later[1], T)
        sums += deviation
        squares += deviation * deviation
    total_count = channel_sums(counts, T).to(tl.float64)
    offset = channel_sums(sums, T).to(tl.float64) / tl.maximum(total_count, 1.0)
    spread = channel_sums(squares, T).to(tl.float64) - total_count * offset * offset
    c = band_channels(band, T)
    slot = partials + ((sample * channels + c) * pieces + piece).to(tl.int64) * 3
    tl.store(slot, total_count, c < channels)
    tl.store(slot + 1, center.to(tl.float64) + offset, c < channels)
    tl.store(slot + 2, spread, c < channels)


@kernel
def merge(
    partials: tl.tensor,
    statistics: tl.tensor,
    group_size: Size,
    pieces: Size,
    eps: tl.float64,
    BLOCK: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64)
    length = group_size.to(tl.int64) * pieces
    first = partials + group * length * 3
    anchor = tl.load(first + 1)
    counts = tl.full((BLOCK,), 0.0, tl.float64)
    offsets = counts
    squares = counts
    for start in range(0, length, BLOCK):
        i = start + tl.arange(0, BLOCK)
        count = tl.load(first + i * 3, i < length, 0.0)
        distance = tl.load(first + i * 3 + 1, i < length, 0.0) - anchor
        counts += count
        offsets += count * distance
        squares += tl.load(first + i * 3 + 2, i < length, 0.0) + count * distance * distance
    offset = tl.sum(offsets) / tl.sum(counts)
    variance = tl.sum(squares) / tl.sum(counts) - offset * offset
    tl.store(statistics + group * 2, anchor + offset)
    tl.store(statistics + group * 2 + 1, 1 / tl.sqrt(variance + exact(eps)))


@triton.jit
def _coefficients(
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    sample: tl.tensor,
    c: tl.tensor,
    groups: Size,
    group_size: Size,
    T: tl.constexpr,
) -> Any:
    """Make (x - center) * a + b the normalized value. b takes up the rounding of the center."""
    c = tl.minimum(c, groups * group_size - 1)
    group = (sample * groups + c // group_size).to(tl.int64)
    mean = tl.load(statistics + group * 2)
    center = narrow(mean, T)
    a = narrow(tl.load(statistics + group * 2 + 1), T) * narrow(tl.load(weight + c), T)
    return center, a, narrow(tl.load(bias + c), T) - narrow(mean - center, T) * a, group


@kernel
def apply(
    y: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    sample, band, index = locate(bands, tiles, T)
    tile = band_tile(sample, band, index, groups * group_size, positions, T)
    values, c = load(x, tile, T), band_channels(band, T)
    center, a, b, _ = _coefficients(statistics, weight, bias, sample, c, groups, group_size, T)
    store(y, tile, activate((values - center) * a + b, ACTIVATION)[0], T)


@kernel
def reduce_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    partials: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    pieces: Size,
    steps: Size,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    sample, band, piece = locate(bands, pieces, T)
    c, channels = band_channels(band, T), groups * group_size
    center, a, b, _ = _coefficients(statistics, weight, bias, sample, c, groups, group_size, T)
    sums, products = zeros(T), zeros(T)
    for step in range(steps):
        tile = band_tile(sample, band, piece * steps + step, channels, positions, T)
        deviation = tl.where(tile[1], load(x, tile, T) - center, 0.0)
        g = load(dy, tile, T) * activate(deviation * a + b, ACTIVATION)[1]
        sums += g
        products += g * deviation
    slot = partials + ((sample * channels + c) * pieces + piece).to(tl.int64) * 2
    tl.store(slot, channel_sums(sums, T), c < channels)
    tl.store(slot + 1, channel_sums(products, T), c < channels)


@kernel
def merge_gradient(
    partials: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    totals: tl.tensor,
    slopes: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    pieces: Size,
    T: tl.constexpr,
    BLOCK: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Write the sample's parameter gradients, and p and q of dx = a * g + p * (x - center) + q."""
    group = tl.program_id(0).to(tl.int64)
    mean, inverse_std = tl.load(statistics + group * 2), tl.load(statistics + group * 2 + 1)
    residue = mean - narrow(mean, T)
    total = tl.full((BLOCK // ACROSS,), 0.0, tl.float64)
    correlation = total
    for first in range(0, group_size, BLOCK // ACROSS):
        c = first + tl.arange(0, BLOCK // ACROSS)
        cell = group * group_size + c
        sums = tl.full((BLOCK // ACROSS, ACROSS), 0.0, tl.float64)
        products = sums
        for start in range(0, pieces, ACROSS):
            piece = start + tl.arange(0, ACROSS)[None, :]
            slot = partials + (cell[:, None] * pieces + piece) * 2
            present = (c[:, None] < group_size) & (piece < pieces)
            sums += tl.load(slot, present, 0.0)
            products += tl.load(slot + 1, present, 0.0)
        dbias = tl.sum(sums, 1)
        dweight = (tl.sum(products, 1) - residue * dbias) * inverse_std
        tl.store(totals + cell * 2, dbias, c < group_size)
        tl.store(totals + cell * 2 + 1, dweight, c < group_size)
        scale = narrow(tl.load(weight + group % groups * group_size + c, c < group_size, 0.0), T)
        total += scale * dbias
        correlation += scale * dweight
    factor = -inverse_std / group_size / positions
    p = factor * inverse_std * tl.sum(correlation)
    tl.store(slopes + group * 2, p)
    tl.store(slopes + group * 2 + 1, factor * tl.sum(total) - p * residue)


@kernel
def apply_gradient(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    slopes: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    sample, band, index = locate(bands, tiles, T)
    tile = band_tile(sample, band, index, groups * group_size, positions, T)
    values, upstream, c = load(x, tile, T), load(dy, tile, T), band_channels(band, T)
    center, a, b, group = _coefficients(statistics, weight, bias, sample, c, groups, group_size, T)
    p, q = narrow(tl.load(slopes + group * 2), T), narrow(tl.load(slopes + group * 2 + 1), T)
    g = upstream * activate((values - center) * a + b, ACTIVATION)[1]
    store(dx, tile, a * g + (p * (values - center) + q), T)


@kernel
def sum_parameter_gradients(
    totals: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    channels: Size,
    partial_rows: Size,
    BAND: tl.constexpr,
) -> None:
    c = tl.program_id(0).to(tl.int64) * BAND + tl.arange(0, BAND)
    sums = tl.full((2 * BAND, BAND), 0.0, tl.float64)
    products = sums
    for start in range(0, partial_rows, 2 * BAND):
        row = (start + tl.arange(0, 2 * BAND)[:, None]).to(tl.int64)
        slot = totals + (row * channels + c[None, :]) * 2
        present = (row < partial_rows) & (c[None, :] < channels)
        sums += tl.load(slot, present, 0.0)
        products += tl.load(slot + 1, present, 0.0)
    tl.store(dbias + c, rounded(tl.sum(sums, 0), dbias), c < channels)
    tl.store(dweight + c, rounded(tl.sum(products, 0), dweight), c < channels)
