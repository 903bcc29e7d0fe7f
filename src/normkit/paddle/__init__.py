"""Drop-in replacements for PaddlePaddle's normalization operators."""

from normkit.paddle import functional, static, utils
from normkit.paddle._layers.layers import (
    BatchNorm,
    BatchNorm1D,
    BatchNorm2D,
    BatchNorm3D,
    GroupNorm,
    InstanceNorm1D,
    InstanceNorm2D,
    InstanceNorm3D,
    LayerNorm,
    LocalResponseNorm,
    SpectralNorm,
)
from normkit.paddle._patching import patch, unpatch
from normkit.paddle._tools.explain import explain

__all__ = [
    "BatchNorm",
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "GroupNorm",
    "InstanceNorm1D",
    "InstanceNorm2D",
    "InstanceNorm3D",
    "LayerNorm",
    "LocalResponseNorm",
    "SpectralNorm",
    "explain",
    "functional",
    "patch",
    "static",
    "unpatch",
    "utils",
]
