"""Drop-in replacements for PaddlePaddle's normalization operators."""

from normkit.paddle import functional, static, utils
from normkit.paddle._layers import GroupNorm, LocalResponseNorm
from normkit.paddle._patch import patch, unpatch

__all__ = ["GroupNorm", "LocalResponseNorm", "functional", "patch", "static", "unpatch", "utils"]
