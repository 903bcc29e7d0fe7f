"""The formulas that merge partial means and variances, for the kernels of both devices.

Each is plain arithmetic, so Numba can compile it, and it runs on SIMD vectors and Triton's symbols.
"""

from typing import Any

Value = Any
"""A value is a float64, or a device's vector of them."""


def sums_around_anchor(count: Value, distance: Value, squares: Value) -> tuple[Value, Value]:
    """Returns Σ (x − anchor) and Σ (x − anchor)² over a part that has `count` values.

    `distance` is the part's mean less the anchor, and `squares` is Σ (x − the part's mean)². The
    anchor is the mean of one of the parts, so that a constant group comes out exact.
    """
    return count * distance, squares + count * distance * distance


def mean_and_variance(
    anchor: Value, distances: Value, squares: Value, share: Value
) -> tuple[Value, Value]:
    """Returns a group's moments, given the totals of `sums_around_anchor` and share = 1 / count.

    Rounding can leave the variance just below zero.
    """
    offset = distances * share
    return anchor + offset, squares * share - offset * offset


def with_part(
    mean: Value, variance: Value, part_mean: Value, part_variance: Value, share: Value
) -> tuple[Value, Value]:
    """Returns the moments after one more part, which has this share of all the values so far."""
    distance = part_mean - mean
    earlier = (1 - share) * (variance + share * distance * distance)
    return mean + share * distance, earlier + share * part_variance


def running_average(running: Value, new: Value, momentum: Value) -> Value:
    return (1 - momentum) * running + momentum * new
