"""Local response norm. A program loads a tile once and takes neighbours from it, on chip.

It writes the tile less HALO channels and MARGIN positions on each side. Where a window is too wide
for a tile, neighbours come from the cache instead, and backward keeps its cross terms in `terms`.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import exact, narrow
from normkit._gpu.kernels.tiles import (
    Size,
    channels_from,
    kernel,
    load,
    locate,
    place,
    store,
)


@triton.jit
def _find(
    channels: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    T: tl.constexpr,
    HALO: tl.constexpr,
    MARGIN: tl.constexpr,
) -> Any:
    """The tile to read, the part of it to write, and what `_window_sums` needs of its place."""
    sample, band, index = locate(bands, tiles, T)
    r, j = tl.arange(0, T.rows)[:, None], tl.arange(0, T.columns)[None, :]
    if T.planar:
        base, first = sample * channels * positions, band * (T.rows - 2 * HALO) - HALO
        column = index * (T.columns - 2 * MARGIN) - MARGIN
        tile = place(base, first, channels, column, positions, positions, T)
        owned = (r >= HALO) & (r < T.rows - HALO) & (j >= MARGIN) & (j < T.columns - MARGIN)
        origin = base + first * positions
    else:
        first = band * (T.columns - 2 * HALO) - HALO
        tile = place(sample, index * T.rows, positions, first, channels, channels, T)
        owned = (j >= HALO) & (j < T.columns - HALO)
        origin = sample
    written = tile[0], tile[1] & owned, tile[2], tile[3] & owned, tile[4]
    return tile, written, (channels_from(first, T), channels, positions, origin)


@triton.jit
def _shifted(values: tl.tensor, shift: tl.tensor, site: tl.tuple, T: tl.constexpr) -> Any:
    """Each element's neighbour `shift` channels on, and zero where the tile ends first."""
    r, j = tl.arange(0, T.rows)[:, None], tl.arange(0, T.columns)[None, :]
    if T.skewed:
        _, _, positions, origin = site
        start = origin + r * positions
        j = j + (((start + shift * positions) & (T.vector - 1)) - (start & (T.vector - 1))).to(
            tl.int32
        )
    if T.planar:
        r += shift
    else:
        j += shift
    inside = (r >= 0) & (r < T.rows) & (j >= 0) & (j < T.columns)
    index = tl.reshape(tl.where(inside, r * T.columns + j, 0), (T.rows * T.columns,))
    neighbours = tl.gather(tl.reshape(values, (T.rows * T.columns,)), index, 0)
    return tl.where(inside, tl.reshape(neighbours, (T.rows, T.columns)), 0.0)


@triton.jit
def _window_sums(
    values: tl.tensor,
    array: tl.tensor,
    tile: tl.tuple,
    site: tl.tuple,
    before: Size,
    after: Size,
    SQUARED: tl.constexpr,
    T: tl.constexpr,
    ON_CHIP: tl.constexpr,
) -> Any:
    """`values` is the tile of `array`. Every window is summed afresh, so a NaN stays local."""
    own, channels, positions, _ = site
    total = values * values if SQUARED else values
    for step in range(before + after):
        shift = step - before + tl.where(step >= before, 1, 0)
        if ON_CHIP:
            neighbour = _shifted(values, shift, site, T)
        else:
            c = own + shift
            distance = shift.to(tile[0].dtype) * (positions if T.planar else 1)
            present = tile[1] & (c >= 0) & (c < channels)
            neighbour = narrow(tl.load(array + tile[0] + distance, present, 0.0), T)
        total += neighbour * neighbour if SQUARED else neighbour
    return total


@triton.jit
def _damping(
    squares: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    beta: tl.tensor,
    T: tl.constexpr,
    POWER: tl.constexpr,
) -> Any:
    """base^-beta and 1 / base."""
    base = narrow(exact(k), T) + narrow(exact(scale), T) * squares
    if POWER == "general":
        damping = tl.where(exact(beta) == 0, 1.0, tl.exp2(tl.log2(base) * -narrow(exact(beta), T)))
    elif POWER == "one":
        damping = 1 / base
    else:
        damping = 1 / tl.sqrt(base)
        if POWER == "three_quarters":
            damping *= tl.sqrt(damping)
    return damping, 1 / base


@kernel
def forward(
    y: tl.tensor,
    x: tl.tensor,
    channels: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    before: Size,
    after: Size,
    k: tl.float64,
    scale: tl.float64,
    beta: tl.float64,
    T: tl.constexpr,
    HALO: tl.constexpr,
    MARGIN: tl.constexpr,
    ON_CHIP: tl.constexpr,
    POWER: tl.constexpr,
) -> None:
    tile, written, site = _find(channels, positions, bands, tiles, T, HALO, MARGIN)
    values = load(x, tile, T)
    squares = _window_sums(values, x, tile, site, before, after, True, T, ON_CHIP)
    store(y, written, values * _damping(squares, k, scale, beta, T, POWER)[0], T)


@kernel
def backward(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    terms: tl.tensor,
    channels: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    before: Size,
    after: Size,
    k: tl.float64,
    scale: tl.float64,
    beta: tl.float64,
    T: tl.constexpr,
    HALO: tl.constexpr,
    MARGIN: tl.constexpr,
    ON_CHIP: tl.constexpr,
    POWER: tl.constexpr,
) -> None:
    """With no `dx`, only write the cross terms, for a second launch to sum."""
    tile, written, site = _find(channels, positions, bands, tiles, T, HALO, MARGIN)
    values, upstream = load(x, tile, T), load(dy, tile, T)
    squares = _window_sums(values, x, tile, site, before, after, True, T, ON_CHIP)
    damping, inverse = _damping(squares, k, scale, beta, T, POWER)
    cross = tl.where(tile[1], upstream * damping * values * inverse, 0.0)
    if dx is None:
        store(terms, written, cross, T)
    else:
        mirrored = _window_sums(cross, terms, tile, site, after, before, False, T, ON_CHIP)
        rate = narrow(2 * exact(scale) * exact(beta), T)
        store(dx, written, upstream * damping - rate * values * mirrored, T)
