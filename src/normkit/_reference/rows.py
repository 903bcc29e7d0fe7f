"""Layer norm and RMS norm, alone and after a residual sum."""

from typing import Any

import numpy as np


def _normalize(
    x: Any, shape: Any, weight: Any, bias: Any, eps: float, axis: int | None, centered: bool
) -> tuple[Any, Any]:
    last = np.moveaxis(np.asarray(x, np.float64), -1 if axis is None else axis, -1)
    split = last.ndim - np.size(shape)
    leading, within = tuple(range(split)), tuple(range(split, last.ndim))
    scale = 1.0 if weight is None else np.asarray(weight, np.float64)
    shift = 0.0 if bias is None else np.asarray(bias, np.float64)

    def mean(values: Any) -> Any:
        return values.sum(within, keepdims=True) / max(np.prod(shape), 1)

    def restore(values: Any) -> Any:
        return np.moveaxis(values, -1, -1 if axis is None else axis)

    deviation = last - centered * mean(last)
    std = np.sqrt(mean(deviation**2) + eps)
    standard = deviation / std

    def pullback(dy: Any) -> tuple[Any, ...]:
        dy = np.moveaxis(np.asarray(dy, np.float64), -1 if axis is None else axis, -1)
        g = dy * scale
        return (
            restore((g - centered * mean(g) - standard * mean(g * standard)) / std),
            None if weight is None else (dy * standard).sum(leading),
            None if bias is None else dy.sum(leading),
        )

    return restore(standard * scale + shift), pullback


def layer_norm(
    x: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
) -> tuple[Any, Any]:
    return _normalize(x, normalized_shape, weight, bias, eps, channel_axis, centered=True)


def rms_norm(
    x: Any,
    normalized_shape: Any,
    weight: Any = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
) -> tuple[Any, Any]:
    if eps is None:
        eps = float(np.finfo(np.float64 if np.asarray(x).itemsize == 8 else np.float32).eps)
    y, pullback = _normalize(x, normalized_shape, weight, None, eps, channel_axis, centered=False)
    return y, lambda dy: pullback(dy)[:2]


def _after_sum(norm: Any) -> Any:
    def added(x: Any, residual: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        total = np.asarray(x) + residual  # rounded, as the caller gets it
        y, norm_pullback = norm(total, *arguments, **keywords)

        def pullback(dy: Any, dtotal: Any = None) -> tuple[Any, ...]:
            dx, *parameters = norm_pullback(dy)
            dx = dx if dtotal is None else dx + np.asarray(dtotal, np.float64)
            return dx, dx, *parameters

        return (y, total.astype(np.float64)), pullback

    return added


add_layer_norm, add_rms_norm = _after_sum(layer_norm), _after_sum(rms_norm)
