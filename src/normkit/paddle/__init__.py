"""Drop-in replacements for PaddlePaddle's normalization operators."""

from normkit.paddle import functional, static, utils
from normkit.paddle._layers import (
    BatchNorm1D,
    BatchNorm2D,
    BatchNorm3D,
    GroupNorm,
    InstanceNorm1D,
    InstanceNorm2D,
    InstanceNorm3D,
    LayerNorm,
    LocalResponseNorm,
)
from normkit.paddle._patch import patch, unpatch

__all__ = [
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "GroupNorm",
    "InstanceNorm1D",
    "InstanceNorm2D",
    "InstanceNorm3D",
    "LayerNorm",
    "LocalResponseNorm",
    "functional",
    "patch",
    "static",
    "unpatch",
    "utils",
]
