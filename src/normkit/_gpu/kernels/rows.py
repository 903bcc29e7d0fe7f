"""Layer and RMS norm, and group norm without positions: statistics for each position.

A tile holds some positions and a band of a group's channels. The first band stays in registers,
and with MANY the others are read again. `statistics` holds (mean, 1 / std), and with
CLAMPED (norm, what multiplies the input).
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import (
    demoted,
    divided,
    exact,
    halves,
    inverse,
    inverse_std_of,
    joined,
    moved,
    narrow,
    root,
    total_of,
)
from normkit._gpu.kernels.tiles import (
    Size,
    channels_from,
    kernel,
    load,
    place,
    position_sums,
    positions_from,
    program_index,
    standardize,
    store,
)


@triton.jit
def _band(where: tl.tuple, index: tl.tensor, band: tl.tensor, T: tl.constexpr) -> Any:
    """The tile at positions number `index`, its channels, their cells and their mask."""
    sample, group, groups, group_size, positions = where
    first, channels = group * group_size, groups * group_size
    if T.planar:
        base, low = (sample * channels + first) * positions, band * T.rows
        tile = place(base, low, group_size, index * T.columns, positions, positions, T)
    else:
        low = band * T.columns
        tile = place(
            sample * positions * channels + first,
            index * T.rows,
            positions,
            low,
            group_size,
            channels,
            T,
        )
    c = channels_from(first + low, T)
    return tile, c, sample * channels + c, c < first + group_size


@triton.jit
def _slots(where: tl.tuple, index: tl.tensor, T: tl.constexpr) -> Any:
    """The offsets of the tile's statistics, and their mask."""
    sample, group, groups, _, positions = where
    position = positions_from(index * (T.columns if T.planar else T.rows), T)
    slots = ((sample * groups + group) * positions + position).to(tl.int64) * 2
    return slots, position < positions


@triton.jit
def _read(
    x: tl.tensor, links: tl.tuple, site: tl.tuple, T: tl.constexpr, CHAIN: tl.constexpr
) -> Any:
    return CHAIN("before", load(x, site[0], T), 0, links, site, T)


@triton.jit
def _deviations(values: tl.tensor, tile: tl.tuple, mean: tl.tuple) -> Any:
    return tl.where(tile[1], values - mean[0] - mean[1], 0.0)


