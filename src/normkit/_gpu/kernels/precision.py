"""Float32 arithmetic that is as accurate as statistics need.

Consumer cards run float64 instructions, conversions included, at 1/64 of float32's rate.
"""

from __future__ import annotations

from typing import Any

import triton
import triton.language as tl


@triton.jit
def narrow(value: tl.tensor, T: tl.constexpr) -> Any:
    """To the dtype of arithmetic."""
    return value.to(tl.float64) if T.double else value.to(tl.float32)


@triton.jit
def exact(number: tl.tensor) -> Any:
    """A float argument as float64. The interpreter would make it float32."""
    return tl.full((), number, tl.float64)


@triton.jit
def halves(value: tl.tensor, T: tl.constexpr) -> Any:
    """Two values in the dtype of arithmetic that add up to this one, cut from its bits."""
    if T.double or value.dtype != tl.float64:
        high = narrow(value, T)
        low = tl.full(high.shape, 0.0, high.dtype)
    else:
        bits = value.to(tl.int64, bitcast=True)
        upper, lower = (bits >> 32).to(tl.int32), bits.to(tl.int32)
        exponent = (upper >> 20 & 0x7FF) - (1023 - 127)
        unit = upper >> 31 << 31 | tl.minimum(tl.maximum(exponent, 0), 255) << 23
        is_normal = (exponent > 0) & (exponent < 255)
        has_digits = is_normal | (exponent == 0x7FF - (1023 - 127))  # A NaN stays one.
        digits = tl.where(has_digits, (upper & 0xFFFFF) << 3 | lower >> 29 & 7, 0)
        high = (unit | digits).to(tl.float32, bitcast=True)
        rest = (lower & 0x1FFFFFFF).to(tl.float32) * 2.0**-52
        low = tl.where(is_normal, unit.to(tl.float32, bitcast=True) * rest, 0.0)
    return high, low


@triton.jit
def demoted(value: tl.tensor, T: tl.constexpr) -> Any:
    """As `narrow`, without a float64 instruction."""
    high, low = halves(value, T)
    return high + low


@triton.jit
def moved(pair: tl.tuple, distance: tl.tensor) -> Any:
    """A pair that adds up to this one and the distance. The second takes the rounding error."""
    high = pair[0] + distance
    taken = high - pair[0]
    return high, pair[1] + ((pair[0] - (high - taken)) + (distance - taken))


@triton.jit
def total_of(pair: tl.tuple) -> Any:
    """The rounding error of an infinite sum is NaN."""
    return tl.where(tl.abs(pair[0]) < float("inf"), pair[0] + pair[1], pair[0])


@triton.jit
def joined(pair: tl.tuple) -> Any:
    return pair[0].to(tl.float64) + pair[1].to(tl.float64)


@triton.jit
def divided(value: tl.tensor, by: tl.tensor, T: tl.constexpr) -> Any:
    """Rounded correctly, as is `root`. In float32, Triton's usual forms are estimates."""
    value, by = tl.broadcast(narrow(value, T), narrow(by, T))
    return value / by if T.double else tl.div_rn(value, by)


@triton.jit
def root(value: tl.tensor, T: tl.constexpr) -> Any:
    return tl.sqrt(value) if T.double else tl.sqrt_rn(value)


@triton.jit
def inverse(value: tl.tensor, T: tl.constexpr) -> Any:
    return divided(tl.full(value.shape, 1.0, value.dtype), value, T)


@triton.jit
def inverse_std_of(variance: tl.tensor, eps: tl.float64, T: tl.constexpr) -> Any:
    return inverse(root(demoted(variance, T) + demoted(exact(eps), T), T), T)
