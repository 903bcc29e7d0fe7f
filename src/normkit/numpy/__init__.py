"""The operators on NumPy arrays. A result keeps its input's dtype and layout.

Each `_vjp` returns the result and a pullback. `pullback(dy)` gives a tuple with one gradient per
positional array, None for an absent one. It reads the inputs again, so leave them unchanged.
"""

from numpy.typing import ArrayLike as _ArrayLike

from normkit._ops.group_norm import GroupNorm as _GroupNorm
from normkit._ops.local_response_norm import LocalResponseNorm as _LocalResponseNorm
from normkit._ops.renorm import Renorm as _Renorm
from normkit._ops.weight_norm import WeightNorm as _WeightNorm
from normkit.numpy import _bridge
from normkit.numpy._memory import Array as _Array

__all__ = [
    "group_norm",
    "group_norm_vjp",
    "local_response_norm",
    "local_response_norm_vjp",
    "renorm",
    "renorm_vjp",
    "weight_norm",
    "weight_norm_vjp",
]


def group_norm(
    x: _ArrayLike,
    num_groups: int,
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    activation: str | None = None,
) -> _Array:
    """Standardize each sample's groups of channels, then scale, shift and activate."""
    return group_norm_vjp(
        x, num_groups, weight, bias, eps, channel_axis=channel_axis, activation=activation
    )[0]


def group_norm_vjp(
    x: _ArrayLike,
    num_groups: int,
    weight: _ArrayLike | None = None,
    bias: _ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    activation: str | None = None,
) -> tuple[_Array, _bridge.Pullback]:
    """`group_norm`, and a pullback to `(dx, dweight, dbias)`."""
    return _bridge.vjp(_GroupNorm, (x, weight, bias), num_groups, eps, channel_axis, activation)


def local_response_norm(
    x: _ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    channel_axis: int = 1,
    convention: str = "torch",
) -> _Array:
    """Damp each value by the squares in a window of `size` neighbouring channels."""
    return local_response_norm_vjp(
        x, size, alpha, beta, k, channel_axis=channel_axis, convention=convention
    )[0]


def local_response_norm_vjp(
    x: _ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    channel_axis: int = 1,
    convention: str = "torch",
) -> tuple[_Array, _bridge.Pullback]:
    """`local_response_norm`, and a pullback to `(dx,)`."""
    return _bridge.vjp(_LocalResponseNorm, (x,), size, alpha, beta, k, channel_axis, convention)


def renorm(x: _ArrayLike, p: float, axis: int, max_norm: float) -> _Array:
    """Scale each slice along `axis` whose p-norm exceeds `max_norm` down to it."""
    return renorm_vjp(x, p, axis, max_norm)[0]


def renorm_vjp(
    x: _ArrayLike, p: float, axis: int, max_norm: float
) -> tuple[_Array, _bridge.Pullback]:
    """`renorm`, and a pullback to `(dx,)`."""
    return _bridge.vjp(_Renorm, (x,), p, axis, max_norm)


def weight_norm(v: _ArrayLike, g: _ArrayLike, axis: int | None = 0) -> _Array:
    """`g * v / norm(v)`, with the norm over every axis but `axis`, or over all for None."""
    return weight_norm_vjp(v, g, axis)[0]


def weight_norm_vjp(
    v: _ArrayLike, g: _ArrayLike, axis: int | None = 0
) -> tuple[_Array, _bridge.Pullback]:
    """`weight_norm`, and a pullback to `(dv, dg)`."""
    return _bridge.vjp(_WeightNorm, (v, g), axis)
