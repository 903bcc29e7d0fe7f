"""Winograd's transforms along one axis, as matrices that follow from their points.

F(m, r) gives m results of a filter of length r from m + r − 1 products (Lavin and Gray, 2016):

    results = for_outputs · ((for_filters · filter) ∘ (for_inputs · inputs))

The points decide the rounding error. Those here are the best of a search among short binary
fractions, which keep `for_inputs` and `for_outputs` exact in float32. The search weighs the worst
pair of a result and a weight, since one weight may outweigh all others.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

Coefficients = list[list[float]]


def transposed(matrix: Coefficients) -> Coefficients:
    return [list(column) for column in zip(*matrix, strict=True)]


class Transform(NamedTuple):
    outputs: int
    """A tile has this many results along the axis."""
    length: int
    """The filter, or each tap of a longer one, has this many weights along the axis."""
    finite_points: tuple[float, ...]
    """The last point is always infinity, and is not listed."""

    @property
    def points(self) -> int:
        """The count of products, which is also that of a tile's inputs."""
        return self.outputs + self.length - 1

    @property
    def for_inputs(self) -> Coefficients:
        rows = [[*_with_roots(self._others(point)), 0.0] for point in self.finite_points]
        return [*rows, _with_roots(self.finite_points)]

    @property
    def for_filters(self) -> Coefficients:
        divisors = [math.prod(p - q for q in self._others(p)) for p in self.finite_points]
        rows = zip(self._powers(self.length), [*divisors, 1.0], strict=True)
        return [[power / divisor for power in row] for row, divisor in rows]

    @property
    def for_outputs(self) -> Coefficients:
        return transposed(self._powers(self.outputs))

    def _others(self, point: float) -> list[float]:
        return [other for other in self.finite_points if other != point]

    def _powers(self, count: int) -> Coefficients:
        """Returns the matrix that evaluates a polynomial of `count` coefficients at each point."""
        rows = [[float(point**power) for power in range(count)] for point in self.finite_points]
        return [*rows, [0.0] * (count - 1) + [1.0]]


def _with_roots(roots: Sequence[float]) -> list[float]:
    """Returns the coefficients of the product of all (x − root), from the constant term up."""
    found = [Fraction(1)]
    for root in roots:
        pairs = zip([Fraction(0), *found], [*found, Fraction(0)], strict=True)
        found = [a - Fraction(root) * b for a, b in pairs]
    return [float(each) for each in found]


def _both_signs(*sizes: float) -> tuple[float, ...]:
    return tuple(signed for size in sizes for signed in (size, -size))


IDENTITY = Transform(1, 1, ())
F2_3 = Transform(2, 3, (0, *_both_signs(1)))
F4_3 = Transform(4, 3, (0, *_both_signs(3 / 4, 21 / 16)))
# Along two axes, the error of this one would be 7e-6 of the largest result.
F6_3 = Transform(6, 3, (0, *_both_signs(9 / 16, 1, 7 / 4)))
F4_4 = Transform(4, 4, _both_signs(1 / 4, 7 / 8, 7 / 4))
F4_5 = Transform(4, 5, (0, *_both_signs(9 / 16, 1, 7 / 4)))


class Tiling(NamedTuple):
    """How a filter is applied: a transform down and one across, and a sum over taps.

    A volume's taps are its filter's planes. A sequence's are pieces of its filter, each as long as
    a tile, so that tap j of tile t reads the transformed tile t + j.
    """

    down: Transform
    across: Transform
    taps: int

    @property
    def points(self) -> int:
        return self.down.points * self.across.points


DIRECT = Tiling(IDENTITY, IDENTITY, 1)
"""This serves any filter and stride. A tile is one result, whose inputs are laid side by side."""


def tilings_for(filter_shape: Sequence[int]) -> list[Tiling]:
    """Returns the transforms that serve a filter and keep the error bound. There may be none."""
    match tuple(filter_shape):
        case (3, 3) | (1, 3, 3):
            return [Tiling(each, each, 1) for each in (F4_3, F2_3)]
        case (3, 3, 3):
            return [Tiling(each, each, 3) for each in (F4_3, F2_3)]
        case (3,):
            return [Tiling(IDENTITY, F6_3, 1)]
        case (5,):
            return [Tiling(IDENTITY, F4_5, 1)]
        case (length,) if 3 < length <= 16:
            return [Tiling(IDENTITY, F4_4, math.ceil(length / F4_4.length))]
    return []
