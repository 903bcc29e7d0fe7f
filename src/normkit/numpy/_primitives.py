"""The namespace for what kernels do not cover: `normalize` with another p, and power iteration."""

import math
import sys
from typing import Any

import numpy as np

from normkit._core.activations import by_formula
from normkit.numpy._memory import DTYPES

where, exp, sign, power, ones_like = np.where, np.exp, np.sign, np.power, np.ones_like
at_least, at_most, mv, vector_norm = np.maximum, np.minimum, np.matmul, np.linalg.norm


def activate(name: str, z: Any, *parameter: float) -> Any:
    return by_formula(sys.modules[__name__], name, z, *parameter)


def sigmoid(z: Any) -> Any:
    return 1 / (1 + np.exp(-z))


def normal_distribution(z: Any) -> tuple[Any, Any]:
    tail = np.vectorize(math.erfc, otypes=[z.dtype])(z * -math.sqrt(0.5))
    return tail / 2, np.exp(z * z / -2) / math.sqrt(2 * math.pi)


def constant(x: Any) -> Any:
    return x


def dtype_name(x: Any) -> str:
    return str(x.dtype.name)


def cast(x: Any, dtype: str) -> Any:
    return np.asarray(x, DTYPES[dtype])


def cast_like(x: Any, model: Any) -> Any:
    return cast(x, dtype_name(model))


def sum(x: Any, axes: list[int]) -> Any:
    return np.sum(x, tuple(axes), keepdims=True)


def max(x: Any, axes: list[int]) -> Any:
    return np.max(x, tuple(axes), keepdims=True)
