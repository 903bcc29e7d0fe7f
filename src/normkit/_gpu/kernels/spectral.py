"""Spectral norm's scaling. Channels are the matrix's rows. `dy` is None in the forward pass."""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import narrow
from normkit._gpu.kernels.tiles import (
    Size,
    band_channels,
    band_tile,
    kernel,
    load,
    locate,
    positions_from,
    store,
)


@triton.jit
def _find(
    u: tl.tensor,
    v: tl.tensor,
    channels: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    T: tl.constexpr,
) -> Any:
    """This program's tile, and the outer product of u and v over it."""
    sample, band, index = locate(bands, tiles, T)
    c = band_channels(band, T)
    position = positions_from(index * (T.columns if T.planar else T.rows), T)
    right = narrow(tl.load(v + sample * positions + position, position < positions, 0.0), T)
    tile = band_tile(sample, band, index, channels, positions, T)
    return tile, narrow(tl.load(u + c, c < channels, 0.0), T) * right


@kernel
def reduce(
    dy: tl.tensor,
    x: tl.tensor,
    u: tl.tensor,
    v: tl.tensor,
    partials: tl.tensor,
    channels: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    T: tl.constexpr,
) -> None:
    tile, factor = _find(u, v, channels, positions, bands, tiles, T)
    if dy is not None:
        factor = load(dy, tile, T)
    tl.store(partials + tl.program_id(0), tl.sum(tl.sum(factor * load(x, tile, T), 1)))


@kernel
def merge(
    partials: tl.tensor, statistics: tl.tensor, dot: tl.tensor, count: Size, BLOCK: tl.constexpr
) -> None:
    sums = tl.full((BLOCK,), 0.0, tl.float64)
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)
        sums += tl.load(partials + i, i < count, 0.0)
    if dot is None:
        tl.store(statistics, tl.sum(sums))
    else:
        tl.store(dot, tl.sum(sums))


@kernel
def apply(
    y: tl.tensor,
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    u: tl.tensor,
    v: tl.tensor,
    statistics: tl.tensor,
    dot: tl.tensor,
    channels: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    T: tl.constexpr,
) -> None:
    tile, outer = _find(u, v, channels, positions, bands, tiles, T)
    sigma = tl.load(statistics)
    scale = 1 / tl.where(sigma == 0, 1.0, sigma)
    if dy is None:
        store(y, tile, load(x, tile, T) * narrow(scale, T), T)
    else:
        pull = narrow(tl.where(sigma == 0, 0.0, tl.load(dot) * scale * scale), T)
        store(dx, tile, load(dy, tile, T) * narrow(scale, T) - pull * outer, T)
