"""The public functions for weights: renorm, weight norm and spectral norm."""

from numpy.typing import ArrayLike

from normkit import _ops
from normkit.numpy import _bridge, _spectral
from normkit.numpy._memory import Array
from normkit.numpy._pullbacks import Pullback
from normkit.numpy._signatures import result_of


def renorm_vjp(
    x: ArrayLike, p: float, axis: int, max_norm: float, *, out: Array | None = None
) -> tuple[Array, Pullback]:
    """`renorm`, and a pullback to `(dx,)`."""
    attributes = {"p": p, "axis": axis, "max_norm": max_norm}
    return _bridge.vjp(_ops.Renorm, dict(x=x), ("x",), attributes, out)


def weight_norm_vjp(v: ArrayLike, g: ArrayLike, axis: int | None = 0) -> tuple[Array, Pullback]:
    """`weight_norm`, and a pullback to `(dv, dg)`."""
    return _bridge.vjp(_ops.WeightNorm, dict(x=v, gain=g), ("x", "gain"), {"axis": axis})


def spectral_norm_vjp(
    weight: ArrayLike,
    u: Array,
    v: Array,
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    *,
    axis: int = 0,
) -> tuple[Array, Pullback]:
    """`spectral_norm`, and a pullback to `(dweight, None, None)`."""
    u, v = _spectral.iterate(weight, u, v, n_power_iterations, eps, axis)
    return _bridge.vjp(_ops.SpectralNorm, dict(x=weight, u=u, v=v), ("x", "u", "v"), {"axis": axis})


renorm = result_of(
    renorm_vjp, "Scale each slice along `axis` whose p-norm exceeds `max_norm` down to it."
)
weight_norm = result_of(
    weight_norm_vjp,
    "`g * v / norm(v)`, with the norm over every axis but `axis`, or over all for None.",
)
spectral_norm = result_of(
    spectral_norm_vjp,
    "`weight` over its largest singular value. Power iteration updates `u` and `v` in place.",
)
