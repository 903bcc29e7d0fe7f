"""Computes each activation's value and slope, as PyTorch defines them."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from normkit._reference.arrays import Floats

Activation = str | tuple[str, float] | None
ValueAndSlope = tuple[Floats, Floats | NDArray[np.bool_] | float]


def _sigmoid(z: Floats) -> Floats:
    return (1 + np.tanh(z / 2)) / 2


def _gated(z: Floats, gate: Floats, gate_slope: Floats | float) -> ValueAndSlope:
    return z * gate, gate + z * gate_slope


def _gelu(z: Floats) -> ValueAndSlope:
    gate = np.vectorize(math.erfc, otypes="d")(-z / math.sqrt(2)) / 2
    return _gated(z, gate, np.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def _gelu_tanh(z: Floats) -> ValueAndSlope:
    tanh = np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))
    slope = (1 - tanh**2) / 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * z**2)
    return _gated(z, (1 + tanh) / 2, slope)


def _mish(z: Floats) -> ValueAndSlope:
    gate = np.tanh(np.logaddexp(0, z))
    return _gated(z, gate, (1 - gate**2) * _sigmoid(z))


def _elu(z: Floats, alpha: float) -> ValueAndSlope:
    below = np.minimum(z, 0)
    return np.where(z < 0, alpha * np.expm1(below), z), np.where(z > 0, 1, alpha * np.exp(below))


_BY_NAME: dict[str | None, Callable[..., ValueAndSlope]] = {
    None: lambda z: (z, 1.0),
    "relu": lambda z: (np.maximum(z, 0), z > 0),
    "silu": lambda z: _gated(z, _sigmoid(z), _sigmoid(z) * (1 - _sigmoid(z))),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "mish": _mish,
    "relu6": lambda z: (np.clip(z, 0, 6), (z > 0) & (z < 6)),
    "hardswish": lambda z: _gated(z, np.clip(z / 6 + 0.5, 0, 1), (abs(z) < 3) / 6),
    "elu": _elu,
    "leaky_relu": lambda z, slope: _gated(z, np.where(z > 0, 1, slope), 0),
}


def activate(z: Floats, activation: Activation) -> ValueAndSlope:
    name = activation[0] if isinstance(activation, tuple) else activation
    numbers = activation[1:] if isinstance(activation, tuple) else ()
    if name not in _BY_NAME:
        raise ValueError(f"activation is {activation!r}, expected one of {list(_BY_NAME)}")
    return _BY_NAME[name](z, *numbers)
