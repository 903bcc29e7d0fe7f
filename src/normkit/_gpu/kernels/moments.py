"""Computes group, instance and batch norm in two launches: reduce pieces, then merge and apply.

A pool is `pool` samples that share statistics. They are reduced in `stacks` of `depth` samples.
`partials` is (pools, channels, stacks, pieces, values), so one group's partials are adjacent.
`statistics` holds (mean, variance) of each group.

The hoisted steps make z = x_hat · factor + addend, where x_hat is the standardized
h + displacement. dz is the gradient of z, and g = dz · factor that of x_hat.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from normkit._gpu.kernels.arguments import Groups, Operands, Pieces
from normkit._gpu.kernels.merges import (
    BLOCK,
    MOST_PARTS,
    PARTIAL_SIZE,
    ROUND_WORDS,
    GradientMeans,
    Merging,
    add_parts,
    clear,
    extent,
    merge_gradient_means,
    merge_moments,
    share_out,
)
from normkit._gpu.kernels.precision import (
    demoted,
    divided,
    halves,
    moved,
    narrow,
)
from normkit._gpu.kernels.rescaling import (
    any_of,
    headroom_bits,
    is_out_of_range,
    limited,
    rescaled_rstd,
    shift_for_peak,
    unit_of,
)
from normkit._gpu.kernels.tiles import (
    Channels,
    Point,
    Site,
    Size,
    Tile,
    band_channels,
    band_site,
    channel_peaks,
    channel_sums,
    kernel,
    load,
    locate,
    store,
    zeros,
)


class Runs(NamedTuple):
    """The cut of a tensor among programs that each apply coefficients to a run of tiles."""

    bands: Size
    runs: Size  # The positions are cut into this many runs.
    run: Size  # A run has this many tiles.


class Piece(NamedTuple):
    """The tiles that one program reduces, and the input's sizes.

    The tiles follow each other in one sample, or else each is at the same place in the next sample.
    """

    stack: tl.tensor  # This is the index of the piece's stack of samples.
    number: tl.tensor
    sample: tl.tensor
    band: tl.tensor
    first_tile: tl.tensor
    steps: tl.tensor
    is_stacked: tl.tensor
    channels: Size
    positions: Size


@triton.jit
def _own_piece(cut: Pieces, T: tl.constexpr) -> Piece:
    """Returns this program's piece: `steps` tiles of one sample, or one tile of `depth` samples."""
    batch, channels, positions, bands, pieces, steps, depth = cut
    stack, band, number = locate(bands, pieces, T)
    sample = stack * depth
    count = steps * tl.minimum(depth, batch - sample).to(tl.int32)
    return Piece(stack, number, sample, band, number * steps, count, depth > 1, channels, positions)


@triton.jit
def _sample_and_tile(own: Piece, step: tl.tensor) -> tl.tuple:
    sample = own.sample + tl.where(own.is_stacked, step, 0)
    return sample, own.first_tile + tl.where(own.is_stacked, 0, step)


@triton.jit
def _site(own: Piece, step: tl.tensor, T: tl.constexpr) -> Site:
    sample, index = _sample_and_tile(own, step)
    return band_site(sample, own.band, index, own.channels, own.positions, T)


