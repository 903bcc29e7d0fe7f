"""Computes group and instance norm for groups that fit in registers, and so are read once."""

from __future__ import annotations

import triton
import triton.language as tl

from normkit._gpu.kernels.arguments import Groups, Operands
from normkit._gpu.kernels.precision import divided, halves, joined, promoted
from normkit._gpu.kernels.rescaling import (
    is_out_of_range,
    rescaled_rstd,
    shift_for_peak,
    unit_of,
)
from normkit._gpu.kernels.tiles import (
    Point,
    Site,
    Size,
    channel_sums,
    channels_between,
    kernel,
    load,
    place,
    program_index,
    site_of,
    standardize,
    store,
)


@triton.jit
def _find(sizes: Groups, T: tl.constexpr) -> Site:
    """Returns the site of this program's group."""
    groups, group_size, positions = sizes.groups, sizes.group_size, sizes.positions
    index = program_index(T)
    sample, first, channels = index // groups, index % groups * group_size, groups * group_size
    zero = index * 0
    if T.planar:
        base = index * group_size * positions
        tile = place(base, zero, group_size, zero, positions, positions, T)
    else:
        base = sample * channels * positions + first
        tile = place(base, zero, positions, zero, group_size, channels, T)
    own = channels_between(sample.to(tl.int64), first, first + group_size, channels, T)
    return site_of(tile, own, sample, index, zero, positions, T)


@triton.jit
def _moments(values: tl.tensor, valid: tl.tensor, count: Size, T: tl.constexpr) -> tl.tuple:
    """Returns the mean as two values that add up to it, and the variance."""
    center = divided(_total(values), count, T)
    # The first mean is only as good as float32 sums of large values. `rest` is what it missed.
    rest = divided(_total(tl.where(valid, values - center, 0.0)), count, T)
    deviation = tl.where(valid, values - center - rest, 0.0)
    return center, rest, divided(_total(deviation * deviation), count, T)


@kernel
def forward(
    y: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    operands: Operands,
    sizes: Groups,
    eps: tl.float64,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> None:
    """Computes y = after(z), where z = x_hat · factor + addend and x_hat = (h − mean) · rstd."""
    site = _find(sizes, T)
    tile, slot = site.tile, tl.program_id(0).to(tl.int64) * 2
    values = FORMULAS("h", load(x, tile, T), 0, operands, site, T)
    valid, count = tile.valid, sizes.group_size * sizes.positions
    center, rest, spread = _moments(values, valid, count, T)
    shift = tl.full((), 0, tl.int32)
    if not T.double:  # noqa: SIM102 (The outer condition is decided when compiling.)
        if is_out_of_range(spread, eps):
            shift = shift_for_peak(tl.max(tl.abs(values)), T)
            center, rest, spread = _moments(values * unit_of(shift, T), valid, count, T)
    mean, variance = promoted(joined((center, rest)), -shift, T), promoted(spread, -2 * shift, T)
    tl.store(statistics + slot, mean)
    tl.store(statistics + slot + 1, variance)
    factor, addend, _ = FORMULAS("coefficients", 0, 0, operands, site, T)
    z = _standardized(values, mean, variance, eps, T)[0] * factor + addend
    result = FORMULAS("y", values, z, operands, site, T)
    if total is not None:
        store(total, tile, values, T)
    store(y, tile, result, T)


@kernel
def backward(
    dx: tl.tensor,
    dy: tl.tensor,
    x: tl.tensor,
    statistics: tl.tensor,
    operands: Operands,
    dtotal: tl.tensor,
    sizes: Groups,
    eps: tl.float64,
    T: tl.constexpr,
    FORMULAS: tl.constexpr,
) -> None:
    """Computes dh = rstd · (g − mean_g − x_hat · mean_g_x_hat), where g = dz · factor.

    dz is the gradient of z. Each channel's Σ dz and Σ dz · x_hat give those of addend and factor.
    """
    site = _find(sizes, T)
    tile, slot = site.tile, tl.program_id(0).to(tl.int64) * 2
    mean, variance = tl.load(statistics + slot), tl.load(statistics + slot + 1)
    factor, addend, _ = FORMULAS("coefficients", 0, 0, operands, site, T)
    h = FORMULAS("h", load(x, tile, T), 0, operands, site, T)
    x_hat, rstd, unit = _standardized(h, mean, variance, eps, T)
    x_hat = tl.where(tile.valid, x_hat, 0.0)
    point = Point(h, x_hat * factor + addend, load(dy, tile, T), tile.valid)
    own_sums = FORMULAS("no_sums", 0, 0, operands, site, T)
    dz, own_sums = FORMULAS("early", point, own_sums, operands, site, T)
    sums, products = channel_sums(dz, T), channel_sums(dz * x_hat, T)
    FORMULAS("store_coefficient_gradients", sums, products, operands, site, T)
    if dx is not None:
        g = dz * factor
        count = sizes.group_size * sizes.positions
        mean_g_x_hat, mean_g = _total(g * x_hat) / count, _total(g) / count
        # For a single value, a fused multiply-add would leave a rounding error in place of zero.
        centered = tl.where(count == 1, x_hat, g - (mean_g_x_hat * x_hat + mean_g))
        dh = rstd * centered * unit
        if dtotal is not None:
            dh += load(dtotal, tile, T)
        result, own_sums = FORMULAS("late", point, (dh, own_sums), operands, site, T)
        store(dx, tile, result, T)
    row = (program_index(T) // sizes.groups).to(tl.int64) * sizes.groups * sizes.group_size
    FORMULAS("store_sums", own_sums, row, operands, site, T)


@triton.jit
def _standardized(
    values: tl.tensor, mean: tl.tensor, variance: tl.tensor, eps: tl.float64, T: tl.constexpr
) -> tl.tuple:
    """Returns x_hat, rstd and unit, where rstd · unit = 1 / sqrt(variance + eps)."""
    shift, rstd = rescaled_rstd(mean, variance, eps, T)
    unit = unit_of(shift, T)
    return standardize(values, unit, halves(mean, shift, T), rstd), rstd, unit


@triton.jit
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 1))
