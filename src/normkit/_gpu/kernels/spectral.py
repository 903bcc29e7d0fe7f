"""Scales a weight for spectral norm.

Channels are the rows, and `dy` is None in the forward pass.
"""

from __future__ import annotations

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import exponent_of, narrow, promoted
from normkit._gpu.kernels.rescaling import (
    is_out_of_range,
    shift_for,
    shift_for_peak,
    unit_of,
)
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
) -> tl.tuple:
    """Returns this program's tile, and the outer product of u and v over it."""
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
    """Computes a tile's share of sigma = Σ x · outer, or with `dy` of dot = Σ dy · x."""
    tile, factor = _find(u, v, channels, positions, bands, tiles, T)
    if dy is not None:
        factor = load(dy, tile, T)
    values = load(x, tile, T)
    total, shift = tl.sum(tl.sum(factor * values, 1)), tl.full((), 0, tl.int32)
    if not T.double:  # noqa: SIM102 (the first is decided when compiling)
        if is_out_of_range(tl.abs(total), 0.0):
            shift = shift_for_peak(tl.max(tl.abs(values)), T)
            total = tl.sum(tl.sum(factor * (values * unit_of(shift, T)), 1))
    tl.store(partials + tl.program_id(0), promoted(total, -shift, T))


@kernel
def merge(
    partials: tl.tensor, statistics: tl.tensor, dot: tl.tensor, count: Size, BLOCK: tl.constexpr
) -> None:
    """Adds up the tiles' shares: to sigma in `statistics`, or to `dot`."""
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
    """Computes y = x / sigma, and dx = (dy − dot / sigma · outer) / sigma, for outer = u vᵀ.

    Where sigma is zero, x and dy pass through.
    """
    tile, outer = _find(u, v, channels, positions, bands, tiles, T)
    sigma = tl.load(statistics)
    divisor = tl.where(sigma == 0, 1.0, sigma)
    unit = unit_of(shift_for(exponent_of(divisor), T), T)
    scale = 1 / (divisor * unit)
    if dy is None:
        store(y, tile, load(x, tile, T) * unit * narrow(scale, T), T)
    else:
        outer_coefficient = narrow(tl.where(sigma == 0, 0.0, tl.load(dot) * scale / divisor), T)
        store(
            dx, tile, (load(dy, tile, T) * narrow(scale, T) - outer_coefficient * outer) * unit, T
        )
