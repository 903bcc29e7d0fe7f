"""Makes float32 arithmetic as accurate as statistics need.

Consumer cards run float64 instructions, conversions included, at 1/64 of float32's rate.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def narrow(value: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Converts a value to the dtype of arithmetic."""
    return value.to(tl.float64) if T.double else value.to(tl.float32)


@triton.jit
def exact(number: tl.tensor) -> tl.tensor:
    """Returns a float argument as a float64. The interpreter would make it float32."""
    return tl.full((), number, tl.float64)


@triton.jit
def exponent_of(value: tl.tensor) -> tl.tensor:
    """Reads floor(log2(|value|)) from a value's bits. Zero counts as the smallest number."""
    if value.dtype == tl.float64:
        exponent = ((value.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF) - 1023
    else:
        exponent = (value.to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
    return exponent


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Returns 2**exponent as a float32, clamped to the normal range."""
    biased = tl.minimum(tl.maximum(exponent, -126), 127) + 127
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def halves(value: tl.tensor, shift: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Cuts value * 2**shift into two values in the dtype of arithmetic that add up to it."""
    if T.double:
        high = narrow(value, T)
        low = tl.full(high.shape, 0.0, high.dtype)
    elif value.dtype != tl.float64:
        high = value * power_of_two(shift >> 1) * power_of_two(shift - (shift >> 1))
        low = tl.full(high.shape, 0.0, high.dtype)
    else:
        bits = value.to(tl.int64, bitcast=True)
        upper, lower = (bits >> 32).to(tl.int32), bits.to(tl.int32)
        stored = upper >> 20 & 0x7FF
        exponent = tl.where(stored == 0x7FF, 255, stored - (1023 - 127) + shift)
        exponent = tl.where(stored == 0, 0, exponent)
        unit = upper >> 31 << 31 | tl.minimum(tl.maximum(exponent, 0), 255) << 23
        is_normal = (exponent > 0) & (exponent < 255)
        has_digits = is_normal | (stored == 0x7FF)  # A NaN stays one.
        digits = tl.where(has_digits, (upper & 0xFFFFF) << 3 | lower >> 29 & 7, 0)
        high = (unit | digits).to(tl.float32, bitcast=True)
        rest = (lower & 0x1FFFFFFF).to(tl.float32) * 2.0**-52
        low = tl.where(is_normal, unit.to(tl.float32, bitcast=True) * rest, 0.0)
    return high, low


@triton.jit
def demoted(value: tl.tensor, shift: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns value * 2**shift in the dtype of arithmetic, without a float64 instruction."""
    high, low = halves(value, shift, T)
    return high + low


@triton.jit
def _widened(value: tl.tensor) -> tl.tensor:
    """Converts a float32 to a float64 by putting its bits together."""
    is_subnormal = exponent_of(value) == -127
    normal = tl.where(is_subnormal, value * 2.0**24, value)
    bits, exponent = normal.to(tl.int32, bitcast=True), exponent_of(normal)
    stored = exponent + tl.where(is_subnormal, 1023 - 24, 1023)
    stored = tl.where(exponent == -127, 0, tl.where(exponent == 128, 0x7FF, stored))
    sign_and_exponent = (bits >> 31 << 11 | stored).to(tl.int64) << 52
    return (sign_and_exponent | (bits & 0x7FFFFF).to(tl.int64) << 29).to(tl.float64, bitcast=True)


@triton.jit
def promoted(value: tl.tensor, shift: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Returns value * 2**shift as a float64, without a float64 instruction."""
    wide = value if value.dtype == tl.float64 else _widened(value)
    if not T.double:
        bits, exponent = wide.to(tl.int64, bitcast=True), exponent_of(wide)
        shift = tl.where((exponent > -1023) & (exponent < 1024), shift, 0)
        wide = (bits + (shift.to(tl.int64) << 52)).to(tl.float64, bitcast=True)
    return wide


@triton.jit
def moved(pair: tl.tuple, distance: tl.tensor) -> tl.tuple:
    """Adds a distance to a pair. The new pair's second value takes up the rounding error."""
    high, low = pair
    total = high + distance
    taken = total - high
    return total, low + ((high - (total - taken)) + (distance - taken))


@triton.jit
def total_of(pair: tl.tuple) -> tl.tensor:
    """Adds up a pair. It leaves out the rounding error of an infinite sum, which is NaN."""
    high, low = pair
    return tl.where(tl.abs(high) < float("inf"), high + low, high)


@triton.jit
def joined(pair: tl.tuple) -> tl.tensor:
    high, low = pair
    return high.to(tl.float64) + low.to(tl.float64)


@triton.jit
def divided(value: tl.tensor, by: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Divides with correct rounding. In float32, Triton's usual `/` and `sqrt` are estimates."""
    value, by = tl.broadcast(narrow(value, T), narrow(by, T))
    return value / by if T.double else tl.div_rn(value, by)


@triton.jit
def root(value: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.sqrt(value) if T.double else tl.sqrt_rn(value)


@triton.jit
def reciprocal(value: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return divided(tl.full(value.shape, 1.0, value.dtype), value, T)
