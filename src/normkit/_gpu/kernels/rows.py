"""Computes the norms with statistics for each position, such as layer norm and RMS norm.

A tile holds some positions and a band of a group's channels. The first band stays in registers,
and any others are read again. `statistics` holds (mean, rstd), or for a clamped norm
(norm, 1 / max(norm, eps)). Code that serves both calls the two `leading` and `factor`.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from normkit._gpu.kernels.arguments import Operands
from normkit._gpu.kernels.precision import (
    demoted,
    divided,
    exact,
    exponent_of,
    halves,
    joined,
    moved,
    narrow,
    promoted,
    reciprocal,
    root,
    total_of,
)
from normkit._gpu.kernels.rescaling import (
    any_of,
    is_out_of_range,
    limited,
    shift_for,
    shift_for_peak,
    split_rstd,
    unit_of,
)
from normkit._gpu.kernels.tiles import (
    Point,
    Site,
    Size,
    Tile,
    channels_between,
    kernel,
    load,
    place,
    position_peaks,
    position_sums,
    positions_from,
    program_index,
    site_of,
    standardize,
    store,
)


class Mode(NamedTuple):
    """The choices that a variant is compiled for."""

    centered: bool  # A centered norm subtracts the mean.
    clamped: bool  # A clamped norm has 1 / max(norm, eps) in the place of rstd.
    many: bool  # If this is true, a program takes several bands.
    measures: bool = True  # If this is true, the backward pass finds the gradient's means itself.


class Sizes(NamedTuple):
    groups: Size
    group_size: Size
    positions: Size
    bands: Size  # A group has this many bands.
    tiles: Size  # The positions are cut into this many tiles.


class Walk(NamedTuple):
    """The cut of a backward pass among its programs."""

    spread: Size  # This many programs share a group's bands.
    pieces: Size  # The positions are cut into this many pieces.
    steps: Size  # A piece has this many tiles.


class Group(NamedTuple):
    """One sample's group of channels, and the input's sizes."""

    sample: tl.tensor
    number: tl.tensor
    sizes: Sizes


class Rescaled(NamedTuple):
    """The statistics of h * unit."""

    unit: tl.tensor
    mean: tl.tuple  # These two values add up to the mean.
    rstd: tl.tensor


@triton.jit
def _band(group: Group, index: tl.tensor, band: tl.tensor, T: tl.constexpr) -> Site:
    """Returns the site of a band of channels, in the tile of positions number `index`."""
    sample, number, sizes = group
    groups, group_size, positions, bands, _tiles = sizes
    first, channels = number * group_size, groups * group_size
    if T.planar:
        base, low = (sample * channels + first) * positions, band * T.rows
        tile = place(base, low, group_size, index * T.columns, positions, positions, T)
    else:
        base, low = sample * positions * channels + first, band * T.columns
        tile = place(base, index * T.rows, positions, low, group_size, channels, T)
    own = channels_between(sample, first + low, first + group_size, channels, T)
    sample_band = (sample * groups + number) * bands + band
    return site_of(tile, own, sample, sample_band, index, positions, T)


@triton.jit
def _slots(group: Group, index: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Returns the offsets of the tile's statistics, and their mask."""
    sample, number, sizes = group
    position = positions_from(index * (T.columns if T.planar else T.rows), T)
    slots = ((sample * sizes.groups + number) * sizes.positions + position).to(tl.int64) * 2
    return slots, position < sizes.positions


@triton.jit
def _read(
    x: tl.tensor, operands: Operands, site: Site, T: tl.constexpr, FORMULAS: tl.constexpr
) -> tl.tensor:
    return FORMULAS("h", load(x, site.tile, T), 0, operands, site, T)


@triton.jit
def _deviations(values: tl.tensor, tile: Tile, mean: tl.tuple) -> tl.tensor:
    high, low = mean
    return tl.where(tile.valid, values - high - low, 0.0)


