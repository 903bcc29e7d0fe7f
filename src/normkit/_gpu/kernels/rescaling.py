"""Keeps float32 arithmetic in range, whatever the magnitude of the input.

Kernels apply statistics to x * unit, where unit = 2**shift is exact and brings the spread near 1.
That leaves the whole range to weights and gradients. Where kernels subtract a mean, the product is
part of the same instruction. They measure x as it is, and take a sum of squares that comes out of
range again, on a branch of its own. Statistics are stored without the unit, in float64.
"""

from __future__ import annotations

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import (
    demoted,
    exact,
    exponent_of,
    power_of_two,
    reciprocal,
    root,
)


@triton.jit
def unit_of(shift: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return 1.0 if T.double else power_of_two(shift)


@triton.jit
def shift_for(exponent: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns the shift that brings a spread of about 2**exponent near 1."""
    shift = tl.minimum(tl.maximum(-exponent, -126), 126)
    return shift * 0 if T.double else shift


@triton.jit
def limited(shift: tl.tensor, mean: tl.tensor) -> tl.tensor:
    """Caps a shift, so that a constant group, whose spread is only eps, does not overflow."""
    return tl.minimum(shift, tl.maximum(64 - exponent_of(mean), 0))


@triton.jit
def headroom_bits(shift: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Returns how far to lower the shift, so that x * unit overflows only if x_hat * factor does.

    Running statistics do not bound x_hat, which a small factor may bring back into range.
    """
    to_lift_the_factor = 1 - exponent_of(factor)
    to_a_unit_of_one_half = shift + 1  # At that unit, no finite input overflows.
    return tl.maximum(tl.minimum(to_lift_the_factor, to_a_unit_of_one_half), 0)


@triton.jit
def is_out_of_range(squares: tl.tensor, eps: tl.float64) -> tl.tensor:
    """Returns whether a sum of squares may have overflowed, or lost what matters beside eps."""
    is_tiny = (squares < 2.0**-64) & (exponent_of(exact(eps)) < -80)
    return ~(squares < 2.0**100) | is_tiny


@triton.jit
def any_of(condition: tl.tensor) -> tl.tensor:
    return tl.max(condition.to(tl.int32)) != 0


@triton.jit
def shift_for_peak(peak: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns the shift for a largest magnitude, or zero for an infinity or a NaN."""
    return tl.where(peak < float("inf"), shift_for(exponent_of(peak), T), 0)


@triton.jit
def split_rstd(variance: tl.tensor, eps: tl.float64, T: tl.constexpr) -> tl.tuple:
    """Returns 1 / sqrt(variance + eps) as a value near 1, and the power of two that divides it."""
    half = tl.maximum(exponent_of(variance), exponent_of(exact(eps))) >> 1
    total = demoted(variance, -2 * half, T) + demoted(exact(eps), -2 * half, T)
    return reciprocal(root(total, T), T), half


@triton.jit
def rescaled_rstd(
    mean: tl.tensor, variance: tl.tensor, eps: tl.float64, T: tl.constexpr
) -> tl.tuple:
    """Returns a shift, and 1 / sqrt(variance + eps) for the input times that shift's unit."""
    near_one, half = split_rstd(variance, eps, T)
    shift = limited(shift_for(half, T), mean)
    return shift, near_one * unit_of(tl.minimum(-half - shift, 100), T)
