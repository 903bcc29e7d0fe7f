"""The namespace for what kernels do not cover: `normalize` with another p, and power iteration."""

import math
import sys

import numpy as np
from numpy.typing import NDArray

from normkit._core.activations import by_formula
from normkit.numpy._memory import DTYPES

Floats = NDArray[np.floating]

where = np.where
exp2 = np.exp2
tanh = np.tanh
sign = np.sign
power = np.power
zeros_like = np.zeros_like
at_least = np.maximum
at_most = np.minimum
mv = np.matmul


def activate(name: str, z: Floats, *parameter: float) -> Floats:
    return by_formula(sys.modules[__name__], name, z, *parameter)  # type: ignore[type-var]


def vector_norm(x: Floats) -> Floats:
    return np.asarray(np.linalg.norm(x))


def sigmoid(z: Floats) -> Floats:
    return 1 / (1 + np.exp(-z))


def normal_cdf(z: Floats) -> Floats:
    erfc = np.vectorize(math.erfc, otypes=[z.dtype])
    return erfc(z * -math.sqrt(0.5)) / 2


def number_like(model: Floats, number: float) -> Floats:
    return np.asarray(number, model.dtype)


def constant(x: Floats) -> Floats:
    return x


def dtype_name(x: Floats) -> str:
    return str(x.dtype.name)


def cast(x: Floats, dtype: str) -> Floats:
    return np.asarray(x, DTYPES[dtype])  # type: ignore[return-value,arg-type]


def cast_like(x: Floats, model: Floats) -> Floats:
    return cast(x, dtype_name(model))


def sum(x: Floats, axes: list[int]) -> Floats:
    return np.sum(x, tuple(axes), keepdims=True)


def max(x: Floats, axes: list[int]) -> Floats:
    return np.max(x, tuple(axes), keepdims=True)
