"""The oracle: each operator in plain float64 NumPy, sharing no code with the rest.

Each function takes the arguments of its `normkit.numpy` namesake and returns the result and a
pullback, as the `_vjp` there does.
"""

from normkit._reference.group_norm import group_norm
from normkit._reference.local_response_norm import local_response_norm
from normkit._reference.slices import renorm, weight_norm

__all__ = ["group_norm", "local_response_norm", "renorm", "weight_norm"]
