"""Keeps float32 formulas in range: they work on x * unit, where unit is 1 for ordinary values."""

import math
from typing import Generic, NamedTuple

from normkit._ops.namespace import BasicNamespace, TensorT, absolute

# The second derivative of an inverse root takes the fifth power of this.
_ORDINARY = 2.0**20
_LARGEST_UNIT = 2.0**120
_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = 2.0**-149, (2 - 2.0**-23) * 2.0**127


class Rescaled(NamedTuple, Generic[TensorT]):
    """Float64 and empty groups need no rescaling, and get plain numbers."""

    values: TensorT  # These are (x - origin) * unit.
    origin: TensorT | float
    unit: TensorT | float
    eps: TensorT | float  # This is eps * unit².


def masked(
    xp: BasicNamespace[TensorT], values: TensorT, mask: TensorT | None, fill: float = 0.0
) -> TensorT:
    return values if mask is None else xp.where(mask, values, fill)


def unit_for(xp: BasicNamespace[TensorT], spread: TensorT) -> TensorT:
    """Returns a factor that brings values of about this magnitude near 1."""
    is_extreme = (spread > _ORDINARY) | (spread < 1 / _ORDINARY)
    clipped = xp.at_least(xp.at_most(spread, _LARGEST_UNIT), 1 / _LARGEST_UNIT)
    return xp.where(is_extreme, 1 / clipped, 1.0)


def rescaled(
    xp: BasicNamespace[TensorT],
    x: TensorT,
    axes: list[int],
    eps: float,
    centered: bool,
    mask: TensorT | None = None,
) -> Rescaled[TensorT]:
    """Rescales x for a variance over these axes, or without `centered` for a mean square.

    Where `mask` is false lies padding. It is zero in x, stays zero, and is no part of the spread.
    """
    if xp.dtype_name(x) == "float64" or any(x.shape[axis] == 0 for axis in axes):
        return Rescaled(x, origin=0.0, unit=1.0, eps=eps)
    fixed = xp.constant(x)
    # eps is scaled through its root, since unit² alone may overflow.
    eps_root = max(math.sqrt(abs(eps)), _SMALLEST_FLOAT32) if eps else 0.0
    origin: TensorT | float = 0.0
    if centered:
        half_max = xp.max(masked(xp, fixed, mask, -_LARGEST_FLOAT32), axes) / 2
        half_min = xp.max(masked(xp, -fixed, mask, -_LARGEST_FLOAT32), axes) / -2
        unit = unit_for(xp, xp.at_least(half_max - half_min, eps_root))
        origin = xp.where((unit != 1) | (absolute(half_max) > _ORDINARY), half_max + half_min, 0.0)
        x = masked(xp, x - origin, mask)
    else:
        unit = unit_for(xp, xp.at_least(xp.max(absolute(fixed), axes), eps_root))
    return Rescaled(x * unit, origin, unit, eps=math.copysign(1, eps) * (unit * eps_root) ** 2)
