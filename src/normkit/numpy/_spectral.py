"""Power iteration with NumPy's matrix products."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from normkit._ops import spectral_norm
from normkit._ops.checks import Refusal
from normkit.numpy import _bridge
from normkit.numpy._memory import Array

_PRIMITIVES = SimpleNamespace(where=np.where, mv=np.matmul, vector_norm=np.linalg.norm)


def iterate(weight: Any, u: Any, v: Any, count: Any, eps: Any, axis: Any) -> tuple[Array, Array]:
    """Update the vectors, and return copies that the next update leaves alone."""
    arrays: list[Any] = [a if a is None else np.asarray(a) for a in (weight, u, v)]
    with _bridge.refusals("spectral_norm"):
        op = spectral_norm.SpectralNorm.check(*map(_bridge.describe, arrays), axis)  # type: ignore[call-arg]
        spectral_norm.check_iteration(count, eps, fewest=0)
        for name, vector in [("u", u), ("v", v)] if count else []:
            _bridge.require_writable(name, vector)
        if count and arrays[2].size and not arrays[2].any():
            raise Refusal("v", "is all zeros", "a start for the power iteration, such as ones")
    if count:
        dtype = op.compute_dtype(arrays[0].dtype.name)
        matrix, *vectors = (array.astype(dtype, copy=False) for array in arrays)
        matrix = np.moveaxis(matrix, op.axis, 0).reshape(len(u), len(v))
        u[...], v[...] = spectral_norm.iterate(_PRIMITIVES, matrix, *vectors, count, eps)  # type: ignore[call-arg]
    return arrays[1].copy(), arrays[2].copy()
