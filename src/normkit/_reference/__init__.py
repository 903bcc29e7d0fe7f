"""The oracle has each operator in plain float64 NumPy, and shares no code with the rest.

Each norm takes the arguments of its `normkit.numpy` namesake and returns the result and a
pullback, as the `_vjp` there does. The convolutions return such a pair too.
"""

from normkit._reference.convolution import (
    CONVOLUTION_TOLERANCE,
    convolution,
    transposed_convolution,
)
from normkit._reference.local_response_norm import local_response_norm
from normkit._reference.moments import batch_norm, group_norm, instance_norm
from normkit._reference.rows import add_layer_norm, add_rms_norm, layer_norm, normalize, rms_norm
from normkit._reference.slices import renorm, spectral_norm, weight_norm

TOLERANCES = {"float64": 1e-12, "float32": 2e-6, "float16": 2e-6 + 2**-11, "bfloat16": 2e-6 + 2**-8}
"""An error may be this share of the largest value: float32's bound, plus a rounding for 16 bits."""

__all__ = [
    "CONVOLUTION_TOLERANCE",
    "TOLERANCES",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "convolution",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "normalize",
    "renorm",
    "rms_norm",
    "spectral_norm",
    "transposed_convolution",
    "weight_norm",
]