@triton.jit
def _count(own: Piece, lengths: tl.tensor, step: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Counts a channel's elements in a tile, before the padding. Summing a mask takes shuffles."""
    LENGTH: tl.constexpr = T.columns if T.planar else T.rows
    sample, index = _sample_and_tile(own, step)
    c, first, end = band_channels(own.band, T), index * LENGTH, own.positions
    if T.skewed:
        first -= ((sample * own.channels + c) * own.positions) & (T.vector - 1)
    if lengths is not None:
        end = extent(lengths, sample, own.positions, sample >= 0).to(first.dtype)
    count = tl.maximum(tl.minimum(first + LENGTH, end) - tl.maximum(first, 0), 0)
    return narrow(tl.where(c < own.channels, count, 0), T)


@triton.jit
def _unpadded(
    tile: Tile,
    lengths: tl.tensor,
    sample: tl.tensor,
    c: tl.tensor,
    channels: Size,
    positions: Size,
    T: tl.constexpr,
) -> tl.tensor:
    """Returns the mask of the tile's elements that come before the padding."""
    valid = tile.valid
    if lengths is not None:
        length = extent(lengths, sample, positions, sample >= 0).to(tile.offsets.dtype)
        offset = tile.offsets - sample * channels * positions
        valid &= offset < (c * positions + length if T.planar else length * channels)
    return valid


@triton.jit
def _partial(own: Piece, c: tl.tensor, pieces: Size, stacks: Size) -> tl.tensor:
    row = (own.stack // stacks * own.channels + c) * stacks + own.stack % stacks
    return (row * pieces + own.number).to(tl.int64)


@triton.jit
def _valid_values(
    given: tl.tuple, lengths: tl.tensor, step: tl.tensor, T: tl.constexpr, FORMULAS: tl.constexpr
) -> tl.tuple:
    """Returns h in a tile of this program's piece, and the mask of its unpadded elements."""
    x, operands, own = given
    site = _site(own, step, T)
    h = FORMULAS("h", load(x, site.tile, T), 0, operands, site, T)
    return h, _unpadded(site.tile, lengths, own.sample, site.c, own.channels, own.positions, T)


@triton.jit
def _piece_moments(
    given: tl.tuple,
    lengths: tl.tensor,
    steps: Size,
    unit: tl.tensor,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> tl.tuple:
    """Returns the count of h * unit, its mean as a pair, and its squared deviations.

    The sums are taken around the mean of the piece's first tile.
    """
    values, valid = _valid_values(given, lengths, 0, T, FORMULAS)
    _x, _links, own = given
    values, count = values * unit, _count(own, lengths, 0, T)
    # Starting from one of the values makes a constant channel come out exact.
    center = tl.where(count > 0, channel_peaks(tl.where(valid, values, -float("inf")), T), 0.0)
    center += channel_sums(tl.where(valid, values - center, 0.0), T) / tl.maximum(count, 1.0)
    sums = tl.where(valid, values - center, 0.0)
    squares = sums * sums
    for step in range(1, steps):
        later, within = _valid_values(given, lengths, step, T, FORMULAS)
        deviation = tl.where(within, later * unit - center, 0.0)
        count += _count(own, lengths, step, T)
        sums += deviation
        squares += deviation * deviation
    total = channel_sums(sums, T)
    offset = divided(total, tl.maximum(count, 1.0), T)
    return count, center, offset, channel_sums(squares, T) - total * offset


@kernel
def reduce(
    x: tl.tensor,
    lengths: tl.tensor,
    operands: Operands,
    cut: Pieces,
    merging: Merging,
    eps: tl.float64,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> None:
    """Stores the count, the mean and squares = Σ (h − mean)² for each channel of a piece.

    The mean includes the displacement. The last value of a partial undoes its unit.
    """
    clear(merging.tickets)
    own = _own_piece(cut, T)
    c, channels, steps = band_channels(own.band, T), cut.channels, own.steps
    home = Channels(c, own.sample * channels + c, c < channels)
    given = x, operands, own
    _factor, _addend, displacement = FORMULAS("coefficients", 0, 0, operands, home, T)
    count, center, offset, squares = _piece_moments(given, lengths, steps, 1.0, T, FORMULAS)
    shift = tl.full(c.shape, 0, tl.int32)
    if not T.double:  # noqa: SIM102 (The outer condition is decided when compiling.)
        if any_of(is_out_of_range(squares, eps) & (count > 0)):
            peaks = zeros(T)
            for step in range(steps):
                values, valid = _valid_values(given, lengths, step, T, FORMULAS)
                peaks = tl.maximum(peaks, tl.where(valid, tl.abs(values), 0.0))
            shift = limited(shift_for_peak(channel_peaks(peaks, T), T), displacement)
            count, center, offset, squares = _piece_moments(
                given, lengths, steps, unit_of(shift, T), T, FORMULAS
            )
    mean_high, mean_low = moved((center, offset), displacement * unit_of(shift, T))
    slot = merging.partials + _partial(own, c, cut.pieces, merging.stacks) * PARTIAL_SIZE
    tl.store(slot, count, c < channels)
    tl.store(slot + 1, mean_high, c < channels)
    tl.store(slot + 2, mean_low, c < channels)
    tl.store(slot + 3, squares, c < channels)
    tl.store(slot + 4, unit_of(-shift, T), c < channels)


@triton.jit
def _group(sample: tl.tensor, c: tl.tensor, sizes: Groups, pool: Size) -> tl.tensor:
    """Returns the index of each channel's group among the groups of all pools."""
    within = tl.minimum(c // sizes.group_size, sizes.groups - 1)
    return (sample // pool * sizes.groups + within).to(tl.int64)


class Coefficients(NamedTuple):
    """A channel's terms in z = deviation · a + b, where deviation = h · unit − center."""

    unit: tl.tensor
    center: tl.tensor
    a: tl.tensor
    b: tl.tensor
    rstd: tl.tensor  # This is the rstd of h · unit · headroom.
    residue: tl.tensor  # This is the center's rounding error.
    headroom: tl.tensor  # This power of two moved from the unit into a. It is 1 unless FROZEN.


@triton.jit
def _coefficients(
    mean: tl.tensor,
    variance: tl.tensor,
    affine: tl.tuple,
    eps: tl.float64,
    T: tl.constexpr,
    FROZEN: tl.constexpr,
) -> Coefficients:
    """Finds a = rstd · factor · headroom, and b = addend − residue · a where a is finite."""
    factor, addend, displacement = affine
    shift, rstd = rescaled_rstd(mean, variance, eps, T)
    headroom = 1.0
    if FROZEN and not T.double:
        bits = headroom_bits(shift, factor)
        shift, headroom = shift - bits, unit_of(bits, T)
    unit = unit_of(shift, T)
    center, residue = moved(halves(mean, shift, T), -displacement * unit)
    a = rstd * (factor * headroom)
    b = addend - tl.where(tl.abs(a) < float("inf"), residue * a, 0.0)
    return Coefficients(unit, center, a, b, rstd, residue, headroom)


@kernel
def apply(
    y: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    lengths: tl.tensor,
    running: tl.tuple,
    operands: Operands,
    sizes: Groups,
    cut: Runs,
    merging: Merging,
    eps: tl.float64,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
    FROZEN: tl.constexpr,
) -> None:
    """Computes y = after(z), where z = (h · unit − center) · a + b.

    `total` gets h, and the padding gets zeros. A program takes a run of tiles. Given `running`
    statistics, it keeps them for the backward pass.
    """
    groups, group_size, positions, pool, pools = sizes
    if merging.tickets is not None:
        tickets, given = merging.tickets, (sizes, merging, statistics)
        share_out(tickets, pools * groups, merging.share, given, merge_moments, T, FORMULAS, BLOCK)
    sample, band, index = locate(cut.bands, cut.runs, T)
    c, channels = band_channels(band, T), groups * group_size
    sample_channel, has_c = sample * channels + c, c < channels
    group = _group(sample, c, sizes, pool)
    if running is None:
        mean, variance = tl.load(statistics + group * 2), tl.load(statistics + group * 2 + 1)
    else:
        mean = narrow(tl.load(running[0] + c, has_c, 0.0), T)
        variance = narrow(tl.load(running[1] + c, has_c, 1.0), T)
        if index + sample % pool == 0:
            tl.store(statistics + group * 2, mean, has_c)
            tl.store(statistics + group * 2 + 1, variance, has_c)
    affine = FORMULAS("coefficients", 0, 0, operands, Channels(c, sample_channel, has_c), T)
    channel = _coefficients(mean, variance, affine, eps, T, FROZEN)
    for step in range(cut.run):
        site = band_site(sample, band, index * cut.run + step, channels, positions, T)
        h = FORMULAS("h", load(x, site.tile, T), 0, operands, site, T)
        z = (h * channel.unit - channel.center) * channel.a + channel.b
        result = FORMULAS("y", h, z, operands, site, T)
        if lengths is not None:
            valid = _unpadded(site.tile, lengths, sample, c, channels, positions, T)
            result = tl.where(valid, result, 0.0)
        if total is not None:
            store(total, site.tile, h, T)
        store(y, site.tile, result, T)


@kernel
def reduce_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    lengths: tl.tensor,
    operands: Operands,
    sizes: Groups,
    cut: Pieces,
    merging: Merging,
    eps: tl.float64,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
    FROZEN: tl.constexpr,
) -> None:
    """Stores Σ dz and Σ dz · deviation · headroom for each channel of a piece.

    The merge knows the unit without headroom. This kernel also writes the gradients that do not
    wait for dh, or their partial sums.
    """
    clear(merging.tickets)
    channels, positions = cut.channels, cut.positions
    own = _own_piece(cut, T)
    sample, c = own.sample, band_channels(own.band, T)
    home = Channels(c, sample * channels + c, c < channels)
    affine = FORMULAS("coefficients", 0, 0, operands, home, T)
    group = _group(own.stack, c, sizes, merging.stacks)
    mean, variance = tl.load(statistics + group * 2), tl.load(statistics + group * 2 + 1)
    channel = _coefficients(mean, variance, affine, eps, T, FROZEN)
    sums, products = zeros(T), zeros(T)
    own_sums = FORMULAS("no_sums", 0, 0, operands, home, T)
    for step in range(own.steps):
        site = _site(own, step, T)
        valid = _unpadded(site.tile, lengths, sample, c, channels, positions, T)
        h = FORMULAS("h", load(x, site.tile, T), 0, operands, site, T)
        deviation = tl.where(valid, h * channel.unit - channel.center, 0.0)
        point = Point(h, deviation * channel.a + channel.b, load(dy, site.tile, T), valid)
        dz, own_sums = FORMULAS("early", point, own_sums, operands, site, T)
        sums += dz
        products += dz * deviation
    slot = merging.partials + _partial(own, c, cut.pieces, merging.stacks) * 2
    tl.store(slot, channel_sums(sums, T), c < channels)
    tl.store(slot + 1, channel_sums(products, T) * channel.headroom, c < channels)
    row = (own.stack * cut.pieces + own.number).to(tl.int64) * channels
    FORMULAS("store_sums", own_sums, row, operands, home, T)


@kernel
def apply_gradient(
    dx: tl.tensor,
    dy: tl.tensor,
    dtotal: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    lengths: tl.tensor,
    operands: Operands,
    sizes: Groups,
    cut: Runs,
    merging: Merging,
    means: GradientMeans,
    eps: tl.float64,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
    FROZEN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    """Computes dh = rstd · (g − mean_g − x_hat · mean_g_x_hat), or with FROZEN dh = rstd · g.

    That is unit · (a · dz + x_coefficient · deviation + constant), where
    deviation = h · unit − center. dh gives dx, and the other gradients that wait for it.
    """
    groups, group_size, positions, pool, pools = sizes
    if merging.tickets is not None:
        tickets, share, count = merging.tickets, merging.share, pools * groups
        given = sizes, merging, statistics, lengths, operands, means, eps
        all_parts = count * means.parts
        share_out(tickets, all_parts, share, given, merge_gradient_means, T, FORMULAS, ACROSS)
        if means.parts > 1:
            second = tickets + ROUND_WORDS
            share_out(second, count, share, means, add_parts, T, FORMULAS, MOST_PARTS)
    sample, band, index = locate(cut.bands, cut.runs, T)
    c, channels = band_channels(band, T), groups * group_size
    home = Channels(c, sample * channels + c, c < channels)
    affine = FORMULAS("coefficients", 0, 0, operands, home, T)
    group = _group(sample, c, sizes, pool)
    mean, variance = tl.load(statistics + group * 2), tl.load(statistics + group * 2 + 1)
    channel = _coefficients(mean, variance, affine, eps, T, FROZEN)
    mean_g_x_hat = demoted(tl.load(means.gradient_means + group * 2 + 1), 0, T)
    mean_g = demoted(tl.load(means.gradient_means + group * 2), 0, T)
    x_coefficient = -channel.rstd * channel.rstd * mean_g_x_hat
    constant = -channel.rstd * mean_g - x_coefficient * channel.residue
    sums = FORMULAS("no_sums", 0, 0, operands, home, T)
    for step in range(cut.run):
        site = band_site(sample, band, index * cut.run + step, channels, positions, T)
        valid = _unpadded(site.tile, lengths, sample, c, channels, positions, T)
        h = FORMULAS("h", load(x, site.tile, T), 0, operands, site, T)
        deviation = h * channel.unit - channel.center
        point = Point(h, deviation * channel.a + channel.b, load(dy, site.tile, T), valid)
        dh = channel.a * FORMULAS("g", point, 0, operands, site, T)
        if not FROZEN:
            dh += x_coefficient * deviation + constant
        dh *= channel.unit
        if dtotal is not None:
            dh += load(dtotal, site.tile, T)
        result, sums = FORMULAS("late", point, (dh, sums), operands, site, T)
        store(dx, site.tile, result, T)
    row = (sample * cut.runs + index).to(tl.int64) * channels
    FORMULAS("store_sums", sums, row, operands, home, T)
