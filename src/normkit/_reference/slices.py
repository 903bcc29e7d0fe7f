"""Renorm, weight norm and spectral norm."""

from typing import Any

import numpy as np


def _other_axes(x: Any, axis: int | None) -> tuple[int, ...]:
    return tuple(a for a in range(x.ndim) if axis is None or a != axis % x.ndim)


@np.errstate(all="ignore")
def renorm(x: Any, p: float, axis: int, max_norm: float, eps: float = 0.0) -> tuple[Any, Any]:
    """`eps` is what PyTorch adds to the norm: 1e-7."""
    x = np.asarray(x, np.float64)
    axes = _other_axes(x, axis)
    peak = np.abs(x).max(axes, keepdims=True, initial=0)
    if p == np.inf:
        norm = peak
        ties = np.abs(x) == peak
        norm_slope = np.sign(x) * ties / ties.sum(axes, keepdims=True)
    else:
        unit = np.where((peak > 0) & np.isfinite(peak), peak, 1)
        norm = unit * (np.abs(x / unit) ** p).sum(axes, keepdims=True) ** (1 / p)
        norm_slope = np.where(x == 0, 0, np.sign(x) * np.abs(x / norm) ** (p - 1))
    clipped = norm > max_norm
    scale = max_norm / (norm + eps)

    @np.errstate(all="ignore")
    def pullback(dy: Any) -> tuple[Any, ...]:
        dy = np.asarray(dy, np.float64)
        dot = (dy * x).sum(axes, keepdims=True)
        return (np.where(clipped, scale * (dy - dot / (norm + eps) * norm_slope), dy),)

    return np.where(clipped, x * scale, x), pullback


def weight_norm(v: Any, g: Any, axis: int | None = 0) -> tuple[Any, Any]:
    v = np.asarray(v, np.float64)
    axes = _other_axes(v, axis)
    norm = np.sqrt((v**2).sum(axes, keepdims=True))
    inverse = 1 / np.where(norm == 0, np.inf, norm)
    gain = np.asarray(g, np.float64).reshape(norm.shape)
    direction = v * inverse

    def pullback(dy: Any) -> tuple[Any, ...]:
        dy = np.asarray(dy, np.float64)
        dg = (dy * direction).sum(axes, keepdims=True)
        return gain * inverse * (dy - dg * direction), dg.reshape(np.shape(g))

    return gain * direction, pullback


def spectral_norm(
    weight: Any, u: Any, v: Any, n_power_iterations: int = 1, eps: float = 1e-12, *, axis: int = 0
) -> tuple[Any, Any]:
    rows_first = np.moveaxis(np.asarray(weight, np.float64), axis, 0)
    matrix = rows_first.reshape(len(u), len(v))
    left, right = np.asarray(u, np.float64), np.asarray(v, np.float64)
    for _ in range(n_power_iterations if matrix.any() else 0):
        left = matrix @ right / np.linalg.norm(matrix @ right)
        right = left @ matrix / np.linalg.norm(left @ matrix)
        u[...], v[...] = left, right
    left, right = np.asarray(u, np.float64), np.asarray(v, np.float64)
    sigma = left @ matrix @ right
    outer = np.moveaxis(np.outer(left, right).reshape(rows_first.shape), 0, axis) * (sigma != 0)
    y = np.asarray(weight, np.float64) / (sigma or 1)

    def pullback(dy: Any) -> tuple[Any, ...]:
        dy = np.asarray(dy, np.float64)
        return (dy - (dy * y).sum() * outer) / (sigma or 1), None, None

    return y, pullback
