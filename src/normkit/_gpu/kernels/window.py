"""Computes local response norm. A program loads a tile once and takes neighbours from it.

It writes the tile less a halo of channels and a margin of positions. Where a window is too wide
for a tile, neighbours come from the cache instead, and backward keeps its cross terms in `terms`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from normkit._gpu.kernels.arguments import Blocks
from normkit._gpu.kernels.precision import exact, narrow
from normkit._gpu.kernels.rescaling import any_of
from normkit._gpu.kernels.tiles import (
    Size,
    Tile,
    channels_from,
    kernel,
    load,
    locate,
    place,
    rounded,
    store,
)


class Mode(NamedTuple):
    """The choices that a variant is compiled for."""

    halo: int  # This many channels on each side of a tile are only read.
    margin: int  # This many positions on each side of a tile are only read.
    on_chip: bool  # If this is true, neighbours come from the tile, and not from memory.
    power: str  # `Window.power` gives this class of beta.


class Reach(NamedTuple):
    """The number of channels that a window takes on each side."""

    before: Size
    after: Size


class Constants(NamedTuple):
    """The numbers in (k + scale · squares)^−beta, as float64."""

    k: tl.tensor
    scale: tl.tensor
    beta: tl.tensor


class Place(NamedTuple):
    """The place of a tile in the tensor."""

    c: tl.tensor
    channels: Size
    positions: Size
    origin: tl.tensor  # A planar tile's first row starts at this offset.


@triton.jit
def _find(cut: Blocks, T: tl.constexpr, MODE: tl.constexpr) -> tl.tuple:
    """Returns the tile to read, the part of it to write, and its place."""
    HALO: tl.constexpr = MODE.halo
    MARGIN: tl.constexpr = MODE.margin
    channels, positions, bands, tiles = cut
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
    written = Tile(
        tile.offsets, tile.valid & owned, tile.touched, tile.whole & owned, tile.is_ragged
    )
    return tile, written, Place(channels_from(first, T), channels, positions, origin)


@triton.jit
def _shifted(values: tl.tensor, shift: tl.tensor, site: Place, T: tl.constexpr) -> tl.tensor:
    """Returns each element's neighbour `shift` channels on, or zero past the tile's channels.

    With skew, a value in the margins may get one from the other end of the row. It is not written.
    """
    r, j = tl.arange(0, T.rows)[:, None], tl.arange(0, T.columns)[None, :]
    if T.skewed:
        start = site.origin + r * site.positions
        skew, other_skew = start & (T.vector - 1), (start + shift * site.positions) & (T.vector - 1)
        j = j + (other_skew - skew).to(tl.int32)
    if T.planar:
        r += shift
        inside = (r >= 0) & (r < T.rows)
    else:
        j += shift
        inside = (j >= 0) & (j < T.columns)
    # Each side wraps on its own, so a thread's elements share most of this arithmetic.
    index = (r & (T.rows - 1)) * T.columns + (j & (T.columns - 1))
    index = tl.reshape(index, (T.rows * T.columns,))
    neighbours = tl.gather(tl.reshape(values, (T.rows * T.columns,)), index, 0)
    return tl.where(inside, tl.reshape(neighbours, (T.rows, T.columns)), 0.0)


@triton.jit
def _window_sums(
    values: tl.tensor,
    array: tl.tensor,
    tile: Tile,
    site: Place,
    reach: Reach,
    SQUARED: tl.constexpr,
    T: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    """Sums each element's window afresh, so a NaN stays local. `values` is the tile of `array`."""
    own, channels, positions, _ = site
    before, after = reach
    total = values * values if SQUARED else values
    for step in range(before + after):
        shift = step - before + tl.where(step >= before, 1, 0)
        if MODE.on_chip:
            neighbour = _shifted(values, shift, site, T)
        else:
            c = own + shift
            distance = shift.to(tile.offsets.dtype) * (positions if T.planar else 1)
            present = tile.valid & (c >= 0) & (c < channels)
            neighbour = narrow(tl.load(array + tile.offsets + distance, present, 0.0), T)
        total += neighbour * neighbour if SQUARED else neighbour
    return total


@triton.jit
def _damping(
    squares: tl.tensor, numbers: Constants, T: tl.constexpr, MODE: tl.constexpr
) -> tl.tuple:
    """Returns base^−beta and 1 / base."""
    k, scale, beta = numbers
    base = narrow(k, T) + narrow(scale, T) * squares
    if MODE.power == "general":
        damping = tl.where(beta == 0, 1.0, tl.exp2(tl.log2(base) * -narrow(beta, T)))
    elif MODE.power == "one":
        damping = 1 / base
    else:
        damping = 1 / tl.sqrt(base)
        if MODE.power == "three_quarters":
            damping *= tl.sqrt(damping)
    return damping, 1 / base


