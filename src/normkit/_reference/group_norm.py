"""Group norm and its activations."""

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


def group_norm(
    x: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    channel_axis: int = 1,
    activation: str | None = None,
) -> tuple[Any, Any]:
    planar = np.moveaxis(np.asarray(x, np.float64), channel_axis, 1)
    batch, channels = planar.shape[:2]
    grouped = batch, num_groups, channels // num_groups, math.prod(planar.shape[2:])
    per_channel = *grouped[1:3], 1
    scale = 1.0 if weight is None else np.asarray(weight, np.float64).reshape(per_channel)
    shift = 0.0 if bias is None else np.asarray(bias, np.float64).reshape(per_channel)

    def mean(values: Any) -> Any:
        return values.sum((2, 3), keepdims=True) / max(grouped[2] * grouped[3], 1)

    def restore(values: Any) -> Any:
        return np.moveaxis(values.reshape(planar.shape), 1, channel_axis)

    standard = planar.reshape(grouped)
    standard = standard - mean(standard)
    std = np.sqrt(mean(standard**2) + eps)
    standard /= std
    y, slope = _activate(standard * scale + shift, activation)

    def pullback(dy: Any) -> tuple[Any, ...]:
        dz = np.moveaxis(np.asarray(dy, np.float64), channel_axis, 1).reshape(grouped) * slope
        scaled = dz * scale
        return (
            restore((scaled - mean(scaled) - standard * mean(scaled * standard)) / std),
            None if weight is None else (dz * standard).sum((0, 3)).ravel(),
            None if bias is None else dz.sum((0, 3)).ravel(),
        )

    return restore(y), pullback
