"""Power iteration with NumPy's matrix products."""

from typing import Any

import numpy as np

from normkit._ops import spectral_norm
from normkit._ops.checks import Refusal
from normkit.numpy import _bridge, _primitives
from normkit.numpy._memory import Array


def iterate(weight: Any, u: Any, v: Any, count: Any, eps: Any, axis: Any) -> tuple[Array, Array]:
    """Update the vectors, and return copies that the next update leaves alone."""
    record = spectral_norm.SpectralNorm
    named = _bridge.as_arrays(record, dict(x=weight, u=u, v=v))
    op, arrays = _bridge.check(record, named, (axis,)), list(named.values())
    with _bridge.refusals("spectral_norm"):
        spectral_norm.check_iteration(count, eps, fewest=0)
        for name, vector in [("u", u), ("v", v)] if count else []:
            _bridge.require_writable(name, vector)
        if count and arrays[2].size and not arrays[2].any():
            raise Refusal("v", "is all zeros", "a start for the power iteration, such as ones")
    if count:
        dtype = op.compute_dtype(arrays[0].dtype.name)
        matrix, *vectors = (array.astype(dtype, copy=False) for array in arrays)
        matrix = np.moveaxis(matrix, op.axis, 0).reshape(len(u), len(v))
        u[...], v[...] = spectral_norm.iterate(_primitives, matrix, *vectors, count, eps)  # type: ignore[call-arg]
    return arrays[1].copy(), arrays[2].copy()
