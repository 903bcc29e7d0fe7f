"""The operators on NumPy arrays. A result keeps its input's dtype and layout.

Each function has a `_vjp` twin, which also returns a pullback that computes the gradients.
"""

from normkit._ops.parts import GroupStatistics
from normkit.numpy._over_channels import (
    add_layer_norm,
    add_layer_norm_vjp,
    add_rms_norm,
    add_rms_norm_vjp,
    layer_norm,
    layer_norm_vjp,
    local_response_norm,
    local_response_norm_vjp,
    normalize,
    normalize_vjp,
    rms_norm,
    rms_norm_vjp,
)
from normkit.numpy._over_positions import (
    batch_norm,
    batch_norm_vjp,
    group_norm,
    group_norm_vjp,
    group_statistics,
    instance_norm,
    instance_norm_vjp,
)
from normkit.numpy._weights import (
    renorm,
    renorm_vjp,
    spectral_norm,
    spectral_norm_vjp,
    weight_norm,
    weight_norm_vjp,
)

__all__ = [
    "GroupStatistics",
    "add_layer_norm",
    "add_layer_norm_vjp",
    "add_rms_norm",
    "add_rms_norm_vjp",
    "batch_norm",
    "batch_norm_vjp",
    "group_norm",
    "group_norm_vjp",
    "group_statistics",
    "instance_norm",
    "instance_norm_vjp",
    "layer_norm",
    "layer_norm_vjp",
    "local_response_norm",
    "local_response_norm_vjp",
    "normalize",
    "normalize_vjp",
    "renorm",
    "renorm_vjp",
    "rms_norm",
    "rms_norm_vjp",
    "spectral_norm",
    "spectral_norm_vjp",
    "weight_norm",
    "weight_norm_vjp",
]

for _name in __all__:
    if _name != "GroupStatistics":  # PyTorch's front end shares that class.
        globals()[_name].__module__ = __name__  # Pickles name the public path.
