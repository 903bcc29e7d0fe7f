"""Finding, loading and storing a tile, with vectors whatever the length of its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import narrow

Size: TypeAlias = tl.tensor
"""A kernel's integer argument. Its value never selects a variant, so new shapes compile nothing."""


def kernel(function: Callable[..., None]) -> Any:
    sizes = [name for name, kind in function.__annotations__.items() if kind == "Size"]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def program_index(T: tl.constexpr) -> Any:
    index = tl.program_id(0)
    if T.long:
        index = index.to(tl.int64)
    return index


@triton.jit
def _floor_to_vector(count: tl.tensor, T: tl.constexpr) -> Any:
    """The product also tells the compiler that it may vectorize."""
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
) -> Any:
    """The tile from (row, column) of a `rows` by `width` matrix at `base`.

    Returns offsets, the mask of the matrix's elements, the mask of vectors that hold any of them,
    that of vectors that hold nothing else, and whether the last two can differ. Columns count
    from the vector boundary before a row.
    """
    r = row + tl.arange(0, T.rows)[:, None]
    j = _floor_to_vector(column, T) + tl.arange(0, T.columns)[None, :]
    start = base + r * stride
    aligned = _floor_to_vector(start, T)
    inside = (r >= 0) & (r < rows) & (j >= 0)
    if T.skewed:
        skew = start - aligned
        end = skew + width
        valid = inside & (j >= skew) & (j < end)
        touched = inside & (j < _floor_to_vector(end + (T.vector - 1), T))
        whole = inside & (j >= _floor_to_vector(skew + (T.vector - 1), T))
        whole = whole & (j < _floor_to_vector(end, T))
    else:
        valid = inside & (j < _floor_to_vector(width, T))
        touched = valid
        whole = valid
    return aligned + j, valid, touched, whole, stride % T.vector != 0


@triton.jit
def load(array: tl.tensor, tile: tl.tuple, T: tl.constexpr) -> Any:
    """Zero outside the matrix."""
    values = narrow(tl.load(array + tile[0], tile[2], 0.0), T)
    if T.skewed:
        values = tl.where(tile[1], values, 0.0)
    return values


@triton.jit
def rounded(values: tl.tensor, array: tl.tensor) -> Any:
    """To the array's dtype. A 16-bit result is the float32 result rounded once."""
    if array.dtype.element_ty != tl.float64:
        values = values.to(tl.float32)
    return values.to(array.dtype.element_ty)


@triton.jit
def store(array: tl.tensor, tile: tl.tuple, values: tl.tensor, T: tl.constexpr) -> None:
    values = rounded(values, array)
    tl.store(array + tile[0], values, tile[3])
    if T.skewed:  # noqa: SIM102 (the first is decided when compiling)
        if tile[4]:
            tl.store(array + tile[0], values, tile[1] & ~tile[3])


@triton.jit
def locate(bands: Size, pieces: Size, T: tl.constexpr) -> Any:
    """This program's sample, band of channels and piece. Neighbours in memory run together."""
    index = program_index(T)
    if T.planar:
        band, piece = index // pieces % bands, index % pieces
    else:
        band, piece = index % bands, index // bands % pieces
    return index // pieces // bands, band, piece


@triton.jit
def channels_from(first: tl.tensor, T: tl.constexpr) -> Any:
    """Channel numbers, shaped to broadcast over the tile."""
    if T.planar:
        numbers = first + tl.arange(0, T.rows)[:, None]
    else:
        numbers = first + tl.arange(0, T.columns)[None, :]
    return numbers


@triton.jit
def band_channels(band: tl.tensor, T: tl.constexpr) -> Any:
    return channels_from(band * (T.rows if T.planar else T.columns), T)


@triton.jit
def positions_from(first: tl.tensor, T: tl.constexpr) -> Any:
    """Position numbers likewise, for a tile without skew."""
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
) -> Any:
    """A band's tile number `index` along the positions."""
    base = sample * channels * positions
    if T.planar:
        tile = place(base, band * T.rows, channels, index * T.columns, positions, positions, T)
    else:
        tile = place(base, index * T.rows, positions, band * T.columns, channels, channels, T)
    return tile


@triton.jit
def zeros(T: tl.constexpr) -> Any:
    return narrow(tl.full((T.rows, T.columns), 0.0, tl.float32), T)


@triton.jit
def channel_sums(values: tl.tensor, T: tl.constexpr) -> Any:
    return tl.sum(values, 1 if T.planar else 0, keep_dims=True)


@triton.jit
def position_sums(values: tl.tensor, T: tl.constexpr) -> Any:
    return tl.sum(values, 0 if T.planar else 1, keep_dims=True)


@triton.jit
def channel_peaks(values: tl.tensor, T: tl.constexpr) -> Any:
    return tl.max(values, 1 if T.planar else 0, keep_dims=True)


@triton.jit
def standardize(values: tl.tensor, mean: tl.tuple, inverse_std: tl.tensor) -> Any:
    """The mean is a pair that adds up to it."""
    return (values - mean[0] - mean[1]) * inverse_std
