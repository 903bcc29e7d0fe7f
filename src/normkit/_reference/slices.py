"""Computes renorm, weight norm and spectral norm."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from normkit._reference.arrays import Floats, Pullback, doubles


def _other_axes(x: Floats, axis: int | None) -> tuple[int, ...]:
    return tuple(a for a in range(x.ndim) if axis is None or a != axis % x.ndim)


@np.errstate(all="ignore")
def renorm(
    x: ArrayLike, p: float, axis: int, max_norm: float, eps: float = 0.0
) -> tuple[Floats, Pullback]:
    """Computes renorm. `eps` is added to the norm, and PyTorch's is 1e-7."""
    x = doubles(x)
    axes = _other_axes(x, axis)
    peak = np.abs(x).max(axes, keepdims=True, initial=0)
    if p == np.inf:
        norm = peak
        ties = np.abs(x) == peak
        norm_gradient = np.sign(x) * ties / ties.sum(axes, keepdims=True)
    else:
        unit = np.where((peak > 0) & np.isfinite(peak), peak, 1)
        norm = unit * (np.abs(x / unit) ** p).sum(axes, keepdims=True) ** (1 / p)
        norm_gradient = np.where(x == 0, 0, np.sign(x) * np.abs(x / norm) ** (p - 1))
    clipped = norm > max_norm
    scale = max_norm / (norm + eps)

    @np.errstate(all="ignore")
    def pullback(dy: ArrayLike) -> tuple[Floats | None, ...]:
        dy = doubles(dy)
        dot = (dy * x).sum(axes, keepdims=True)
        return (np.where(clipped, scale * (dy - dot / (norm + eps) * norm_gradient), dy),)

    return np.where(clipped, x * scale, x), pullback


def weight_norm(v: ArrayLike, g: ArrayLike, axis: int | None = 0) -> tuple[Floats, Pullback]:
    v = doubles(v)
    axes = _other_axes(v, axis)
    norm = np.sqrt((v**2).sum(axes, keepdims=True))
    rnorm = 1 / np.where(norm == 0, np.inf, norm)
    gain = doubles(g).reshape(norm.shape)
    direction = v * rnorm

    def pullback(dy: ArrayLike) -> tuple[Floats | None, ...]:
        dy = doubles(dy)
        dg = (dy * direction).sum(axes, keepdims=True)
        return gain * rnorm * (dy - dg * direction), dg.reshape(np.shape(g))

    return gain * direction, pullback


def spectral_norm(
    weight: ArrayLike,
    u: NDArray[np.floating],
    v: NDArray[np.floating],
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    *,
    axis: int = 0,
) -> tuple[Floats, Pullback]:
    rows_first = np.moveaxis(doubles(weight), axis, 0)
    matrix = rows_first.reshape(len(u), len(v))
    left, right = doubles(u), doubles(v)
    for _ in range(n_power_iterations if matrix.any() else 0):
        left = matrix @ right / np.linalg.norm(matrix @ right)
        right = left @ matrix / np.linalg.norm(left @ matrix)
        u[...], v[...] = left, right
    left, right = doubles(u), doubles(v)
    sigma = float(left @ matrix @ right)
    outer = np.moveaxis(np.outer(left, right).reshape(rows_first.shape), 0, axis)
    if sigma == 0:  # The weight passes through.
        sigma, outer = 1.0, np.zeros_like(outer)
    y = doubles(weight) / sigma

    def pullback(dy: ArrayLike) -> tuple[Floats | None, ...]:
        dy = doubles(dy)
        return (dy - (dy * y).sum() * outer) / sigma, None, None

    return y, pullback
