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
    """Returns the result of `renorm`, and a pullback to `(dx,)`.

    >>> y, pullback = renorm_vjp(np.eye(4), 2, 0, 0.5)
    >>> (dx,) = pullback(np.ones_like(y))
    """
    attributes = {"p": p, "axis": axis, "max_norm": max_norm}
    return _bridge.vjp(_ops.Renorm, dict(x=x), ("x",), attributes, out)


@result_of(renorm_vjp)
def renorm() -> None:
    """Scales each slice along `axis` whose p-norm exceeds `max_norm` down to it.

    >>> renorm([[3.0, 4.0], [0.3, 0.4]], 2, 0, 1.0).ravel()
    array([0.6, 0.8, 0.3, 0.4])
    """


def weight_norm_vjp(v: ArrayLike, g: ArrayLike, axis: int | None = 0) -> tuple[Array, Pullback]:
    """Returns the result of `weight_norm`, and a pullback to `(dv, dg)`.

    >>> y, pullback = weight_norm_vjp(np.eye(4), np.ones(4))
    >>> dv, dg = pullback(np.ones_like(y))
    """
    return _bridge.vjp(_ops.WeightNorm, dict(x=v, gain=g), ("x", "gain"), {"axis": axis})


@result_of(weight_norm_vjp)
def weight_norm() -> None:
    """Returns the weight of direction `v` and length `g`. Here `axis=-1` is the last axis.

    >>> weight_norm([[3.0, 4.0]], [0.5])
    array([[0.3, 0.4]])
    """


def spectral_norm_vjp(
    weight: ArrayLike,
    u: Array,
    v: Array,
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    *,
    axis: int = 0,
) -> tuple[Array, Pullback]:
    """Returns the result of `spectral_norm`, and a pullback to `(dweight, None, None)`.

    >>> y, pullback = spectral_norm_vjp(np.eye(4), np.ones(4), np.ones(4))
    >>> dweight, _, _ = pullback(np.ones_like(y))
    """
    u, v = _spectral.iterate(weight, u, v, n_power_iterations, eps, axis)
    return _bridge.vjp(_ops.SpectralNorm, dict(x=weight, u=u, v=v), ("x", "u", "v"), {"axis": axis})


@result_of(spectral_norm_vjp)
def spectral_norm() -> None:
    """Divides `weight` by its estimated largest singular value, and updates `u` and `v` in place.

    >>> spectral_norm(np.diag([4.0, 1.0]), np.ones(2), np.ones(2), 20).diagonal()
    array([1.  , 0.25])
    """
