"""Finds, loads and stores a tile, with vectors whatever the length of its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import narrow

Size: TypeAlias = tl.tensor
"""A size is an integer argument whose value selects no variant, so new shapes compile nothing."""


Kernel: TypeAlias = "triton.JITFunction[Callable[..., None]]"


class Tile(NamedTuple):
    """A tile's offsets and masks. The three masks differ only where rows start between vectors."""

    offsets: tl.tensor
    valid: tl.tensor  # This masks the elements of the matrix.
    touched: tl.tensor  # This masks the vectors that hold any valid element.
    whole: tl.tensor  # This masks the vectors that hold only valid elements.
    is_ragged: tl.tensor  # If this is false, `touched` and `whole` are the same.


class Channels(NamedTuple):
    """The offsets at which the operands of coefficients have their values."""

    c: tl.tensor
    sample_channel: tl.tensor
    has_c: tl.tensor  # This masks both offsets.


class Site(NamedTuple):
    """The offsets of operands of any role. Positions need a tile without skew."""

    tile: Tile
    c: tl.tensor
    sample_channel: tl.tensor
    has_c: tl.tensor
    position: tl.tensor  # This counts through the positions of all samples.
    position_slot: tl.tensor  # This indexes a table of partial sums, (samples, bands, positions).
    has_position: tl.tensor


class Point(NamedTuple):
    """The values that a kernel hands to the formulas of its backward pass."""

    h: tl.tensor
    normalized: tl.tensor
    dy: tl.tensor
    valid: tl.tensor  # This masks the elements that count.


def kernel(function: Callable[..., None]) -> Kernel:
    """Marks a function that is launched, where `triton.jit` marks one that kernels call."""
    return triton.jit(function)


@triton.jit
def program_index(T: tl.constexpr) -> tl.tensor:
    index = tl.program_id(0)
    if T.long:
        index = index.to(tl.int64)
    return index


