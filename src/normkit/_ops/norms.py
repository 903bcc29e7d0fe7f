"""The formulas of p-norms over some axes, and of their gradients."""

import math

from normkit._core.slots import WIDE_DTYPES
from normkit._ops.namespace import BasicNamespace, TensorT

# Outside this range of p, a power or a root magnifies float32's rounding beyond the error bound.
_LOWEST_FLOAT32_P, _HIGHEST_FLOAT32_P = 0.5, 4.0


def compute_dtype(p: float, dtype: str) -> str:
    is_mild = _LOWEST_FLOAT32_P <= p <= _HIGHEST_FLOAT32_P or p == math.inf
    return "float32" if is_mild and dtype not in WIDE_DTYPES else "float64"


def norm(xp: BasicNamespace[TensorT], x: TensorT, p: float, axes: list[int]) -> TensorT:
    """Returns (Σ |x|^p)^(1/p). It is a count of nonzeros for p = 0, and an extreme for p = ±inf."""
    magnitude = x * xp.sign(xp.constant(x))
    if p == 0:
        return xp.sum(xp.cast_like(x != 0, x), axes)
    if p in (math.inf, -math.inf):
        ties = _ties(xp, magnitude, p, axes)
        return xp.sum(xp.where(ties != 0, magnitude, 0.0), axes) / xp.sum(ties, axes)
    # Relative to the value that weighs most, no power overflows.
    extreme = _extreme(xp, magnitude, p, axes)
    unit = xp.where((extreme > 0) & (extreme < math.inf), extreme, 1.0)
    if p == 2:
        return unit * xp.sum((x / unit) * (x / unit), axes) ** 0.5
    powers = xp.power(xp.where(x != 0, magnitude / unit, 1.0), p)
    return unit * xp.power(
        xp.sum(xp.where(x != 0, powers, 0.0 if p > 0 else math.inf), axes), 1 / p
    )


def direction(
    xp: BasicNamespace[TensorT], x: TensorT, norm: TensorT, p: float, axes: list[int]
) -> TensorT:
    """Returns the gradient of a nonzero norm, sign · (|x| / norm)^(p − 1). Ties share it."""
    if p == 2:
        return x / norm
    sign = xp.sign(xp.constant(x))
    if p == 0:
        return sign * 0
    if p in (math.inf, -math.inf):
        ties = _ties(xp, x * sign, p, axes)
        return sign * ties / xp.sum(ties, axes)
    return sign * xp.power(xp.where(x != 0, x * sign / norm, 1.0), p - 1)


def _extreme(xp: BasicNamespace[TensorT], magnitude: TensorT, p: float, axes: list[int]) -> TensorT:
    fixed = xp.constant(magnitude)
    return xp.max(fixed, axes) if p > 0 else -xp.max(-fixed, axes)


def _ties(xp: BasicNamespace[TensorT], magnitude: TensorT, p: float, axes: list[int]) -> TensorT:
    """Returns 1 where the magnitude is the extreme one, and 0 elsewhere."""
    return xp.cast_like(magnitude == _extreme(xp, magnitude, p, axes), magnitude)