@triton.jit
def _row_of(values: tl.tensor, row: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns one row of a tile of integers or booleans."""
    whole = tl.broadcast_to(values, (T.rows, T.columns))
    return tl.sum(tl.where(tl.arange(0, T.rows)[:, None] == row, whole, 0), 0)


@triton.jit
def _exact_damping(
    x: tl.tensor, c: tl.tensor, present: tl.tensor, sizes: tl.tuple, numbers: Constants
) -> tl.tuple:
    """Returns base^−beta and base in float64, for the elements that `x` points to."""
    channels, step, before, after = sizes
    k, scale, beta = numbers
    squares = tl.full(x.shape, 0.0, tl.float64)
    for shift in range(-before, after + 1):
        inside = present & (c + shift >= 0) & (c + shift < channels)
        neighbour = tl.load(x + shift * step, inside, 0.0).to(tl.float32).to(tl.float64)
        squares += neighbour * neighbour
    base = k + scale * squares
    return tl.where(beta == 0, 1.0, tl.exp2(tl.log2(base) * -beta)), base


@triton.jit
def _in_float64(
    result: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    written: Tile,
    site: Place,
    reach: Reach,
    numbers: Constants,
    T: tl.constexpr,
) -> None:
    """Stores y, or with `dy` dx, for a tile with values that are too large for float32 arithmetic.

    It takes one row at a time, so that it needs no more registers than the usual way.
    """
    own, channels, positions, _origin = site
    step = (positions if T.planar else positions * 0 + 1).to(tl.int64)
    before, after = reach
    sizes = channels, step, before, after
    _k, scale, beta = numbers
    rows = tl.where(written.valid, tl.arange(0, T.rows)[:, None] + 1, 0)
    for row in range(tl.max(rows)):
        offsets, c = _row_of(written.offsets, row, T), _row_of(own, row, T)
        present = _row_of(written.valid.to(tl.int32), row, T) != 0
        values = tl.load(x + offsets, present, 0.0).to(tl.float32).to(tl.float64)
        if dy is None:
            found = values * _exact_damping(x + offsets, c, present, sizes, numbers)[0]
        else:
            found = tl.full(values.shape, 0.0, tl.float64)
            for shift in range(-after, before + 1):
                inside = present & (c + shift >= 0) & (c + shift < channels)
                there = offsets + shift * step
                damping, base = _exact_damping(x + there, c + shift, inside, sizes, numbers)
                direct = tl.load(dy + there, inside, 0.0).to(tl.float32) * damping
                cross = direct * tl.load(x + there, inside, 0.0).to(tl.float32) / base
                found += tl.where(shift == 0, direct, 0.0)
                found -= tl.where(inside, 2 * scale * beta * values * cross, 0.0)
        tl.store(result + offsets, rounded(found, result), present)


@triton.jit
def _exceeds(
    squares: tl.tensor, scale: tl.tensor, largest_base: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    return any_of(narrow(exact(scale), T) * squares > narrow(exact(largest_base), T))


@kernel
def forward(
    y: tl.tensor,
    x: tl.tensor,
    cut: Blocks,
    reach: Reach,
    k: tl.float64,
    scale: tl.float64,
    beta: tl.float64,
    largest_base: tl.float64,
    T: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """Computes y = x · base^−beta, where base = k + scale · Σ x² over the window."""
    tile, written, site = _find(cut, T, MODE)
    numbers = Constants(exact(k), exact(scale), exact(beta))
    values = load(x, tile, T)
    squares = _window_sums(values, x, tile, site, reach, True, T, MODE)
    if not T.double and _exceeds(squares, scale, largest_base, T):
        _in_float64(y, None, x, written, site, reach, numbers, T)
    else:
        store(y, written, values * _damping(squares, numbers, T, MODE)[0], T)


@kernel
def backward(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    terms: tl.tensor,
    cut: Blocks,
    reach: Reach,
    k: tl.float64,
    scale: tl.float64,
    beta: tl.float64,
    largest_base: tl.float64,
    T: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """Computes dx = dy · damping − 2 · scale · beta · x · Σ cross.

    Here damping = base^−beta and cross = dy · damping · x / base. The sum is over the channels
    whose windows hold this one. Without `dx`, the kernel only writes the cross terms, for a second
    launch to sum.
    """
    tile, written, site = _find(cut, T, MODE)
    numbers = Constants(exact(k), exact(scale), exact(beta))
    values, upstream = load(x, tile, T), load(dy, tile, T)
    squares = _window_sums(values, x, tile, site, reach, True, T, MODE)
    damping, reciprocal_base = _damping(squares, numbers, T, MODE)
    cross = tl.where(tile.valid, upstream * damping * values * reciprocal_base, 0.0)
    if dx is None:
        store(terms, written, cross, T)
    elif not T.double and _exceeds(squares, scale, largest_base, T):
        _in_float64(dx, dy, x, written, site, reach, numbers, T)
    else:
        mirror = Reach(reach.after, reach.before)
        mirrored = _window_sums(cross, terms, tile, site, mirror, False, T, MODE)
        rate = narrow(2 * numbers.scale * numbers.beta, T)
        store(dx, written, upstream * damping - rate * values * mirrored, T)
