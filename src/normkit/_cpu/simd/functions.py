"""Computes elementary functions on vectors, to a few ulps of float32 or float64.

This module is the namespace in which the CPU evaluates expressions.
"""

import functools
import math
import sys
from collections.abc import Callable

from normkit._core.activations import by_formula
from normkit._core.primitives import power_by_formula
from normkit._cpu.simd import avx512, neon
from normkit._cpu.simd.fitting import fit, odd_fit
from normkit._cpu.simd.storage import rounded as rounded
from normkit._cpu.simd.trigonometry import cos as cos
from normkit._cpu.simd.trigonometry import sin as sin
from normkit._cpu.simd.vector import F64, Vector, polynomial, where

# erfc is below float64's epsilon from here on.
_ERFC_LIMIT = 6.0
# This is the minimax fit to 2**x on [-1/2, 1/2] that is exact at 0. Its relative error is 1e-7.
_EXP2_FLOAT32 = 1.0, 0.693146978, 0.24022242, 0.0555073375, 0.00967151585, 0.0013264736
# The first part of each ln 2 has so few bits that its product with any exponent is exact.
_LN2_FLOAT32 = 355 / 512, math.log(2) - 355 / 512
_LN2_FLOAT64 = 0.6931471803691238, 1.9082149292705877e-10


def number_like(model: Vector, number: float) -> Vector:
    return model.like(number)


def constant(x: Vector) -> Vector:
    return x


def activate(name: str, z: Vector, *parameter: Vector | float) -> Vector:
    return by_formula(sys.modules[__name__], name, z, *parameter)


def barrier(x: Vector) -> Vector:
    """Keeps LLVM from fusing the operations on either side. It emits no instruction."""
    return x.call("arithmetic.fence")


def divide(a: Vector | float, b: Vector | float) -> Vector | float:
    return a / b


def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    return a.call("fmuladd", b, c)


def fixed_power(x: Vector, power: float) -> Vector:
    return power_by_formula(sys.modules[__name__], x, power)


def sqrt(x: Vector) -> Vector:
    return x.call("sqrt")


def rsqrt(x: Vector) -> Vector:
    return 1 / sqrt(x)


def with_sign_of(x: Vector, magnitude: Vector) -> Vector:
    """Returns sign(x) * magnitude, and zero where x is."""
    return where(x.equals(0), 0, magnitude.call("copysign", x))


def at_most(x: Vector, limit: Vector | float) -> Vector:
    """Clamps x in one instruction and keeps NaN, as `at_least` does too."""
    if neon.clamps_to(limit):
        return x.call("minimum", x.like(limit))
    return where(x > limit, limit, x)


def at_least(x: Vector, limit: Vector | float) -> Vector:
    if neon.clamps_to(limit):
        return x.call("maximum", x.like(limit))
    return where(x < limit, limit, x)


def maximum(a: Vector, b: Vector) -> Vector:
    """Keeps either NaN. Of two zeros it returns the second, as PyTorch's code for x86 does."""
    return where(a.is_nan(), a, at_least(b, a))


def minimum(a: Vector, b: Vector) -> Vector:
    return where(a.is_nan(), a, at_most(b, a))


def _format(x: Vector) -> tuple[int, int]:
    """Returns the mantissa bits and the exponent bias of x's type."""
    return (52, 1023) if x.is_double else (23, 127)


def _exp2_near_zero(x: Vector) -> Vector:
    """Returns 2**x, for x between -1/2 and 1/2."""
    taylor = [math.log(2) ** n / math.factorial(n) for n in range(14)]
    return polynomial(x, taylor if x.is_double else _EXP2_FLOAT32)


def _rounder(x: Vector) -> float:
    """Returns the number whose addition rounds to an integer.

    The sum has that integer as a biased exponent in its low bits.
    """
    mantissa, bias = _format(x)
    return 1.5 * 2.0**mantissa + bias


def _power_of_two(with_rounder: Vector) -> Vector:
    return (with_rounder.bits() << _format(with_rounder)[0]).from_bits()


def exp2(x: Vector) -> Vector:
    """Returns 2**x.

    Without AVX-512, a subnormal result is zero, and one in the last half octave is infinite.
    """
    if avx512.serves(x):
        fraction = avx512.fraction(x)
        return avx512.scaled(_exp2_near_zero(fraction), x - fraction)
    bias = _format(x)[1]
    # The two limits have the exponent bits of zero and of infinity.
    x = at_most(at_least(x, -bias), bias + 1)
    whole = x + _rounder(x)
    return _exp2_near_zero(x - (whole - _rounder(x))) * _power_of_two(whole)


def exp(x: Vector) -> Vector:
    """Returns e**x from x = n · ln 2 + r, with ln 2 in two parts.

    One product would lose a digit at x = 80.
    """
    limit, rounder = (750.0 if x.is_double else 110.0), _rounder(x)
    x = at_most(at_least(x, -limit), limit)
    n = (x * (1 / math.log(2)) + rounder) - rounder
    high, low = _LN2_FLOAT64 if x.is_double else _LN2_FLOAT32
    near_one = _exp2_near_zero(((x - n * high) - n * low) * (1 / math.log(2)))
    if avx512.serves(x):
        return avx512.scaled(near_one, n)
    half = n * 0.5 + rounder  # Two factors reach from the subnormals to overflow.
    return near_one * _power_of_two(half) * _power_of_two((n - (half - rounder)) + rounder)


