"""Layer norm and RMS norm, alone and after a residual sum, and `normalize`."""

import functools
from typing import Any

import numpy as np

from normkit._reference.activations import Gradients, activate


def _normalize(
    centered: bool,
    x: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
    activation: Any = None,
    modulation: Any = None,
    gate: Any = None,
    gate_first: bool = False,
) -> tuple[Any, Any]:
    axis, rank = -1 if channel_axis is None else channel_axis, np.ndim(x)
    split = rank - np.size(normalized_shape)
    leading, within = tuple(range(split)), tuple(range(split, rank))

    def moved(array: Any) -> Any:
        array = np.asarray(array, np.float64)
        if array.ndim == rank:
            return np.moveaxis(array, axis, -1)
        return array.reshape(len(array), *[1] * (split - 1), *array.shape[1:])  # (N, C)

    def mean(values: Any) -> Any:
        return values.sum(within, keepdims=True) / max(np.prod(normalized_shape), 1)

    def restore(values: Any) -> Any:
        return np.moveaxis(values, -1, axis)

    def collect(terms: Any, array: Any) -> Any:
        shared = tuple(a for a in range(rank) if moved(array).shape[a] != terms.shape[a])
        total = terms.sum(shared, keepdims=True)
        return restore(total) if np.ndim(array) == rank else total.reshape(np.shape(array))

    factor, addend = (np.asarray(d if p is None else p, "d") for p, d in ((weight, 1), (bias, 0)))
    scale, shift = (0.0, 0.0) if modulation is None else map(moved, modulation)
    opening, opening_slope = (1.0, 0.0) if gate is None else activate(moved(gate), "silu")
    early, late = (opening, 1.0) if gate_first else (1.0, opening)
    h = moved(x) * early
    deviation = h - centered * mean(h)
    std = np.sqrt(mean(deviation**2) + eps)
    standard = deviation / std
    normalized = standard * factor + addend
    activated, slope = activate(normalized * (1 + scale) + shift, activation)

    def pullback(dy: Any) -> Any:
        outer = moved(dy) * late * slope
        inner = outer * (1 + scale)
        g = inner * factor
        dh = (g - centered * mean(g) - standard * mean(g * standard)) / std
        dopening = dh * moved(x) if gate_first else moved(dy) * activated
        return Gradients.of(
            restore(dh * early),
            None if weight is None else (inner * standard).sum(leading),
            *[None if bias is None else inner.sum(leading)] * centered,
            gate=None if gate is None else restore(dopening * opening_slope),
            modulation=modulation and tuple(map(collect, (outer * normalized, outer), modulation)),
        )

    return restore(activated * late), pullback


layer_norm = functools.partial(_normalize, True)


def rms_norm(
    x: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None, **steps: Any
) -> tuple[Any, Any]:
    if eps is None:
        eps = float(np.finfo(np.float64 if np.asarray(x).itemsize == 8 else np.float32).eps)
    return _normalize(False, x, normalized_shape, weight, None, eps, **steps)


def _after_sum(norm: Any) -> Any:
    def added(x: Any, residual: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        total = np.asarray(x) + residual  # rounded, as the caller gets it
        y, norm_pullback = norm(total, *arguments, **keywords)

        def pullback(dy: Any, dtotal: Any = None) -> Any:
            dx, *parameters = found = norm_pullback(dy)
            dx = dx if dtotal is None else dx + np.asarray(dtotal, np.float64)
            return Gradients.of(dx, dx, *parameters, **vars(found))

        return (y, total.astype(np.float64)), pullback

    return added


add_layer_norm, add_rms_norm = _after_sum(layer_norm), _after_sum(rms_norm)


@np.errstate(all="ignore")
def normalize(
    x: Any,
    p: float = 2.0,
    axis: int = 1,
    eps: float = 1e-12,
    *,
    weight: Any = None,
    bias: Any = None,
    activation: Any = None,
) -> tuple[Any, Any]:
    last = np.moveaxis(np.asarray(x, np.float64), axis, -1)
    factor, addend = (np.asarray(d if a is None else a, "d") for a, d in ((weight, 1), (bias, 0)))
    norm = np.linalg.norm(last, p, axis=-1, keepdims=True)
    if np.isinf(p):
        share = (abs(last) == norm) / (abs(last) == norm).sum(-1, keepdims=True)
    else:
        share = np.where(last == 0, 0, abs(last / norm) ** (p - 1)) * (p != 0)
    divisor = np.maximum(norm, eps)
    y, slope = activate(last / divisor * factor + addend, activation)

    def pullback(dy: Any) -> Any:
        inner = np.moveaxis(np.asarray(dy, np.float64), axis, -1) * slope
        along = (inner * factor * last).sum(-1, keepdims=True) / divisor
        dx = (inner * factor - np.where(norm < eps, 0, along * np.sign(last) * share)) / divisor
        others = tuple(range(last.ndim - 1))
        return Gradients.of(
            np.moveaxis(dx, -1, axis),
            weight=None if weight is None else (inner * last / divisor).sum(others),
            bias=None if bias is None else inner.sum(others),
        )

    return np.moveaxis(y, -1, axis), pullback
