"""Spectral norm's power iteration, with NumPy's matrix products."""

import numpy as np
from numpy.typing import ArrayLike

from normkit._ops import spectral_norm
from normkit._ops.checks import ArgumentError
from normkit.numpy import _arguments, _primitives
from normkit.numpy._memory import Array


def iterate(
    weight: ArrayLike, u: Array, v: Array, count: int, eps: float, axis: int
) -> tuple[Array, Array]:
    """Updates the vectors, and returns copies that the next update leaves alone."""
    arrays = _arguments.as_arrays(spectral_norm.SpectralNorm, {"x": weight, "u": u, "v": v})
    op = _arguments.check(spectral_norm.SpectralNorm, arrays, {"axis": axis})
    with _arguments.argument_errors("spectral_norm"):
        spectral_norm.check_iteration(count, eps, fewest=0)
        if count:
            _arguments.require_writable("u", u)
            _arguments.require_writable("v", v)
            if v.size and not v.any():
                expected = "a start for the power iteration, such as ones"
                raise ArgumentError("v", "is all zeros", expected)
    if count:
        dtype = op.compute_dtype(arrays["x"].dtype.name)
        wide = {name: array.astype(dtype, copy=False) for name, array in arrays.items()}
        matrix = np.moveaxis(wide["x"], op.axis, 0).reshape(len(u), len(v))
        u[...], v[...] = spectral_norm.iterate(  # type: ignore[misc]
            _primitives, matrix, wide["u"], wide["v"], count, eps
        )
    return arrays["u"].copy(), arrays["v"].copy()
