"""The formulas of renorm and weight norm, for the kernels of both devices.

    y = x · scale
    dx = scale · (dy − x_coefficient · direction)

`target` is the norm that a slice is scaled to: weight norm's gain if `has_gain`, and otherwise
renorm's `max_norm`. `dot` is a slice's Σ dy · x. `kind` is the class of p: "1", "2", "max" or
"general". A device may also give a larger whole p, such as "3", whose powers then multiply out.
"""

import functools
import operator
from typing import Any

Namespace = Any
"""A namespace holds a device's functions, such as `where`."""

Value = Any
"""A value is a SIMD vector on the CPU, and a traced symbol on a GPU."""


def has_constant_scale(norm: Value, target: Value, has_gain: bool) -> Value:
    """Weight norm makes a slice of zeros zero, and renorm leaves a slice within its limit alone."""
    return norm.equals(0) if has_gain else ~(norm > target)


def scale(xp: Namespace, norm: Value, target: Value, eps: Value, has_gain: bool) -> Value:
    is_constant = has_constant_scale(norm, target, has_gain)
    if has_gain:
        return xp.where(is_constant, 0, target / norm)
    return xp.where(is_constant, 1, target / (norm + eps))


def gain_gradient(xp: Namespace, dot: Value, norm: Value) -> Value:
    return xp.where(norm.equals(0), 0, dot / norm)


def x_coefficient(
    xp: Namespace, dot: Value, norm: Value, eps: Value, ties: Value, is_constant: Value, kind: str
) -> Value:
    """Returns dot / (norm + eps), times the factor that makes `direction` the norm's gradient."""
    coefficient = dot / (norm + eps)
    if kind == "2":  # The direction is x, and not x / norm.
        coefficient = coefficient / norm
    elif kind == "max":  # The elements that tie for the maximum share its gradient.
        coefficient = coefficient / ties
    return xp.where(is_constant, 0, coefficient)


def direction(xp: Namespace, x: Value, norm: Value, p: Value, kind: str) -> Value:
    """Returns the norm's gradient, or a multiple of it that is cheaper to compute."""
    if kind == "2":
        return x
    if kind == "1":
        return xp.with_sign_of(x, xp.number_like(x, 1.0))
    if kind == "max":
        return xp.with_sign_of(x, tie(xp, x, norm))
    return xp.with_sign_of(x, raised(xp, abs(x) / norm, p, kind, less=1))


def tie(xp: Namespace, x: Value, norm: Value) -> Value:
    """Returns 1 for an element that has its slice's largest magnitude, and 0 for any other."""
    return xp.where(abs(x).equals(norm), xp.number_like(x, 1.0), 0)


def raised(xp: Namespace, base: Value, p: Value, kind: str, less: int = 0) -> Value:
    """Returns base ** (p − less)."""
    if kind.isdecimal():
        return functools.reduce(operator.mul, [base] * (int(kind) - less))
    return xp.power(base, p - less)
