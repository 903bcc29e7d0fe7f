"""Computes layer norm and RMS norm, alone and after a residual sum, and `normalize`."""

import functools
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from normkit._reference.activations import Activation, activate
from normkit._reference.arrays import Floats, Gradients, Pair, Pullback, doubles

_Arguments = ParamSpec("_Arguments")
_WithTotal = tuple[tuple[Floats, Floats], Callable[..., Gradients]]


class _Options(TypedDict, total=False):
    channel_axis: int | None
    activation: Activation
    modulation: Pair | None
    gate: ArrayLike | None
    gate_first: bool


def _normalize(
    centered: bool,
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
    activation: Activation = None,
    modulation: Pair | None = None,
    gate: ArrayLike | None = None,
    gate_first: bool = False,
) -> tuple[Floats, Pullback]:
    """Computes y = activation((x_hat · weight + bias) · (1 + scale) + shift). x_hat standardizes h.

    silu(gate) multiplies y, or with `gate_first` it multiplies x to give h.
    """
    axis, rank = -1 if channel_axis is None else channel_axis, np.ndim(x)
    split = rank - np.size(normalized_shape)
    leading, within = tuple(range(split)), tuple(range(split, rank))

    def moved(array: ArrayLike) -> Floats:
        array = doubles(array)
        if array.ndim == rank:
            return np.moveaxis(array, axis, -1)
        # The array has the shape (N, C).
        return array.reshape(len(array), *[1] * (split - 1), *array.shape[1:])

    def mean(values: Floats) -> Floats:
        return values.sum(within, keepdims=True) / max(np.prod(normalized_shape), 1)

    def restore(values: Floats) -> Floats:
        return np.moveaxis(values, -1, axis)

    def collect(terms: Floats, array: ArrayLike) -> Floats:
        shared = tuple(a for a in range(rank) if moved(array).shape[a] != terms.shape[a])
        total = terms.sum(shared, keepdims=True)
        return restore(total) if np.ndim(array) == rank else total.reshape(np.shape(array))

    factor, addend = doubles(weight, 1.0), doubles(bias, 0.0)
    scale, shift = (0.0, 0.0) if modulation is None else map(moved, modulation)
    opening, opening_slope = (1.0, 0.0) if gate is None else activate(moved(gate), "silu")
    early, late = (opening, 1.0) if gate_first else (1.0, opening)
    h = moved(x) * early
    deviation = h - mean(h) if centered else h
    std = np.sqrt(mean(deviation**2) + eps)
    x_hat = deviation / std
    affine = x_hat * factor + addend
    activated, slope = activate(affine * (1 + scale) + shift, activation)

    def pullback(dy: ArrayLike) -> Gradients:
        dz = moved(dy) * late * slope
        daffine = dz * (1 + scale)
        g = daffine * factor
        mean_g = mean(g) if centered else 0.0
        dh = (g - mean_g - x_hat * mean(g * x_hat)) / std
        dopening = dh * moved(x) if gate_first else moved(dy) * activated
        parameters = [None if weight is None else (daffine * x_hat).sum(leading)]
        if centered:  # RMS norm has no bias.
            parameters.append(None if bias is None else daffine.sum(leading))
        dmodulation = None
        if modulation is not None:
            dmodulation = collect(dz * affine, modulation[0]), collect(dz, modulation[1])
        return Gradients.of(
            restore(dh * early),
            *parameters,
            gate=None if gate is None else restore(dopening * opening_slope),
            modulation=dmodulation,
        )

    return restore(activated * late), pullback


layer_norm = functools.partial(_normalize, True)


def rms_norm(
    x: ArrayLike,
    normalized_shape: int | Sequence[int],
    weight: ArrayLike | None = None,
    eps: float | None = None,
    **options: Unpack[_Options],
) -> tuple[Floats, Pullback]:
    if eps is None:
        eps = float(np.finfo(np.float64 if np.asarray(x).itemsize == 8 else np.float32).eps)
    return _normalize(False, x, normalized_shape, weight, None, eps, **options)


def _after_sum(
    norm: Callable[Concatenate[ArrayLike, _Arguments], tuple[Floats, Pullback]],
) -> Callable[..., _WithTotal]:
    def added(
        x: ArrayLike,
        residual: ArrayLike,
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _WithTotal:
        total = np.asarray(x) + residual  # The sum is rounded, as the caller gets it.
        y, norm_pullback = norm(total, *arguments, **keywords)

        def pullback(dy: ArrayLike, dtotal: ArrayLike | None = None) -> Gradients:
            dx, *parameters = found = norm_pullback(dy)
            dx = doubles(dx) + doubles(dtotal, 0.0)
            return Gradients.of(dx, dx, *parameters, **vars(found))

        return (y, total.astype(np.float64)), pullback

    return added


add_layer_norm, add_rms_norm = _after_sum(layer_norm), _after_sum(rms_norm)


@np.errstate(all="ignore")
def normalize(
    x: ArrayLike,
    p: float = 2.0,
    axis: int = 1,
    eps: float = 1e-12,
    *,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: Activation = None,
) -> tuple[Floats, Pullback]:
    last = np.moveaxis(doubles(x), axis, -1)
    factor, addend = doubles(weight, 1.0), doubles(bias, 0.0)
    norm = np.linalg.norm(last, p, axis=-1, keepdims=True)
    if np.isinf(p):
        share = (abs(last) == norm) / (abs(last) == norm).sum(-1, keepdims=True)
    elif p == 0:
        share = np.zeros_like(last)
    else:
        share = np.where(last == 0, 0, abs(last / norm) ** (p - 1))
    divisor = np.maximum(norm, eps)
    y, slope = activate(last / divisor * factor + addend, activation)

    def pullback(dy: ArrayLike) -> Gradients:
        daffine = np.moveaxis(doubles(dy), axis, -1) * slope
        sum_g_x_hat = (daffine * factor * last).sum(-1, keepdims=True) / divisor
        dx = (
            daffine * factor - np.where(norm < eps, 0, sum_g_x_hat * np.sign(last) * share)
        ) / divisor
        others = tuple(range(last.ndim - 1))
        return Gradients.of(
            np.moveaxis(dx, -1, axis),
            weight=None if weight is None else (daffine * last / divisor).sum(others),
            bias=None if bias is None else daffine.sum(others),
        )

    return np.moveaxis(y, -1, axis), pullback
