"""Fits polynomials to smooth functions, when a kernel is compiled."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction


def fit(
    function: Callable[[float], float], degree: int, low: float = -1.0, high: float = 1.0
) -> list[float]:
    """Interpolates a function at an interval's Chebyshev points.

    The coefficients run from the constant term up. Newton's form is computed in fractions. In
    floats it would lose the last digit of float64.
    """
    count = degree + 1
    middle, radius = (high + low) / 2, (high - low) / 2
    angles = [math.pi * (i + 0.5) / count for i in range(count)]
    points = [Fraction(middle + radius * math.cos(angle)) for angle in angles]
    differences = [Fraction(function(float(point))) for point in points]
    for order in range(1, count):
        for i in reversed(range(order, count)):
            differences[i] = (differences[i] - differences[i - 1]) / (points[i] - points[i - order])
    coefficients: list[Fraction] = []
    for point, difference in zip(reversed(points), reversed(differences), strict=True):
        # This multiplies the polynomial by (u − point), and adds the difference.
        raised, same = [difference, *coefficients], [*coefficients, Fraction(0)]
        coefficients = [a - point * b for a, b in zip(raised, same, strict=True)]
    return [float(coefficient) for coefficient in coefficients]


@functools.cache
def odd_fit(function: Callable[[float], float], limit: float, degree: int) -> list[float]:
    """Fits function(x) / x, for |x| up to the limit, as a polynomial in x².

    The constant term is the slope at zero, so the sine and the tanh of a tiny x are x itself.
    """

    def ratio(square: float) -> float:
        return function(math.sqrt(square)) / math.sqrt(square)

    return [ratio(2.0**-100), *fit(ratio, degree, 0.0, limit**2)[1:]]
