"""Group, instance and batch norm in two launches: reduce pieces, then merge them and apply.

A pool is `pool` samples that share statistics. `partials` is (pools, channels, pool, pieces,
values), so one group's partials are adjacent. `statistics` holds (mean, var) per pool and group.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.merges import BLOCK, clear, extent, merge_moments, merge_slopes, share_out
from normkit._gpu.kernels.precision import demoted, divided, halves, inverse_std_of, moved, narrow
from normkit._gpu.kernels.tiles import (
    Size,
    band_channels,
    band_tile,
    channel_peaks,
    channel_sums,
    kernel,
    load,
    locate,
    store,
    zeros,
)


@triton.jit
def _unpadded(
    tile: tl.tuple,
    lengths: tl.tensor,
    sample: tl.tensor,
    c: tl.tensor,
    channels: Size,
    positions: Size,
    T: tl.constexpr,
) -> Any:
    """The mask of the tile's elements that come before the padding."""
    valid = tile[1]
    if lengths is not None:
        length = extent(lengths, sample, positions, sample >= 0).to(tile[0].dtype)
        offset = tile[0] - sample * channels * positions
        valid &= offset < (c * positions + length if T.planar else length * channels)
    return valid


@triton.jit
def _partial(
    sample: tl.tensor, c: tl.tensor, piece: tl.tensor, channels: Size, pieces: Size, pool: Size
) -> Any:
    return (((sample // pool * channels + c) * pool + sample % pool) * pieces + piece).to(tl.int64)


@kernel
def reduce(
    x: tl.tensor,
    arrays: tl.tuple,
    number: tl.float64,
    lengths: tl.tensor,
    partials: tl.tensor,
    tickets: tl.tensor,
    channels: Size,
    positions: Size,
    bands: Size,
    pieces: Size,
    steps: Size,
    pool: Size,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    """Count, mean and squared deviations, summed around the mean of the piece's first tile."""
    clear(tickets)
    sample, band, piece = locate(bands, pieces, T)
    c = band_channels(band, T)
    tile = band_tile(sample, band, piece * steps, channels, positions, T)
    values, valid = load(x, tile, T), _unpadded(tile, lengths, sample, c, channels, positions, T)
    counts = narrow(valid, T)
    count = channel_sums(counts, T)
    # Starting from one of the values makes a constant channel come out exact.
    center = tl.where(count > 0, channel_peaks(tl.where(valid, values, -float("inf")), T), 0.0)
    center += channel_sums(tl.where(valid, values - center, 0.0), T) / tl.maximum(count, 1.0)
    sums = tl.where(valid, values - center, 0.0)
    squares = sums * sums
    for step in range(1, steps):
        later = band_tile(sample, band, piece * steps + step, channels, positions, T)
        within = _unpadded(later, lengths, sample, c, channels, positions, T)
        deviation = tl.where(within, load(x, later, T) - center, 0.0)
        counts += narrow(within, T)
        sums += deviation
        squares += deviation * deviation
    count, total = channel_sums(counts, T), channel_sums(sums, T)
    offset = divided(total, tl.maximum(count, 1.0), T)
    site = tile, c, sample * channels + c, c < channels
    mean = moved((center, offset), CHAIN("coefficients", 0, 0, (arrays, number), site, T)[2])
    slot = partials + _partial(sample, c, piece, channels, pieces, pool) * 4
    tl.store(slot, count, c < channels)
    tl.store(slot + 1, mean[0], c < channels)
    tl.store(slot + 2, mean[1], c < channels)
    tl.store(slot + 3, channel_sums(squares, T) - total * offset, c < channels)


@triton.jit
def _group(sample: tl.tensor, c: tl.tensor, groups: Size, group_size: Size, pool: Size) -> Any:
    """Among those of all pools."""
    return (sample // pool * groups + tl.minimum(c // group_size, groups - 1)).to(tl.int64)


@triton.jit
def _coefficients(
    mean: tl.tensor, variance: tl.tensor, terms: tl.tuple, eps: tl.float64, T: tl.constexpr
) -> Any:
    """Make (x - center) * a + b the normalized value. b takes up the rounding of the center."""
    center, residue = moved(halves(mean, T), -terms[2])
    inverse_std = inverse_std_of(variance, eps, T)
    a = inverse_std * terms[0]
    return center, a, terms[1] - residue * a, inverse_std, residue


@kernel
def apply(
    y: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    arrays: tl.tuple,
    number: tl.float64,
    lengths: tl.tensor,
    partials: tl.tensor,
    tickets: tl.tensor,
    running: tl.tuple,
    groups: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    runs: Size,
    run: Size,
    pool: Size,
    pools: Size,
    pooled_pieces: Size,
    share: Size,
    eps: tl.float64,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    """A program takes `run` tiles. With `running` statistics, it keeps them for backward."""
    if tickets is not None:
        given = partials, statistics, group_size, pooled_pieces
        share_out(tickets, pools * groups, share, given, None, merge_moments, T, CHAIN, BLOCK)
    sample, band, index = locate(bands, runs, T)
    c, channels = band_channels(band, T), groups * group_size
    links, cell, has_c = (arrays, number), sample * channels + c, c < channels
    group = _group(sample, c, groups, group_size, pool)
    if running is None:
        mean, variance = tl.load(statistics + group * 2), tl.load(statistics + group * 2 + 1)
    else:
        mean = narrow(tl.load(running[0] + c, has_c, 0.0), T)
        variance = narrow(tl.load(running[1] + c, has_c, 1.0), T)
        if index + sample % pool == 0:
            tl.store(statistics + group * 2, mean, has_c)
            tl.store(statistics + group * 2 + 1, variance, has_c)
    terms = CHAIN("coefficients", 0, 0, links, (c, c, cell, has_c), T)
    center, a, b, _, _ = _coefficients(mean, variance, terms, eps, T)
    for step in range(run):
        tile = band_tile(sample, band, index * run + step, channels, positions, T)
        z = (load(x, tile, T) - center) * a + b
        result = CHAIN("after", z, 0, links, (tile, c, cell, has_c), T)
        if lengths is not None:
            valid = _unpadded(tile, lengths, sample, c, channels, positions, T)
            result = tl.where(valid, result, 0.0)
        store(y, tile, result, T)


@kernel
def reduce_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    arrays: tl.tuple,
    number: tl.float64,
    lengths: tl.tensor,
    partials: tl.tensor,
    tickets: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    pieces: Size,
    steps: Size,
    pool: Size,
    eps: tl.float64,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    clear(tickets)
    sample, band, piece = locate(bands, pieces, T)
    c, channels = band_channels(band, T), groups * group_size
    links, cell = (arrays, number), sample * channels + c
    terms = CHAIN("coefficients", 0, 0, links, (c, c, cell, c < channels), T)
    group = _group(sample, c, groups, group_size, pool)
    mean, variance = tl.load(statistics + group * 2), tl.load(statistics + group * 2 + 1)
    center, a, b, _, _ = _coefficients(mean, variance, terms, eps, T)
    sums, products = zeros(T), zeros(T)
    for step in range(steps):
        tile = band_tile(sample, band, piece * steps + step, channels, positions, T)
        valid = _unpadded(tile, lengths, sample, c, channels, positions, T)
        deviation = tl.where(valid, load(x, tile, T) - center, 0.0)
        site = tile, c, cell, c < channels
        found = CHAIN("after_gradient", deviation * a + b, load(dy, tile, T), links, site, T)
        CHAIN("store_terms", found, valid, links, site, T)
        g = found[0]
        if lengths is not None:
            g = tl.where(valid, g, 0.0)
        sums += g
        products += g * deviation
    slot = partials + _partial(sample, c, piece, channels, pieces, pool) * 2
    tl.store(slot, channel_sums(sums, T), c < channels)
    tl.store(slot + 1, channel_sums(products, T), c < channels)


@kernel
def apply_gradient(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    arrays: tl.tuple,
    number: tl.float64,
    lengths: tl.tensor,
    partials: tl.tensor,
    tickets: tl.tensor,
    totals: tl.tensor,
    slopes: tl.tensor,
    drifts: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    runs: Size,
    run: Size,
    pool: Size,
    pools: Size,
    pooled_pieces: Size,
    share: Size,
    plane: Size,
    eps: tl.float64,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
    FROZEN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    links = arrays, number
    if tickets is not None:
        sizes = groups, group_size, pooled_pieces, plane, positions, pool
        given = partials, statistics, totals, slopes, links, sizes, eps
        share_out(tickets, pools * groups, share, given, lengths, merge_slopes, T, CHAIN, ACROSS)
    sample, band, index = locate(bands, runs, T)
    c, channels = band_channels(band, T), groups * group_size
    cell, group = sample * channels + c, _group(sample, c, groups, group_size, pool)
    terms = CHAIN("coefficients", 0, 0, links, (c, c, cell, c < channels), T)
    mean, variance = tl.load(statistics + group * 2), tl.load(statistics + group * 2 + 1)
    center, a, b, inverse_std, residue = _coefficients(mean, variance, terms, eps, T)
    p = -inverse_std * inverse_std * demoted(tl.load(slopes + group * 2 + 1), T)
    q = -inverse_std * demoted(tl.load(slopes + group * 2), T) - p * residue
    drift = tl.full(a.shape, 0.0, a.dtype)
    for step in range(run):
        tile = band_tile(sample, band, index * run + step, channels, positions, T)
        deviation, site = load(x, tile, T) - center, (tile, c, cell, c < channels)
        result = (
            a * CHAIN("after_gradient", deviation * a + b, load(dy, tile, T), links, site, T)[0]
        )
        if not FROZEN:
            result += p * deviation + q
        if lengths is not None:
            valid = _unpadded(tile, lengths, sample, c, channels, positions, T)
            result = tl.where(valid, result, 0.0)
        store(dx, tile, result, T)
        if drifts is not None:  # What is added to the input has the sum of its gradient.
            drift += channel_sums(tl.where(tile[1], result, 0.0), T)
    if drifts is not None:
        tl.store(drifts + (sample * runs + index).to(tl.int64) * channels + c, drift, c < channels)
