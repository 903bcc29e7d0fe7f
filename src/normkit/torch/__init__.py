"""Drop-in replacements for PyTorch's normalization operators."""

from normkit.torch import functional, parametrizations
from normkit.torch._modules import GroupNorm, LocalResponseNorm

__all__ = ["GroupNorm", "LocalResponseNorm", "functional", "parametrizations"]