@triton.jit
def _moments(
    x: tl.tensor,
    first: tl.tensor,
    unit: tl.tensor,
    operands: Operands,
    group: Group,
    index: tl.tensor,
    T: tl.constexpr,
    MODE: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> tl.tuple:
    """Returns the mean of the input times `unit`, as two values, and its squared deviations."""
    zero, group_size, first = index * 0, group.sizes.group_size, first * unit
    tile = _band(group, index, zero, T).tile
    center = narrow(tl.full(_slots(group, index, T)[0].shape, 0.0, tl.float32), T)
    mean = center, center
    # The first mean is only as good as float32 sums of large values. The second adds the rest.
    for moment in tl.static_range(0 if MODE.centered else 2, 3):
        terms = _deviations(first, tile, mean) if MODE.centered else first
        sums = position_sums(terms * terms if moment == 2 else terms, T)
        if MODE.many:
            pair = sums, center
            for band in range(1, group.sizes.bands):
                later = _band(group, index, zero + band, T)
                more = _deviations(_read(x, operands, later, T, FORMULAS) * unit, later.tile, mean)
                pair = moved(pair, position_sums(more * more if moment == 2 else more, T))
            sums = total_of(pair)
        if moment < 2:
            mean = moved(mean, divided(sums, group_size, T))
    return mean[0], mean[1], sums


@triton.jit
def _rescaled(
    leading: tl.tensor, factor: tl.tensor, T: tl.constexpr, MODE: tl.constexpr
) -> Rescaled:
    """Returns a position's two stored statistics in the form that applies to h * unit."""
    shift = shift_for(-exponent_of(factor), T)
    if MODE.centered:
        shift = limited(shift, leading)
        mean = halves(leading, shift, T)
    else:
        zero = narrow(tl.full(leading.shape, 0.0, tl.float32), T)
        mean = zero, zero
    scaled = demoted(factor, -shift, T)
    if not T.double:  # A constant row is zero times this, however small eps is.
        scaled = tl.where((scaled > 2.0**127) & (exponent_of(factor) < 1024), 2.0**127, scaled)
    return Rescaled(unit_of(shift, T), mean, scaled)


@triton.jit
def _scaled_moments(
    x: tl.tensor,
    first: tl.tensor,
    operands: Operands,
    group: Group,
    index: tl.tensor,
    T: tl.constexpr,
    MODE: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> tl.tuple:
    """Returns a shift that brings each row's peak near 1, and the moments in that shift's unit."""
    peak = position_peaks(tl.abs(first), T)
    for band in range(1, group.sizes.bands if MODE.many else 1):
        later = _read(x, operands, _band(group, index, index * 0 + band, T), T, FORMULAS)
        peak = tl.maximum(peak, position_peaks(tl.abs(later), T))
    shift = shift_for_peak(peak, T)
    unit = unit_of(shift, T)
    return shift, _moments(x, first, unit, operands, group, index, T, MODE, FORMULAS)


@triton.jit
def _statistics(
    moments: tl.tuple,
    shift: tl.tensor,
    group_size: Size,
    eps: tl.float64,
    T: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Returns `leading` and `factor`, given the moments of the input times 2**shift."""
    center, rest, sums = moments
    if MODE.clamped:
        leading = promoted(root(sums, T), -shift, T)
        top = tl.maximum(exponent_of(leading), exponent_of(exact(eps)))
        norm, least = demoted(leading, -top, T), demoted(exact(eps), -top, T)
        factor = promoted(reciprocal(tl.where(norm < least, least, norm), T), -top, T)
    else:
        leading = promoted(joined((center, rest)), -shift, T)
        near_one, half = split_rstd(promoted(divided(sums, group_size, T), -2 * shift, T), eps, T)
        factor = promoted(near_one, -half, T)
    return leading, factor


@triton.jit
def _usual(
    values: tl.tensor,
    tile: Tile,
    group_size: Size,
    share: tl.float32,
    eps: tl.float64,
    T: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Returns whether plain float32 serves a whole row, and if so its `leading`, mean and rstd.

    Float32 serves unless the squares are out of range, or the spread is as small as the error of
    the first mean. Every thread repeats this work for a few dozen elements, so it is short.
    """
    share, narrow_eps = tl.full((), share, tl.float32), exact(eps).to(tl.float32)
    if MODE.centered:
        # A product would be fused into the next line, and `rest` would miss its rounding.
        center = divided(position_sums(values, T), group_size, T)
        values = tl.where(tile.valid, values - center, 0.0)
        rest = position_sums(values, T) * share
    squares = position_sums(values * values, T)
    if not MODE.centered:
        center = tl.full(squares.shape, 0.0, tl.float32)
        rest = center
    if MODE.clamped:
        norm = root(squares, T)
        leading, divisor = norm.to(tl.float64), tl.maximum(norm, narrow_eps)
        is_usual = norm > 2.0**-30
    else:
        leading, divisor = (
            joined((center, rest)),
            root(squares * share - rest * rest + narrow_eps, T),
        )
        is_usual = (divisor > 2.0**-30) & (4 * rest * rest <= squares * share)
    is_usual &= (squares < 2.0**100) & (divisor < 2.0**50)
    return is_usual, leading, (center, rest), reciprocal(divisor, T)


@triton.jit
def _store_statistics(
    slots: tl.tensor, leading: tl.tensor, factor: tl.tensor, present: tl.tensor
) -> None:
    tl.store(slots, leading, present)
    tl.store(slots + 1, factor, present)


@kernel
def forward(
    y: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    operands: Operands,
    sizes: Sizes,
    share: tl.float32,
    eps: tl.float64,
    T: tl.constexpr,
    MODE: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> None:
    """Computes y = after(x_hat), where x_hat = (h − mean) · rstd and h = before(x).

    rstd = 1 / sqrt(variance + eps), unless the mode says otherwise. `share` is 1 / group_size,
    and `total` gets h.
    """
    groups, group_size, _positions, bands, tiles = sizes
    program = program_index(T)
    index, zero = program // groups % tiles, program * 0
    group = Group(program // groups // tiles, program % groups, sizes)
    site = _band(group, index, zero, T)
    first = _read(x, operands, site, T, FORMULAS)
    slots, has_slot = _slots(group, index, T)
    if MODE.many or T.double:
        moments = _moments(x, first, 1.0, operands, group, index, T, MODE, FORMULAS)
        shift = tl.full(slots.shape, 0, tl.int32)
        if not T.double:
            is_rare = is_out_of_range(moments[2], eps)
            if MODE.clamped:  # The eps of a clamped norm is not squared.
                is_rare |= (moments[2] < 2.0**-64) & (exponent_of(exact(eps)) < -40)
            if any_of(is_rare & has_slot):
                shift, moments = _scaled_moments(
                    x, first, operands, group, index, T, MODE, FORMULAS
                )
        leading, factor = _statistics(moments, shift, group_size, eps, T, MODE)
        _store_statistics(statistics + slots, leading, factor, has_slot)
        unit, mean, rstd = _rescaled(leading, factor, T, MODE)
    else:
        is_usual, leading, mean, rstd = _usual(first, site.tile, group_size, share, eps, T, MODE)
        _store_statistics(statistics + slots, leading, rstd.to(tl.float64), has_slot & is_usual)
        unit, is_rare = tl.full(slots.shape, 1.0, tl.float32), has_slot & ~is_usual
        if any_of(is_rare):
            shift, moments = _scaled_moments(x, first, operands, group, index, T, MODE, FORMULAS)
            leading, factor = _statistics(moments, shift, group_size, eps, T, MODE)
            _store_statistics(statistics + slots, leading, factor, is_rare)
            # A row's bits must not depend on the others in its tile.
            rare = _rescaled(leading, factor, T, MODE)
            unit, rstd = tl.where(is_rare, rare.unit, unit), tl.where(is_rare, rare.rstd, rstd)
            mean = (
                tl.where(is_rare, rare.mean[0], mean[0]),
                tl.where(is_rare, rare.mean[1], mean[1]),
            )
    for band in range(bands if MODE.many else 1):
        current = _band(group, index, zero + band, T)
        values = _read(x, operands, current, T, FORMULAS) if MODE.many else first
        if total is not None:
            store(total, current.tile, values, T)
        x_hat = tl.fma(values * unit - mean[0], rstd, -mean[1] * rstd)
        store(y, current.tile, FORMULAS("y", values, x_hat, operands, current, T), T)


@triton.jit
def _point(
    dy: tl.tensor,
    x: tl.tensor,
    operands: Operands,
    site: Site,
    rescaled: Rescaled,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> Point:
    h = _read(x, operands, site, T, FORMULAS)
    x_hat = standardize(h, rescaled.unit, rescaled.mean, rescaled.rstd)
    valid = site.tile.valid
    return Point(h, tl.where(valid, x_hat, 0.0), load(dy, site.tile, T), valid)


@triton.jit
def _dh(
    g: tl.tensor,
    x_hat: tl.tensor,
    means: tl.tuple,
    rescaled: Rescaled,
    dtotal: tl.tensor,
    tile: Tile,
    group_size: Size,
    T: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tensor:
    mean_g, x_coefficient = means
    dh = g - x_coefficient * x_hat
    if MODE.centered:  # For a single value, a fused multiply-add would leave an error.
        dh = tl.where(group_size == 1, x_hat, dh - mean_g)
    dh = dh * rescaled.rstd * rescaled.unit
    if dtotal is not None:
        dh += load(dtotal, tile, T)
    return dh


@kernel
def backward(
    dx: tl.tensor,
    dy: tl.tensor,
    dtotal: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    gradient_means: tl.tensor,
    operands: Operands,
    sizes: Sizes,
    walk: Walk,
    eps: tl.float64,
    T: tl.constexpr,
    MODE: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> None:
    """Computes dh = rstd · (g − mean_g − x_coefficient · x_hat), where g is x_hat's gradient.

    x_coefficient is the mean of g · x_hat. For a clamped norm it is their sum, or zero where the
    norm is below eps. Only a centered norm has mean_g. dh goes through the earlier steps to dx.

    A program takes `steps` tiles, and sums its own band's parameter gradients over them. With
    `many` it takes all bands and has no such sums. So a wide row with parameters has two launches:
    one measures mean_g and x_coefficient into `gradient_means`, and the next has `spread` programs
    for each group, one for each band.
    """
    groups, group_size, _positions, bands, _tiles = sizes
    spread, pieces, steps = walk
    program = program_index(T)
    own, row = program % spread, program // spread // groups
    group = Group(row // pieces, program // spread % groups, sizes)
    home = _band(group, row * 0, own, T)
    sums = FORMULAS("no_sums", 0, 0, operands, home, T)
    for step in range(steps):
        index = row % pieces * steps + step
        slots, has_slot = _slots(group, index, T)
        leading = tl.load(statistics + slots, has_slot, 0.0)
        rescaled = _rescaled(leading, tl.load(statistics + slots + 1, has_slot, 0.0), T, MODE)
        top = exponent_of(exact(eps))
        # A clamped norm that is below eps is a constant.
        is_constant = demoted(leading, -top, T) < demoted(exact(eps), -top, T)
        zero = tl.full(slots.shape, 0.0, rescaled.rstd.dtype)
        site = _band(group, index, own, T)
        first = _point(dy, x, operands, site, rescaled, T, FORMULAS)
        if MODE.many:
            first_g = FORMULAS("g", first, 0, operands, site, T)
        else:
            first_g, sums = FORMULAS("early", first, sums, operands, site, T)
        if MODE.measures:
            sum_g_x_hat = position_sums(first_g * first.normalized, T)
            sum_g = position_sums(first_g, T)
            if MODE.many:
                products, plain = (sum_g_x_hat, zero), (sum_g, zero)
                for band in range(1, bands):
                    later = _band(group, index, own + band, T)
                    more = _point(dy, x, operands, later, rescaled, T, FORMULAS)
                    more_g = FORMULAS("g", more, 0, operands, later, T)
                    products = moved(products, position_sums(more_g * more.normalized, T))
                    plain = moved(plain, position_sums(more_g, T))
                sum_g_x_hat, sum_g = total_of(products), total_of(plain)
            if MODE.clamped:
                x_coefficient = tl.where(is_constant, 0.0, sum_g_x_hat)
            else:
                x_coefficient = divided(sum_g_x_hat, group_size, T)
            means = divided(sum_g, group_size, T), x_coefficient
            if gradient_means is not None:
                _store_statistics(gradient_means + slots, means[0], means[1], has_slot)
        elif gradient_means is not None:
            slot = gradient_means + slots
            means = tl.load(slot, has_slot, 0.0), tl.load(slot + 1, has_slot, 0.0)
        if dx is not None:
            for band in range(bands if MODE.many else 1):
                current = _band(group, index, own + band, T)
                if MODE.many:
                    point = _point(dy, x, operands, current, rescaled, T, FORMULAS)
                    g = FORMULAS("early", point, sums, operands, current, T)[0]
                else:
                    point, g = first, first_g
                x_hat, tile = point.normalized, current.tile
                dh = _dh(g, x_hat, means, rescaled, dtotal, tile, group_size, T, MODE)
                result, sums = FORMULAS("late", point, (dh, sums), operands, current, T)
                store(dx, tile, result, T)
    FORMULAS("store_sums", sums, row.to(tl.int64) * groups * group_size, operands, home, T)
