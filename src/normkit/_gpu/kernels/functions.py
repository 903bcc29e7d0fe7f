"""Defines the functions that expressions call, where Triton has none or an inaccurate one.

The vendors' libraries have all of these, but the interpreter cannot call them.
"""

from __future__ import annotations

import triton
import triton.language as tl

from normkit._gpu.kernels.precision import divided as divided
from normkit._gpu.kernels.precision import power_of_two
from normkit._gpu.kernels.precision import root as root

WORD_BITS = tl.constexpr(22)
"""A float32 holds an integer of this many bits exactly, and three such words hold a float64."""

_LN2, _LOG2_E = tl.constexpr(0.6931471805599453), tl.constexpr(1.4426950408889634)
# The first part has so few bits that its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = tl.constexpr(355 / 512), tl.constexpr(_LN2.value - 355 / 512)


@triton.jit
def number(numbers: tl.tuple, INDEX: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """Returns one of the numbers that `number_arguments` has packed."""
    if T.double:
        bits = tl.full((), 0, tl.int64)
        for word in tl.static_range(3):
            digits = tl.full((), numbers[3 * INDEX + word], tl.float32).to(tl.int64)
            bits |= digits << word * WORD_BITS
        value = bits.to(tl.float64, bitcast=True)
    else:
        value = tl.full((), numbers[INDEX], tl.float32)
    return value


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Computes exp(x) from x = n · ln 2 + r.

    In float32, Triton's own function rounds x / ln 2, which loses two digits at x = 80.
    """
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        x = tl.where(x < -110.0, -110.0, tl.where(x > 110.0, 110.0, x))
        n = tl.floor(x * _LOG2_E + 0.5)
        near_one = tl.exp2((x - n * _LN2_HIGH - n * _LN2_LOW) * _LOG2_E)
        whole = n.to(tl.int32)  # Two factors reach from the subnormals to overflow.
        result = near_one * power_of_two(whole >> 1) * power_of_two(whole - (whole >> 1))
    return result


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """Computes log(x), also of a subnormal float32, which NVIDIA's library takes for zero."""
    if x.dtype == tl.float64:
        result = tl.log(x)
    else:
        is_subnormal = x < 2.0**-126
        result = tl.log(tl.where(is_subnormal, x * 2.0**24, x))
        result = tl.where(is_subnormal, result - 24 * _LN2, result)
    return result


@triton.jit
def tanh(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Computes tanh(x) as (1 − e) / (1 + e), where e = exp(−2|x|).

    Near zero it takes the continued fraction x / (1 + x² / (3 + x² / (5 + ...))).
    """
    DEPTH: tl.constexpr = 8 if x.dtype == tl.float64 else 5
    below = tl.full(x.shape, 2 * DEPTH - 1, x.dtype)
    above = tl.full(x.shape, 1, x.dtype)
    for level in tl.static_range(1, DEPTH):
        above, below = below, below * (2 * (DEPTH - level) - 1) + above * (x * x)
    decay = tl.exp(tl.abs(x) * -2.0)
    is_small = tl.abs(x) < 0.625
    # The ratio is rounded correctly, so the result exceeds neither |x| nor 1.
    ratio = divided(tl.where(is_small, above, 1 - decay), tl.where(is_small, below, 1 + decay), T)
    return ratio * tl.where(is_small, x, tl.where(x < 0, -1.0, 1.0))


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Computes C's `pow` for any arguments, in float64, where the logarithm has digits to spare."""
    a, b = tl.broadcast(base.to(tl.float64), exponent.to(tl.float64))
    magnitude = tl.where(tl.abs(a) == 1, 1.0, tl.exp(tl.log(tl.abs(a)) * b))
    is_integer = tl.floor(b) == b
    is_odd = is_integer & (tl.floor(b * 0.5) < b * 0.5)
    signed = tl.where(is_odd & (a.to(tl.int64, bitcast=True) < 0), magnitude * -1.0, magnitude)
    is_undefined = (a < 0) & (a > -float("inf")) & ~is_integer
    return tl.where(b == 0, 1.0, tl.where(is_undefined, float("nan"), signed))
