"""Computes group, instance and batch norm."""

import functools
import math
from typing import NamedTuple, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from normkit._reference.activations import Activation, activate
from normkit._reference.arrays import Floats, Gradients, Pair, Pullback, doubles


class _Options(TypedDict, total=False):
    channel_axis: int
    activation: Activation
    lengths: ArrayLike | None
    modulation: Pair | None
    offset: ArrayLike | None
    shortcut: ArrayLike | None
    pooled: bool  # All samples share their statistics.


class _Normalized(NamedTuple):
    y: Floats
    pullback: Pullback
    mean: Floats
    variance: Floats
    size: NDArray[np.int64]  # Each mean is taken over this many values.


def _normalize(
    x: ArrayLike,
    groups: int | None,
    weight: ArrayLike | None,
    bias: ArrayLike | None,
    eps: float,
    given: Pair | None,
    *,
    channel_axis: int = 1,
    activation: Activation = None,
    lengths: ArrayLike | None = None,
    modulation: Pair | None = None,
    offset: ArrayLike | None = None,
    shortcut: ArrayLike | None = None,
    pooled: bool = False,
) -> _Normalized:
    """Computes y = activation((x_hat · weight + bias) · (1 + scale) + shift + shortcut).

    x_hat standardizes x + offset, with its own mean and variance or the `given` ones. Arrays are
    (sample, group, channel, position), and without `groups` each channel is a group.
    """
    planar = np.moveaxis(doubles(x), channel_axis, 1)
    batch, channels = planar.shape[:2]
    split = (channels, 1) if groups is None else (groups, channels // groups)
    grouped = batch, *split, math.prod(planar.shape[2:])
    axes = (0, 2, 3) if pooled else (2, 3)
    valid = np.ones(grouped, bool)
    if lengths is not None:
        valid &= np.arange(grouped[3]) < np.reshape(lengths, (batch, 1, 1, 1))
    count = valid.sum(axes, keepdims=True)

    def per_channel(values: ArrayLike | None, default: float = 0.0) -> Floats:
        if values is None:
            return doubles(default)
        return doubles(values).reshape(*np.shape(values)[:-1], *split, 1)

    def mean(values: Floats) -> Floats:
        return values.sum(axes, keepdims=True, where=valid) / np.maximum(count, 1)

    def sum_over_positions(terms: Floats) -> Floats:
        return terms.sum(3, where=valid).reshape(batch, channels)

    def restore(values: Floats) -> Floats:
        return np.moveaxis(np.where(valid, values, 0).reshape(planar.shape), 1, channel_axis)

    def laid_out(array: ArrayLike) -> Floats:
        return np.where(valid, np.moveaxis(doubles(array), channel_axis, 1).reshape(grouped), 0)

    factor = per_channel(weight, 1.0)
    scale, shift = map(per_channel, modulation or (None, None))
    h = np.where(valid, laid_out(x) + per_channel(offset), 0)
    center = mean(h) if given is None else per_channel(given[0])
    variance = mean((h - center) ** 2) if given is None else per_channel(given[1])
    std = np.sqrt(variance + eps)
    x_hat = (h - center) / std
    affine = x_hat * factor + per_channel(bias)
    added = 0.0 if shortcut is None else laid_out(shortcut)
    y, slope = activate(affine * (1 + scale) + shift + added, activation)

    def pullback(dy: ArrayLike) -> Gradients:
        dz = laid_out(dy) * slope  # z is the activation's input.
        daffine = dz * (1 + scale)
        g = daffine * factor
        dh = (g - mean(g) - x_hat * mean(g * x_hat) if given is None else g) / std
        dscale, dshift = sum_over_positions(dz * affine), sum_over_positions(dz)
        return Gradients.of(
            restore(dh),
            None if weight is None else (daffine * x_hat).sum((0, 3)).ravel(),
            None if bias is None else daffine.sum((0, 3)).ravel(),
            modulation=None if modulation is None else (dscale, dshift),
            offset=None if offset is None else sum_over_positions(dh),
            shortcut=None if shortcut is None else restore(dz),
        )

    return _Normalized(restore(y), pullback, center, variance, count)


def group_norm(
    x: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    **options: Unpack[_Options],
) -> tuple[Floats, Pullback]:
    found = _normalize(x, num_groups, weight, bias, eps, given=None, **options)
    return found.y, found.pullback


def instance_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    running_mean: NDArray[np.floating] | None = None,
    running_var: NDArray[np.floating] | None = None,
    training: bool = True,
    momentum: float = 0.1,
    **options: Unpack[_Options],
) -> tuple[Floats, Pullback]:
    running = None if running_mean is None or running_var is None else (running_mean, running_var)
    if not training and running is None:
        raise ValueError("training is False, expected True without running statistics")
    found = _normalize(x, None, weight, bias, eps, given=None if training else running, **options)
    is_used = (found.size > 1).all((1, 2, 3))
    if training and running is not None and is_used.any():
        count = found.size[is_used]
        unbiased = found.variance[is_used] * count / (count - 1)
        for old, new in zip(running, (found.mean[is_used], unbiased), strict=True):
            old[...] = (1 - momentum) * doubles(old) + momentum * new.mean(0).ravel()
    return found.y, found.pullback


batch_norm = functools.partial(instance_norm, pooled=True)
