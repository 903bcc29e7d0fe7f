"""Group, instance and batch norm."""

import functools
import math
from typing import Any

import numpy as np

from normkit._reference.activations import Gradients, activate


def _normalize(
    x: Any,
    groups: int | None,
    affine: tuple[Any, Any],
    eps: float,
    channel_axis: int = 1,
    activation: Any = None,
    lengths: Any = None,
    modulation: Any = None,
    offset: Any = None,
    shortcut: Any = None,
    axes: tuple[int, ...] = (2, 3),
    given: Any = None,
) -> tuple[Any, Any, Any]:
    """The result, its pullback, and the statistics with their counts.

    Arrays are (sample, group, channel, position), and statistics are taken over `axes`.
    """
    planar = np.moveaxis(np.asarray(x, np.float64), channel_axis, 1)
    batch, channels = planar.shape[:2]
    split = (channels, 1) if groups is None else (groups, channels // groups)
    grouped = batch, *split, math.prod(planar.shape[2:])
    valid = np.ones(grouped, bool)
    if lengths is not None:
        valid &= np.arange(grouped[3]) < np.reshape(lengths, (batch, 1, 1, 1))
    count = valid.sum(axes, keepdims=True)

    def shaped(values: Any, default: float) -> Any:
        if values is None:
            return default
        return np.asarray(values, np.float64).reshape(*np.shape(values)[:-1], *split, 1)

    def mean(values: Any) -> Any:
        return values.sum(axes, keepdims=True, where=valid) / np.maximum(count, 1)

    def restore(values: Any) -> Any:
        return np.moveaxis(np.where(valid, values, 0).reshape(planar.shape), 1, channel_axis)

    def laid_out(array: Any) -> Any:
        planar = np.moveaxis(np.asarray(array, np.float64), channel_axis, 1)
        return np.where(valid, planar.reshape(grouped), 0)

    given_terms = *affine, *(modulation or (None, None))
    weight, bias, scale, shift = map(shaped, given_terms, (1.0, 0.0, 0.0, 0.0))
    values = np.where(valid, laid_out(x) + shaped(offset, 0.0), 0)
    center = mean(values) if given is None else shaped(given[0], 0)
    variance = mean((values - center) ** 2) if given is None else shaped(given[1], 0)
    std = np.sqrt(variance + eps)
    standard = (values - center) / std
    normalized = standard * weight + bias
    added = 0.0 if shortcut is None else laid_out(shortcut)
    y, slope = activate(normalized * (1 + scale) + shift + added, activation)

    def pullback(dy: Any) -> Any:
        outer = laid_out(dy) * slope
        inner = outer * (1 + scale)
        g = inner * weight
        if given is None:
            g = g - mean(g) - standard * mean(g * standard)
        dweight = None if affine[0] is None else (inner * standard).sum((0, 3)).ravel()
        dbias = None if affine[1] is None else inner.sum((0, 3)).ravel()
        sums = [
            t.sum(3, where=valid).reshape(batch, channels)
            for t in (outer * normalized, outer, g / std)
        ]
        return Gradients.of(
            *(restore(g / std), dweight, dbias),
            modulation=modulation and tuple(sums[:2]),
            offset=None if offset is None else sums[2],
            shortcut=None if shortcut is None else restore(outer),
        )

    return restore(y), pullback, (center, variance, count)


def group_norm(
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    **steps: Any,
) -> tuple[Any, Any]:
    return _normalize(x, num_groups, (weight, bias), eps, **steps)[:2]


def instance_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    running_mean: Any = None,
    running_var: Any = None,
    training: bool = True,
    momentum: float = 0.1,
    **steps: Any,
) -> tuple[Any, Any]:
    given = None if training else (running_mean, running_var)
    y, pullback, (mean, variance, count) = _normalize(
        x, None, (weight, bias), eps, given=given, **steps
    )
    if training and running_mean is not None and (counted := (count > 1).all((1, 2, 3))).any():
        unbiased = variance[counted] * count[counted] / (count[counted] - 1)
        for running, new in (running_mean, mean[counted]), (running_var, unbiased):
            old = running.astype(np.float64)
            running[...] = (1 - momentum) * old + momentum * new.mean(0).ravel()
    return y, pullback


batch_norm = functools.partial(instance_norm, axes=(0, 2, 3))
