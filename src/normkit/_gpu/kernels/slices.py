"""Renorm and weight norm: reduce each slice to its norm, then scale it.

`gain` is None for renorm. `statistics` holds the norms, and `factors` each slice's scale and pull
in dx = scale * dy - pull * direction(x). `partials` is (channels, batch, pieces, 2).
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import exact, narrow
from normkit._gpu.kernels.tiles import (
    Size,
    band_channels,
    band_tile,
    channel_peaks,
    channel_sums,
    kernel,
    load,
    locate,
    program_index,
    rounded,
    store,
    zeros,
)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> Any:
    return tl.where(base == 0, 0.0, tl.exp2(tl.log2(base) * exponent))


@triton.jit
def _terms(values: tl.tensor, peak: tl.tensor, p: tl.tensor, NORM: tl.constexpr) -> Any:
    """What a slice sums. Relative to the peak no power overflows. A maximum ignores NaN."""
    if NORM == "1":
        terms = tl.abs(values)
    elif NORM == "2":
        terms = values * values
    elif NORM == "max":
        terms = tl.where(values != values, values, 0.0)
    else:
        ratio = tl.where(tl.abs(values) == peak, 1.0, tl.abs(values) / peak)
        terms = _power(ratio, p.to(values.dtype))
    return terms


@triton.jit
def _norm(total: tl.tensor, peak: tl.tensor, p: tl.tensor, NORM: tl.constexpr) -> Any:
    if NORM == "1":
        norm = total
    elif NORM == "2":
        norm = tl.sqrt(total)
    elif NORM == "max":
        norm = peak + total
    else:
        norm = tl.where(peak == 0, total * 0, peak * _power(total, 1 / p))
    return norm


@triton.jit
def _scale(
    norm: tl.tensor,
    gain: tl.tensor,
    index: tl.tensor,
    max_norm: tl.tensor,
    eps: tl.tensor,
    T: tl.constexpr,
) -> Any:
    if gain is None:
        scale = tl.where(norm > exact(max_norm), exact(max_norm) / (norm + exact(eps)), 1.0)
    else:
        scale = tl.where(norm == 0, 0.0, narrow(tl.load(gain + index), T) / norm)
    return scale


@triton.jit
def _pull(
    dot: tl.tensor,
    ties: tl.tensor,
    norm: tl.tensor,
    scale: tl.tensor,
    max_norm: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    NORM: tl.constexpr,
) -> Any:
    pull = scale * dot / (norm + exact(eps))
    if NORM == "2":
        pull /= norm
    elif NORM == "max":
        pull /= ties
    depends_on_norm = norm > exact(max_norm) if gain is None else norm != 0
    return tl.where(depends_on_norm, pull, 0.0)


@triton.jit
def _input_gradient(
    upstream: tl.tensor,
    values: tl.tensor,
    norm: tl.tensor,
    scale: tl.tensor,
    pull: tl.tensor,
    p: tl.tensor,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> Any:
    sign = narrow(values > 0, T) - narrow(values < 0, T)
    if NORM == "1":
        direction = sign
    elif NORM == "2":
        direction = values
    elif NORM == "max":
        direction = tl.where(tl.abs(values) == narrow(norm, T), sign, 0.0)
    else:
        direction = sign * _power(tl.abs(values) / narrow(norm, T), narrow(exact(p) - 1, T))
    # A slice that passed through ignores x, even a NaN in it.
    return narrow(scale, T) * upstream - tl.where(pull == 0, 0.0, narrow(pull, T) * direction)


@kernel
def forward_on_chip(
    y: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    gain: tl.tensor,
    channels: Size,
    positions: Size,
    p: tl.float64,
    max_norm: tl.float64,
    eps: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    band = program_index(T)
    tile, c = band_tile(band * 0, band, band * 0, channels, positions, T), band_channels(band, T)
    values = load(x, tile, T)
    peak = channel_peaks(tl.abs(values), T)
    total = channel_sums(_terms(values, peak, exact(p), NORM), T)
    norm = _norm(total.to(tl.float64), peak.to(tl.float64), exact(p), NORM)
    tl.store(statistics + c, norm, c < channels)
    scale = _scale(norm, gain, tl.minimum(c, channels - 1), max_norm, eps, T)
    store(y, tile, values * narrow(scale, T), T)


@kernel
def backward_on_chip(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    gain: tl.tensor,
    dgain: tl.tensor,
    channels: Size,
    positions: Size,
    p: tl.float64,
    max_norm: tl.float64,
    eps: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    band = program_index(T)
    tile, c = band_tile(band * 0, band, band * 0, channels, positions, T), band_channels(band, T)
    values, upstream = load(x, tile, T), load(dy, tile, T)
    norm = tl.load(statistics + c, c < channels, 0.0)
    dot = channel_sums(upstream * values, T).to(tl.float64)
    if gain is not None:
        tl.store(dgain + c, rounded(tl.where(norm == 0, 0.0, dot / norm), dgain), c < channels)
    if dx is not None:
        ties = channel_sums(narrow(tl.abs(values) == narrow(norm, T), T), T)
        scale = _scale(norm, gain, tl.minimum(c, channels - 1), max_norm, eps, T)
        pull = _pull(dot, ties, norm, scale, max_norm, eps, gain, NORM)
        store(dx, tile, _input_gradient(upstream, values, norm, scale, pull, p, T, NORM), T)


@kernel
def reduce(
    x: tl.tensor,
    partials: tl.tensor,
    batch: Size,
    channels: Size,
    positions: Size,
    bands: Size,
    pieces: Size,
    steps: Size,
    p: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    sample, band, piece = locate(bands, pieces, T)
    peaks, sums = zeros(T), zeros(T)
    if NORM == "general":  # The second loop finds the piece in the L2 cache.
        for step in range(steps):
            ahead = band_tile(sample, band, piece * steps + step, channels, positions, T)
            peaks = tl.maximum(peaks, tl.abs(load(x, ahead, T)))
    peak = channel_peaks(peaks, T)
    for step in range(steps):
        values = load(x, band_tile(sample, band, piece * steps + step, channels, positions, T), T)
        sums += _terms(values, peak, exact(p), NORM)
        if NORM == "max":
            peaks = tl.maximum(peaks, tl.abs(values))
    c = band_channels(band, T)
    slot = partials + ((c * batch + sample) * pieces + piece).to(tl.int64) * 2
    tl.store(slot, channel_sums(sums, T), c < channels)
    tl.store(slot + 1, channel_peaks(peaks, T), c < channels)


@kernel
def merge(
    partials: tl.tensor,
    statistics: tl.tensor,
    gain: tl.tensor,
    factors: tl.tensor,
    per_slice: Size,
    p: tl.float64,
    max_norm: tl.float64,
    eps: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    first = partials + index * per_slice * 2
    peaks = tl.full((BLOCK,), 0.0, tl.float64)
    sums = peaks
    if NORM == "max" or NORM == "general":
        for start in range(0, per_slice, BLOCK):
            i = (start + tl.arange(0, BLOCK)).to(tl.int64)
            peaks = tl.maximum(peaks, tl.load(first + i * 2 + 1, i < per_slice, 0.0))
    peak = tl.max(peaks)
    for start in range(0, per_slice, BLOCK):
        j = (start + tl.arange(0, BLOCK)).to(tl.int64)
        term = tl.load(first + j * 2, j < per_slice, 0.0)
        if NORM == "general":
            term *= _terms(tl.load(first + j * 2 + 1, j < per_slice, 0.0), peak, exact(p), NORM)
        sums += term
    norm = _norm(tl.sum(sums), peak, exact(p), NORM)
    tl.store(statistics + index, norm)
    tl.store(factors + index * 2, _scale(norm, gain, index, max_norm, eps, T))


@triton.jit
def _slices_of(band: tl.tensor, channels: Size, group_size: Size, T: tl.constexpr) -> Any:
    return (tl.minimum(band_channels(band, T), channels - 1) // group_size).to(tl.int64)


@kernel
def apply(
    y: tl.tensor,
    x: tl.tensor,
    factors: tl.tensor,
    channels: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    T: tl.constexpr,
) -> None:
    sample, band, index = locate(bands, tiles, T)
    tile = band_tile(sample, band, index, channels, positions, T)
    scale = tl.load(factors + _slices_of(band, channels, group_size, T) * 2)
    store(y, tile, load(x, tile, T) * narrow(scale, T), T)


@kernel
def reduce_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    partials: tl.tensor,
    batch: Size,
    channels: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    pieces: Size,
    steps: Size,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    sample, band, piece = locate(bands, pieces, T)
    norm = narrow(tl.load(statistics + _slices_of(band, channels, group_size, T)), T)
    dots, ties = zeros(T), zeros(T)
    for step in range(steps):
        tile = band_tile(sample, band, piece * steps + step, channels, positions, T)
        values = load(x, tile, T)
        dots += load(dy, tile, T) * values
        if NORM == "max":
            ties += narrow(tl.abs(values) == norm, T)
    c = band_channels(band, T)
    slot = partials + ((c * batch + sample) * pieces + piece).to(tl.int64) * 2
    tl.store(slot, channel_sums(dots, T), c < channels)
    tl.store(slot + 1, channel_sums(ties, T), c < channels)


@kernel
def merge_gradient(
    partials: tl.tensor,
    statistics: tl.tensor,
    gain: tl.tensor,
    dgain: tl.tensor,
    factors: tl.tensor,
    per_slice: Size,
    max_norm: tl.float64,
    eps: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    dots = tl.full((BLOCK,), 0.0, tl.float64)
    ties = dots
    for start in range(0, per_slice, BLOCK):
        i = start + tl.arange(0, BLOCK)
        dots += tl.load(partials + (index * per_slice + i) * 2, i < per_slice, 0.0)
        ties += tl.load(partials + (index * per_slice + i) * 2 + 1, i < per_slice, 0.0)
    dot, norm = tl.sum(dots), tl.load(statistics + index)
    if gain is not None:
        tl.store(dgain + index, rounded(tl.where(norm == 0, 0.0, dot / norm), dgain))
    scale = _scale(norm, gain, index, max_norm, eps, T)
    tl.store(factors + index * 2, scale)
    tl.store(
        factors + index * 2 + 1, _pull(dot, tl.sum(ties), norm, scale, max_norm, eps, gain, NORM)
    )


@kernel
def apply_gradient(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    factors: tl.tensor,
    channels: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    p: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    sample, band, index = locate(bands, tiles, T)
    tile = band_tile(sample, band, index, channels, positions, T)
    values, upstream, own = (
        load(x, tile, T),
        load(dy, tile, T),
        _slices_of(band, channels, group_size, T),
    )
    norm, scale, pull = (
        tl.load(statistics + own),
        tl.load(factors + own * 2),
        tl.load(factors + own * 2 + 1),
    )
    store(dx, tile, _input_gradient(upstream, values, norm, scale, pull, p, T, NORM), T)