@kernel
def forward(
    y: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    arrays: tl.tuple,
    number: tl.float64,
    total: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    tiles: Size,
    eps: tl.float64,
    T: tl.constexpr,
    MANY: tl.constexpr,
    CENTERED: tl.constexpr,
    CLAMPED: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    program = program_index(T)
    group, index, zero = program % groups, program // groups % tiles, program * 0
    where = (program // groups // tiles, group, groups, group_size, positions)
    links, site = (arrays, number), _band(where, index, zero, T)
    tile, first = site[0], _read(x, links, site, T, CHAIN)
    slots, has_slot = _slots(where, index, T)
    center = narrow(tl.full(slots.shape, 0.0, tl.float32), T)
    mean = center, center
    # The first mean is only as good as float32 sums of large values. The second adds the rest.
    for moment in tl.static_range(0 if CENTERED else 2, 3):
        terms = _deviations(first, tile, mean) if CENTERED else first
        sums = position_sums(terms * terms if moment == 2 else terms, T)
        if MANY:
            pair = sums, center
            for band in range(1, bands):
                later = _band(where, index, zero + band, T)
                more = _deviations(_read(x, links, later, T, CHAIN), later[0], mean)
                pair = moved(pair, position_sums(more * more if moment == 2 else more, T))
            sums = total_of(pair)
        if moment < 2:
            mean = moved(mean, divided(sums, group_size, T))
    if CLAMPED:
        norm, least = root(sums, T), demoted(exact(eps), T)
        inverse_std = inverse(tl.where(norm < least, least, norm), T)
        tl.store(statistics + slots, norm, has_slot)
    else:
        inverse_std = inverse_std_of(divided(sums, group_size, T), eps, T)
        tl.store(statistics + slots, joined(mean), has_slot)
    tl.store(statistics + slots + 1, inverse_std, has_slot)
    for band in range(bands if MANY else 1):
        current = _band(where, index, zero + band, T)
        values = _read(x, links, current, T, CHAIN) if MANY else first
        if total is not None:
            store(total, current[0], values, T)
        standard = standardize(values, mean, inverse_std)
        store(y, current[0], CHAIN("after", standard, 0, links, current, T), T)


@triton.jit
def _gradient_terms(
    dy: tl.tensor,
    x: tl.tensor,
    links: tl.tuple,
    site: tl.tuple,
    mean: tl.tuple,
    inverse_std: tl.tensor,
    T: tl.constexpr,
    CHAIN: tl.constexpr,
) -> Any:
    """The standardized input, its gradient, and that with the later steps' terms."""
    standard = standardize(_read(x, links, site, T, CHAIN), mean, inverse_std)
    standard = tl.where(site[0][1], standard, 0.0)
    found = CHAIN("after_gradient", standard, load(dy, site[0], T), links, site, T)
    return standard, found[0], found


@kernel
def backward(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    arrays: tl.tuple,
    number: tl.float64,
    dtotal: tl.tensor,
    totals: tl.tensor,
    groups: Size,
    group_size: Size,
    positions: Size,
    bands: Size,
    spread: Size,
    pieces: Size,
    steps: Size,
    plane: Size,
    eps: tl.float64,
    T: tl.constexpr,
    MANY: tl.constexpr,
    CENTERED: tl.constexpr,
    CLAMPED: tl.constexpr,
    CHAIN: tl.constexpr,
) -> None:
    """A program takes `steps` tiles, and sums its own band's parameter gradients over them.

    For `dx` that is the first band. A launch without `dx` has `spread` programs for each group.
    """
    program = program_index(T)
    own, group, row = program % spread, program // spread % groups, program // spread // groups
    where = (row // pieces, group, groups, group_size, positions)
    links, home = (arrays, number), _band(where, row * 0, own, T)
    sums = CHAIN("no_sums", 0, 0, links, home, T)
    for step in range(steps):
        index = row % pieces * steps + step
        slots, has_slot = _slots(where, index, T)
        mean = halves(tl.load(statistics + slots, has_slot, 0.0), T)
        inverse_std = demoted(tl.load(statistics + slots + 1, has_slot, 0.0), T)
        is_constant = mean[0] < demoted(exact(eps), T)  # a clamped norm
        zero = tl.full(slots.shape, 0.0, inverse_std.dtype)
        if not CENTERED:
            mean = zero, zero
        site = _band(where, index, own, T)
        first = _gradient_terms(dy, x, links, site, mean, inverse_std, T, CHAIN)
        sums = CHAIN("add_terms", sums, first[2], links, site, T)
        if dx is not None:
            p, q = position_sums(first[1] * first[0], T), position_sums(first[1], T)
            if MANY:
                products, plain = (p, zero), (q, zero)
                for band in range(1, bands):
                    later = _band(where, index, own + band, T)
                    more = _gradient_terms(dy, x, links, later, mean, inverse_std, T, CHAIN)
                    products = moved(products, position_sums(more[1] * more[0], T))
                    plain = moved(plain, position_sums(more[1], T))
                p, q = total_of(products), total_of(plain)
            slope = tl.where(is_constant, 0.0, p) if CLAMPED else divided(p, group_size, T)
            offset = divided(q, group_size, T)
            for band in range(bands if MANY else 1):
                current = _band(where, index, own + band, T)
                if MANY:
                    terms = _gradient_terms(dy, x, links, current, mean, inverse_std, T, CHAIN)
                else:
                    terms = first
                result = terms[1] - slope * terms[0]
                if CENTERED:  # For a single value, a fused multiply-add would leave an error.
                    result = tl.where(group_size == 1, terms[0], result - offset)
                result *= inverse_std
                values = load(x, current[0], T)
                result = CHAIN("before_gradient", values, result, links, current, T)
                CHAIN("store_terms", terms[2], current[0][1], links, current, T)
                if dtotal is not None:
                    result += load(dtotal, current[0], T)
                store(dx, current[0], result, T)
    if totals is not None:
        places = totals + row.to(tl.int64) * groups * group_size + home[1], plane.to(tl.int64)
        CHAIN("store_sums", sums, places, links, home, T)