def sigmoid(z: Vector) -> Vector:
    return 1 / (1 + exp2(z * (-1 / math.log(2))))


def _split(x: Vector) -> tuple[Vector, Vector]:
    """Returns m and the exponent, where x = m · 2**exponent and m is between √½ and √2.

    x must be positive and finite, and not subnormal.
    """
    mantissa, bias = _format(x)
    low = x.like(math.sqrt(0.5)).bits()
    shifted = x.bits() + (x.like(1.0).bits() - low)
    m = ((shifted & (1 << mantissa) - 1) + low).from_bits()
    exponent = (shifted >> mantissa | x.like(2.0**mantissa).bits()).from_bits()
    return m, exponent - (2.0**mantissa + bias)


def _log_series(x: Vector) -> list[float]:
    """Returns ln(m) / s as a polynomial in s², where s = (m − 1) / (m + 1)."""
    return [2 / (2 * n + 1) for n in range(11 if x.is_double else 5)]


def _log2(x: Vector) -> Vector:
    m, exponent = _split(x)
    s = (m - 1) / (m + 1)
    return s * polynomial(s * s, [term / math.log(2) for term in _log_series(x)]) + exponent


def log(x: Vector) -> Vector:
    """With f = m − 1, the series' first term is f − s · f. So ln(x) never exceeds x − 1."""
    mantissa, bias = _format(x)
    is_subnormal = x < 2.0 ** (1 - bias)
    m, exponent = _split(where(is_subnormal, x * 2.0**mantissa, x))
    f = m - 1
    s = f / (m + 1)
    of_m = f - s * (f - s * s * polynomial(s * s, _log_series(x)[1:]))
    found = where(is_subnormal, exponent - mantissa, exponent) * math.log(2) + of_m
    not_positive = where(x < 0, math.nan, x.like(-math.inf))
    return where(x <= 0, not_positive, where(x < math.inf, found, x))


def power(base: Vector, exponent: Vector) -> Vector:
    """Returns a quick power of a base that is not negative.

    Its error grows with the result's exponent.
    """
    logarithm = where(base < math.inf, where(base > 0, _log2(base), -math.inf), base)
    return where(exponent.equals(0), 1, exp2(logarithm * exponent))


def pow(base: Vector, exponent: Vector) -> Vector:
    """Returns C's `pow` of any arguments.

    It computes in float64, where the logarithm has digits to spare.
    """
    a, b = base.to_float(F64), exponent.to_float(F64)
    magnitude = where(abs(a).equals(1), 1, exp(log(abs(a)) * b))
    is_integer = _is_integer(b)
    signed = where(is_integer & ~_is_integer(b * 0.5), magnitude.call("copysign", a), magnitude)
    is_undefined = (a < 0) & (a > -math.inf) & ~is_integer
    found = where(b.equals(0), 1, where(is_undefined, math.nan, signed))
    return found.to_float(base.element)


def _is_integer(x: Vector) -> Vector:
    size, spacing_one = abs(x), 2.0 ** _format(x)[0]
    return (size >= spacing_one) | ((size + spacing_one) - spacing_one).equals(size)


def _odd(x: Vector, function: Callable[[float], float], limit: float, beyond: Vector) -> Vector:
    """Evaluates an odd function, by a polynomial where |x| is under the limit.

    `beyond` is its value at |x|, by a formula that cancels near zero.
    """
    near_zero = x * polynomial(x * x, odd_fit(function, limit, 13 if x.is_double else 5))
    return where(abs(x) < limit, near_zero, beyond.call("copysign", x))


def tanh(x: Vector) -> Vector:
    return _odd(x, math.tanh, 0.625, 1 - 2 / (1 + exp2(abs(x) * (2 / math.log(2)))))


def erf(x: Vector) -> Vector:
    return _odd(x, math.erf, 1.0, 1 - 2 * _upper_tail(abs(x), exp2(x * x * (-1 / math.log(2)))))


@functools.cache
def _tail_fit(degree: int) -> tuple[float, float, list[float]]:
    """Fits erfc(a) * exp(a²) / 2, which is nearly a polynomial in 1 / (2 + a).

    The results are the slope and offset that map 1 / (2 + a) onto [-1, 1], and the coefficients.
    """
    slope = 2 / (1 / 2 - 1 / (2 + _ERFC_LIMIT))
    offset = 1 - slope / 2

    def scaled_tail(u: float) -> float:
        a = slope / (u - offset) - 2
        return math.erfc(a) * math.exp(a * a) / 2

    return slope, offset, fit(scaled_tail, degree)


def _upper_tail(a: Vector, bell: Vector) -> Vector:
    """Returns erfc(a) / 2, given exp(−a²)."""
    slope, offset, coefficients = _tail_fit(19 if a.is_double else 8)
    return bell * polynomial(slope / (at_most(a, _ERFC_LIMIT) + 2) + offset, coefficients)


def normal_cdf(z: Vector) -> Vector:
    tail = _upper_tail(abs(z) * math.sqrt(0.5), exp2(z * z * (-0.5 / math.log(2))))
    return where(z < 0, tail, 1 - tail)
