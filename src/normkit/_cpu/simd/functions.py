"""Elementary functions on vectors, accurate to a few ulps of float32 or float64.

This module is the namespace of the chain's formulas on the CPU.
"""

import functools
import math
import sys
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import chebyshev

from normkit._core.activations import by_formula
from normkit._cpu.simd import avx512
from normkit._cpu.simd.storage import rounded as rounded
from normkit._cpu.simd.vector import Vector, where

# erfc is below float64's epsilon from here on.
_ERFC_LIMIT = 6.0
# The minimax fit to 2**x on [-1/2, 1/2] that is exact at 0. Its relative error is 1e-7.
_EXP2_FLOAT32 = 1.0, 0.693146978, 0.24022242, 0.0555073375, 0.00967151585, 0.0013264736


def ones_like(x: Vector) -> Vector:
    return x.like(1.0)


def activate(name: str, z: Vector, *parameter: Vector) -> Vector:
    return by_formula(sys.modules[__name__], name, z, *parameter)


def sqrt(x: Vector) -> Vector:
    return x.call("sqrt")


def with_sign_of(x: Vector, magnitude: Vector) -> Vector:
    """sign(x) * magnitude, and zero where x is."""
    return where(x.equals(0), 0, magnitude.call("copysign", x))


def at_most(x: Vector, limit: float) -> Vector:
    """Keeps NaN, as does `at_least`. Each is one instruction on x86."""
    return where(x > limit, limit, x)


def at_least(x: Vector, limit: float) -> Vector:
    return where(x < limit, limit, x)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = x.like(float(coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        result = result * x + float(coefficient)
    return result


def _format(x: Vector) -> tuple[int, int]:
    """Mantissa bits and exponent bias."""
    return (52, 1023) if x.is_double else (23, 127)


def exp2(x: Vector) -> Vector:
    if avx512.serves(x):
        fraction = avx512.fraction(x)
        return avx512.scaled(_polynomial(fraction, _EXP2_FLOAT32), x - fraction)
    mantissa, bias = _format(x)
    # The two limits have the exponent bits of zero and of infinity.
    x = at_most(at_least(x, -bias), bias + 1)
    # Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    rounder = 1.5 * 2.0**mantissa + bias
    whole = x + rounder
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(14)]
    series = taylor if x.is_double else _EXP2_FLOAT32
    return _polynomial(x - (whole - rounder), series) * (whole.bits() << mantissa).from_bits()


def exp(x: Vector, factor: float = 1.0) -> Vector:
    """e to the power of factor * x."""
    return exp2(x * (factor / math.log(2)))


def sigmoid(z: Vector) -> Vector:
    return 1 / (1 + exp(z, -1))


def _log2(x: Vector) -> Vector:
    """For positive, finite x."""
    mantissa, bias = _format(x)
    # Split x into 2**exponent * m, with m between sqrt(1/2) and sqrt(2).
    low = x.like(math.sqrt(0.5)).bits()
    shifted = x.bits() + (x.like(1.0).bits() - low)
    m = ((shifted & (1 << mantissa) - 1) + low).from_bits()
    exponent = (shifted >> mantissa | x.like(2.0**mantissa).bits()).from_bits()
    s = (m - 1) / (m + 1)
    series = [2 / math.log(2) / (2 * n + 1) for n in range(11 if x.is_double else 5)]
    return s * _polynomial(s * s, series) + (exponent - (2.0**mantissa + bias))


def power(base: Vector, exponent: Vector) -> Vector:
    """For a base that is not negative."""
    logarithm = where(base < math.inf, where(base > 0, _log2(base), -math.inf), base)
    return where(exponent.equals(0), 1, exp2(logarithm * exponent))


@functools.cache
def _tail_fit(degree: int) -> tuple[float, float, list[float]]:
    """erfc(a) * exp(a²) is nearly a polynomial in 1 / (2 + a), which u maps onto [-1, 1]."""
    slope = 2 / (1 / 2 - 1 / (2 + _ERFC_LIMIT))
    offset = 1 - slope / 2

    def scaled_tail(u: float) -> float:
        a = slope / (u - offset) - 2
        return math.erfc(a) * math.exp(a * a) / 2

    fit = chebyshev.chebinterpolate(np.vectorize(scaled_tail), degree)
    return slope, offset, chebyshev.cheb2poly(fit).tolist()


def normal_distribution(z: Vector) -> tuple[Vector, Vector]:
    """The standard normal distribution function at z, and its density."""
    slope, offset, coefficients = _tail_fit(19 if z.is_double else 8)
    u = slope / (at_most(abs(z) * math.sqrt(0.5), _ERFC_LIMIT) + 2) + offset
    bell = exp(z * z, -0.5)
    tail = bell * _polynomial(u, coefficients)
    return where(z < 0, tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))
