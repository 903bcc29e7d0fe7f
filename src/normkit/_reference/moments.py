"""Group, instance and batch norm, and their activations."""

import functools
import math
from typing import Any

import numpy as np


def _activate(z: Any, name: str | None) -> tuple[Any, Any]:
    """The value and the slope. Every activation is z times a gate."""
    if name is None:
        return z, 1.0
    if name == "relu":
        return np.maximum(z, 0), z > 0
    if name == "silu":
        gate = (1 + np.tanh(z / 2)) / 2
        gate_slope = gate * (1 - gate)
    elif name == "gelu":
        gate = np.vectorize(math.erfc, otypes="d")(-z / math.sqrt(2)) / 2
        gate_slope = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    elif name == "gelu_tanh":
        tanh = np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
        gate = (1 + tanh) / 2
        gate_slope = (1 - tanh**2) / 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * z**2)
    else:
        gate = np.tanh(np.logaddexp(0, z))
        gate_slope = (1 - gate**2) * (1 + np.tanh(z / 2)) / 2
    return z * gate, gate + z * gate_slope


class _Gradients(tuple[Any, ...]):
    modulation: Any = None


def _normalize(
    x: Any,
    groups: int | None,
    affine: tuple[Any, ...],
    eps: float,
    channel_axis: int,
    activation: str | None,
    lengths: Any,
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

    weight, bias, scale, shift = map(shaped, affine, (1.0, 0.0, 0.0, 0.0))
    values = np.where(valid, planar.reshape(grouped), 0)
    center = mean(values) if given is None else shaped(given[0], 0)
    variance = mean((values - center) ** 2) if given is None else shaped(given[1], 0)
    std = np.sqrt(variance + eps)
    standard = (values - center) / std
    normalized = standard * weight + bias
    y, slope = _activate(normalized * (1 + scale) + shift, activation)

    def pullback(dy: Any) -> _Gradients:
        dy = np.moveaxis(np.asarray(dy, np.float64), channel_axis, 1).reshape(grouped)
        outer = np.where(valid, dy * slope, 0)
        inner = outer * (1 + scale)
        g = inner * weight
        if given is None:
            g = g - mean(g) - standard * mean(g * standard)
        dweight = None if affine[0] is None else (inner * standard).sum((0, 3)).ravel()
        dbias = None if affine[1] is None else inner.sum((0, 3)).ravel()
        gradients = _Gradients((restore(g / std), dweight, dbias))
        if affine[2] is not None:
            sums = (outer * normalized).sum(3), outer.sum(3)
            gradients.modulation = tuple(total.reshape(batch, channels) for total in sums)
        return gradients

    return restore(y), pullback, (center, variance, count)


def group_norm(
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    activation: str | None = None,
    lengths: Any = None,
    modulation: Any = None,
) -> tuple[Any, Any]:
    affine = weight, bias, *((None, None) if modulation is None else modulation)
    return _normalize(x, num_groups, affine, eps, channel_axis, activation, lengths)[:2]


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
    channel_axis: int = 1,
    activation: str | None = None,
    lengths: Any = None,
    axes: tuple[int, ...] = (2, 3),
) -> tuple[Any, Any]:
    affine, given = (weight, bias, None, None), None if training else (running_mean, running_var)
    y, pullback, (mean, variance, count) = _normalize(
        x, None, affine, eps, channel_axis, activation, lengths, axes, given
    )
    if training and running_mean is not None and (counted := (count > 1).all((1, 2, 3))).any():
        unbiased = variance[counted] * count[counted] / (count[counted] - 1)
        for running, new in (running_mean, mean[counted]), (running_var, unbiased):
            old = running.astype(np.float64)
            running[...] = (1 - momentum) * old + momentum * new.mean(0).ravel()
    return y, pullback


batch_norm = functools.partial(instance_norm, axes=(0, 2, 3))