@triton.jit
def _floor_to_vector(count: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Rounds down to whole vectors. The product also tells the compiler that it may vectorize."""
    return count // T.vector * T.vector


@triton.jit
def place(
    base: tl.tensor,
    row: tl.tensor,
    rows: Size,
    column: tl.tensor,
    width: Size,
    stride: Size,
    T: tl.constexpr,
) -> Tile:
    """Returns the tile that starts at (row, column) of a `rows` by `width` matrix at `base`.

    Columns count from the vector boundary before a row.
    """
    r = row + tl.arange(0, T.rows)[:, None]
    j = _floor_to_vector(column, T) + tl.arange(0, T.columns)[None, :]
    start = base + r * stride
    aligned = _floor_to_vector(start, T)
    has_row = (r >= 0) & (r < rows)
    if T.skewed:
        skew = start - aligned
        end = tl.where(has_row, skew + width, 0)  # This saves each element a third condition.
        valid = (j >= skew) & (j < end)
        touched = (j >= 0) & (j < _floor_to_vector(end + (T.vector - 1), T))
        whole = (j >= _floor_to_vector(skew + (T.vector - 1), T)) & (j < _floor_to_vector(end, T))
    else:
        valid = has_row & (j >= 0) & (j < _floor_to_vector(width, T))
        touched = valid
        whole = valid
    return Tile(aligned + j, valid, touched, whole, stride % T.vector != 0)


@triton.jit
def load(array: tl.tensor, tile: Tile, T: tl.constexpr) -> tl.tensor:
    """Loads a tile in the dtype of arithmetic, with zeros outside the matrix."""
    values = narrow(tl.load(array + tile.offsets, tile.touched, 0.0), T)
    if T.skewed:
        values = tl.where(tile.valid, values, 0.0)
    return values


@triton.jit
def rounded(values: tl.tensor, array: tl.tensor) -> tl.tensor:
    """Rounds values to the array's dtype. A 16-bit result is the float32 result rounded once."""
    if array.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    return values.to(array.dtype.element_ty)


@triton.jit
def store(array: tl.tensor, tile: Tile, values: tl.tensor, T: tl.constexpr) -> None:
    values = rounded(values, array)
    tl.store(array + tile.offsets, values, tile.whole)
    if T.skewed:  # noqa: SIM102 (The outer condition is decided when compiling.)
        if tile.is_ragged:
            tl.store(array + tile.offsets, values, tile.valid & ~tile.whole)


@triton.jit
def store_line(array: tl.tensor, slots: tl.tensor, present: tl.tensor, values: tl.tensor) -> None:
    """Stores one value for each channel, or for each position."""
    tl.store(array + slots, rounded(values, array), present)


@triton.jit
def locate(bands: Size, pieces: Size, T: tl.constexpr) -> tl.tuple:
    """Returns this program's sample, band and piece. Neighbours in memory run together."""
    index = program_index(T)
    if T.planar:
        band, piece = index // pieces % bands, index % pieces
    else:
        band, piece = index % bands, index // bands % pieces
    return index // pieces // bands, band, piece


@triton.jit
def channels_from(first: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns the channel numbers from `first`, shaped to broadcast over the tile."""
    if T.planar:
        numbers = first + tl.arange(0, T.rows)[:, None]
    else:
        numbers = first + tl.arange(0, T.columns)[None, :]
    return numbers


@triton.jit
def band_channels(band: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return channels_from(band * (T.rows if T.planar else T.columns), T)


@triton.jit
def channels_between(
    sample: tl.tensor, first: tl.tensor, end: tl.tensor, channels: Size, T: tl.constexpr
) -> Channels:
    """Returns a tile's channels. Where they are its columns, operands are loaded as vectors too."""
    if not T.planar:  # The compiler must be shown that these counts are whole vectors.
        first, end = _floor_to_vector(first, T), _floor_to_vector(end, T)
        channels = _floor_to_vector(channels, T)
    c = channels_from(first, T)
    return Channels(c, sample * channels + c, c < end)


@triton.jit
def positions_from(first: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns the position numbers from `first`, shaped to broadcast over a tile without skew."""
    if T.planar:
        numbers = first + tl.arange(0, T.columns)[None, :]
    else:
        numbers = first + tl.arange(0, T.rows)[:, None]
    return numbers


@triton.jit
def band_tile(
    sample: tl.tensor,
    band: tl.tensor,
    index: tl.tensor,
    channels: Size,
    positions: Size,
    T: tl.constexpr,
) -> Tile:
    """Returns a band's tile number `index` along the positions."""
    base = sample * channels * positions
    if T.planar:
        tile = place(base, band * T.rows, channels, index * T.columns, positions, positions, T)
    else:
        tile = place(base, index * T.rows, positions, band * T.columns, channels, channels, T)
    return tile


@triton.jit
def site_of(
    tile: Tile,
    own: Channels,
    sample: tl.tensor,
    sample_band: tl.tensor,
    index: tl.tensor,
    positions: Size,
    T: tl.constexpr,
) -> Site:
    """Returns the site of tile number `index`. `sample_band` counts the bands of all samples."""
    position = positions_from(index * (T.columns if T.planar else T.rows), T)
    if T.planar:  # The compiler must be shown that the positions are whole vectors.
        positions = _floor_to_vector(positions, T)
    return Site(
        tile,
        own.c,
        own.sample_channel,
        own.has_c,
        sample * positions + position,
        sample_band * positions + position,
        position < positions,
    )


@triton.jit
def band_site(
    sample: tl.tensor,
    band: tl.tensor,
    index: tl.tensor,
    channels: Size,
    positions: Size,
    T: tl.constexpr,
) -> Site:
    WIDTH: tl.constexpr = T.rows if T.planar else T.columns
    tile = band_tile(sample, band, index, channels, positions, T)
    own = channels_between(sample, band * WIDTH, channels, channels, T)
    bands = (channels - 1) // WIDTH + 1
    return site_of(tile, own, sample, sample * bands + band, index, positions, T)


@triton.jit
def zeros(T: tl.constexpr) -> tl.tensor:
    return narrow(tl.full((T.rows, T.columns), 0.0, tl.float32), T)


@triton.jit
def channel_sums(values: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.sum(values, 1 if T.planar else 0, keep_dims=True)


@triton.jit
def position_sums(values: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.sum(values, 0 if T.planar else 1, keep_dims=True)


@triton.jit
def channel_peaks(values: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.max(values, 1 if T.planar else 0, keep_dims=True)


@triton.jit
def position_peaks(values: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.max(values, 0 if T.planar else 1, keep_dims=True)


@triton.jit
def standardize(values: tl.tensor, unit: tl.tensor, mean: tl.tuple, rstd: tl.tensor) -> tl.tensor:
    """Returns x_hat from the statistics of values * unit, whose mean is the sum of a pair."""
    high, low = mean
    return (values * unit - high - low) * rstd
