"""Computes renorm and weight norm, which reduce each slice to its norm and then scale it.

The formulas are in `_core/slice_formulas.py`, and NORM is their `kind`.

`gain` is None for renorm. `statistics` holds the norms, and `factors` what the last launch needs of
each slice: (unit, scale / unit) forward, and (unit, x_coefficient, scale as two factors) backward.
`partials` is (channels, batch, pieces, 2).
"""

from __future__ import annotations

import triton
import triton.language as tl

from normkit._core import slice_formulas as formulas
from normkit._gpu.kernels.arguments import Blocks, Pieces
from normkit._gpu.kernels.precision import exact, exponent_of, narrow, promoted
from normkit._gpu.kernels.rescaling import (
    any_of,
    is_out_of_range,
    shift_for,
    shift_for_peak,
    unit_of,
)
from normkit._gpu.kernels.tiles import (
    Size,
    Tile,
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
from normkit._gpu.tracing import traced

FACTORS = tl.constexpr(4)
"""Each slice has room for this many values in `factors`."""

_KINDS = "1", "2", "max", "general"
_has_constant_scale = traced(formulas.has_constant_scale, has_gain=(False, True))
_scale_to = traced(formulas.scale, has_gain=(False, True))
_gain_gradient, _tie = traced(formulas.gain_gradient), traced(formulas.tie)
_coefficient = traced(formulas.x_coefficient, kind=_KINDS)
_direction = traced(formulas.direction, kind=_KINDS)
_raised = traced(formulas.raised, kind=["general"])


@triton.jit
def _terms(values: tl.tensor, peak: tl.tensor, p: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """Returns the terms that a slice sums.

    Relative to the peak, no power overflows. A maximum ignores NaN, so its terms carry the NaNs.
    """
    if NORM == "1":
        terms = tl.abs(values)
    elif NORM == "2":
        terms = values * values
    elif NORM == "max":
        terms = tl.where(values != values, values, 0.0)
    else:
        ratio = tl.where(tl.abs(values) == peak, 1.0, tl.abs(values) / peak)
        terms = _raised(ratio, p, NORM)
    return terms


@triton.jit
def _norm(total: tl.tensor, peak: tl.tensor, p: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM == "1":
        norm = total
    elif NORM == "2":
        norm = tl.sqrt(total)
    elif NORM == "max":
        norm = peak + total
    else:
        norm = tl.where(peak == 0, total * 0, peak * _raised(total, 1 / p, NORM))
    return norm


@triton.jit
def _unit(norm: tl.tensor, gain: tl.tensor, max_norm: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns the unit that brings a slice's norm near 1, or 1 if the slice's scale is constant."""
    shift = shift_for(exponent_of(norm), T)
    is_constant = _has_constant_scale(norm, exact(max_norm), gain is not None)
    return unit_of(tl.where(is_constant, 0, shift), T)


@triton.jit
def _scale(
    norm: tl.tensor,
    gain: tl.tensor,
    index: tl.tensor,
    max_norm: tl.tensor,
    eps: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    target = exact(max_norm) if gain is None else narrow(tl.load(gain + index), T)
    return _scale_to(norm, target, exact(eps), gain is not None)


@triton.jit
def _two_factors(scale: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Splits a float64 into two factors of about equal size, each of which float32 can hold."""
    power = unit_of(exponent_of(scale) >> 1, T)
    return narrow(scale / power, T), power


@triton.jit
def _x_coefficient(
    dot: tl.tensor,
    ties: tl.tensor,
    norm: tl.tensor,
    unit: tl.tensor,
    max_norm: tl.tensor,
    eps: tl.tensor,
    gain: tl.tensor,
    NORM: tl.constexpr,
) -> tl.tensor:
    """Returns the x_coefficient of x · unit, given dot = Σ dy · x · unit."""
    is_constant = _has_constant_scale(norm, exact(max_norm), gain is not None)
    return _coefficient(dot, norm * unit, exact(eps) * unit, ties, is_constant, NORM)


@triton.jit
def _input_gradient(
    upstream: tl.tensor,
    values: tl.tensor,
    norm: tl.tensor,
    unit: tl.tensor,
    scale: tl.tuple,
    x_coefficient: tl.tensor,
    p: tl.tensor,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    """Returns dx = scale · (dy − x_coefficient · direction)."""
    if NORM != "1":  # That norm needs only the sign, which an underflow would lose.
        values *= unit
    direction = _direction(values, narrow(norm * unit, T), exact(p), NORM)
    # A slice that passed through ignores x, even a NaN in it.
    through_norm = tl.where(x_coefficient == 0, 0.0, narrow(x_coefficient, T) * direction)
    return (upstream - through_norm) * scale[0] * scale[1]


@triton.jit
def _store_scaled(
    y: tl.tensor,
    x: tl.tensor,
    tile: Tile,
    values: tl.tensor,
    unit: tl.tensor,
    factor: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Stores y = values · unit · factor. In place, a slice that passes through is not written."""
    changes = unit * factor != 1
    # The interpreter cannot combine a comparison of addresses with a mask as it is.
    is_copy = (y.to(tl.int64) != x.to(tl.int64)).to(tl.int32) != 0
    if T.planar:
        is_written = changes | is_copy
    else:  # A vector spans several slices, so only a whole tile is skipped.
        is_written = is_copy
        if not is_copy:
            is_written = any_of(changes)
    offsets, valid, touched, whole, is_ragged = tile
    written = Tile(offsets, valid & is_written, touched, whole & is_written, is_ragged)
    store(y, written, values * unit * factor, T)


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
    """Computes y = scale · x for whole slices, and stores their norm = (Σ |x|^p)^(1/p)."""
    band = program_index(T)
    tile, c = band_tile(band * 0, band, band * 0, channels, positions, T), band_channels(band, T)
    values = load(x, tile, T)
    peak = channel_peaks(tl.abs(values), T)
    total = channel_sums(_terms(values, peak, exact(p), NORM), T)
    shift = tl.full(c.shape, 0, tl.int32)
    if not T.double and (NORM == "1" or NORM == "2"):  # noqa: SIM102 (decided when compiling)
        if any_of(is_out_of_range(total, 0.0) & (c < channels)):
            shift = shift_for_peak(peak, T)
            total = channel_sums(_terms(values * unit_of(shift, T), peak, exact(p), NORM), T)
    norm = promoted(_norm(total.to(tl.float64), peak.to(tl.float64), exact(p), NORM), -shift, T)
    tl.store(statistics + c, norm, c < channels)
    scale = _scale(norm, gain, tl.minimum(c, channels - 1), max_norm, eps, T)
    unit = _unit(norm, gain, max_norm, T)
    _store_scaled(y, x, tile, values, unit, narrow(scale / unit, T), T)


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
    """Computes dx and dgain for whole slices."""
    band = program_index(T)
    tile, c = band_tile(band * 0, band, band * 0, channels, positions, T), band_channels(band, T)
    values, upstream = load(x, tile, T), load(dy, tile, T)
    norm = tl.load(statistics + c, c < channels, 0.0)
    unit = _unit(norm, gain, max_norm, T)
    dot = channel_sums(upstream * (values * unit), T).to(tl.float64)
    if gain is not None:
        tl.store(dgain + c, rounded(_gain_gradient(dot, norm * unit), dgain), c < channels)
    if dx is not None:
        ties = channel_sums(_tie(values, narrow(norm, T)), T)
        scale = _scale(norm, gain, tl.minimum(c, channels - 1), max_norm, eps, T)
        x_coefficient = _x_coefficient(dot, ties, norm, unit, max_norm, eps, gain, NORM)
        result = _input_gradient(
            upstream, values, norm, unit, _two_factors(scale, T), x_coefficient, p, T, NORM
        )
        store(dx, tile, result, T)


@kernel
def reduce(
    x: tl.tensor,
    partials: tl.tensor,
    cut: Pieces,
    p: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """Stores the sum of `_terms` and the peak for each channel of a piece."""
    batch, channels, positions, bands, pieces, steps, _depth = cut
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
    total, shift = channel_sums(sums, T), tl.full(c.shape, 0, tl.int32)
    if not T.double and (NORM == "1" or NORM == "2"):  # noqa: SIM102 (decided when compiling)
        if any_of(is_out_of_range(total, 0.0) & (c < channels)):
            largest, sums = zeros(T), zeros(T)
            for step in range(steps):
                tile = band_tile(sample, band, piece * steps + step, channels, positions, T)
                largest = tl.maximum(largest, tl.abs(load(x, tile, T)))
            shift = shift_for_peak(channel_peaks(largest, T), T)
            for step in range(steps):
                tile = band_tile(sample, band, piece * steps + step, channels, positions, T)
                sums += _terms(load(x, tile, T) * unit_of(shift, T), peak, exact(p), NORM)
            total = channel_sums(sums, T)
    slot = partials + ((c * batch + sample) * pieces + piece).to(tl.int64) * 2
    tl.store(slot, promoted(total, -shift * (2 if NORM == "2" else 1), T), c < channels)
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
    """Merges a slice's partials into its norm, and stores the unit and the scale that follow."""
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
    own, unit = factors + index * FACTORS, _unit(norm, gain, max_norm, T)
    tl.store(own, unit)
    tl.store(own + 1, _scale(norm, gain, index, max_norm, eps, T) / unit)


@triton.jit
def _slices_of(band: tl.tensor, channels: Size, group_size: Size, T: tl.constexpr) -> tl.tensor:
    return (tl.minimum(band_channels(band, T), channels - 1) // group_size).to(tl.int64)


@kernel
def apply(
    y: tl.tensor, x: tl.tensor, factors: tl.tensor, cut: Blocks, group_size: Size, T: tl.constexpr
) -> None:
    """Computes y = scale · x, as (x · unit) · (scale / unit)."""
    channels, positions, bands, tiles = cut
    sample, band, index = locate(bands, tiles, T)
    tile = band_tile(sample, band, index, channels, positions, T)
    own = factors + _slices_of(band, channels, group_size, T) * FACTORS
    _store_scaled(y, x, tile, load(x, tile, T), tl.load(own), tl.load(own + 1), T)


@kernel
def reduce_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    gain: tl.tensor,
    partials: tl.tensor,
    cut: Pieces,
    group_size: Size,
    max_norm: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """Stores Σ dy · x · unit, and the ties for a maximum, for each channel of a piece."""
    batch, channels, positions, bands, pieces, steps, _depth = cut
    sample, band, piece = locate(bands, pieces, T)
    norm = tl.load(statistics + _slices_of(band, channels, group_size, T))
    unit, norm = _unit(norm, gain, max_norm, T), narrow(norm, T)
    dots, ties = zeros(T), zeros(T)
    for step in range(steps):
        tile = band_tile(sample, band, piece * steps + step, channels, positions, T)
        values = load(x, tile, T)
        dots += load(dy, tile, T) * (values * unit)
        if NORM == "max":
            ties += _tie(values, norm)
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
    """Merges a slice's partials into its dot, and stores dgain and the coefficients of dx."""
    index = tl.program_id(0).to(tl.int64)
    dots = tl.full((BLOCK,), 0.0, tl.float64)
    ties = dots
    for start in range(0, per_slice, BLOCK):
        i = start + tl.arange(0, BLOCK)
        dots += tl.load(partials + (index * per_slice + i) * 2, i < per_slice, 0.0)
        ties += tl.load(partials + (index * per_slice + i) * 2 + 1, i < per_slice, 0.0)
    dot, norm = tl.sum(dots), tl.load(statistics + index)
    unit = _unit(norm, gain, max_norm, T)
    if gain is not None:
        tl.store(dgain + index, rounded(_gain_gradient(dot, norm * unit), dgain))
    scale = _two_factors(_scale(norm, gain, index, max_norm, eps, T), T)
    own = factors + index * FACTORS
    tl.store(own, unit)
    tl.store(own + 1, _x_coefficient(dot, tl.sum(ties), norm, unit, max_norm, eps, gain, NORM))
    tl.store(own + 2, scale[0])
    tl.store(own + 3, scale[1])


@kernel
def apply_gradient(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    factors: tl.tensor,
    cut: Blocks,
    group_size: Size,
    p: tl.float64,
    T: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """Computes dx = scale · (dy − x_coefficient · direction)."""
    channels, positions, bands, tiles = cut
    sample, band, index = locate(bands, tiles, T)
    tile = band_tile(sample, band, index, channels, positions, T)
    values, upstream = load(x, tile, T), load(dy, tile, T)
    slices = _slices_of(band, channels, group_size, T)
    norm, own = tl.load(statistics + slices), factors + slices * FACTORS
    unit, x_coefficient = tl.load(own), tl.load(own + 1)
    scale = tl.load(own + 2), tl.load(own + 3)
    result = _input_gradient(upstream, values, norm, unit, scale, x_coefficient, p, T, NORM)
    store(dx, tile, result, T)
