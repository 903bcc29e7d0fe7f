"""Fits polynomials to smooth functions, when a kernel is compiled."""

import math
from collections.abc import Callable
from fractions import Fraction


def fit(function: Callable[[float], float], degree: int) -> list[float]:
    """Coefficients, from the constant term up, that interpolate at Chebyshev points of [−1, 1].

    Newton's form is computed in fractions. In floats it would lose the last digit of float64.
    """
    count = degree + 1
    points = [Fraction(math.cos(math.pi * (i + 0.5) / count)) for i in range(count)]
    differences = [Fraction(function(float(point))) for point in points]
    for order in range(1, count):
        for i in reversed(range(order, count)):
            differences[i] = (differences[i] - differences[i - 1]) / (points[i] - points[i - order])
    coefficients: list[Fraction] = []
    for point, difference in zip(reversed(points), reversed(differences), strict=True):
        # Times (u − point), plus the difference.
        raised, same = [difference, *coefficients], [*coefficients, Fraction(0)]
        coefficients = [high - point * low for high, low in zip(raised, same, strict=True)]
    return [float(coefficient) for coefficient in coefficients]
