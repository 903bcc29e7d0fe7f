"""Drop-in replacements for PyTorch's normalization operators."""

from normkit.torch import functional, parametrizations
from normkit.torch._graph import backend
from normkit.torch._graph.exported import optimize
from normkit.torch._kernels.recompute import recompute
from normkit.torch._layers.modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LocalResponseNorm,
    RMSNorm,
    SyncBatchNorm,
)
from normkit.torch._patching import patch, unpatch
from normkit.torch._tools.explain import explain

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LocalResponseNorm",
    "RMSNorm",
    "SyncBatchNorm",
    "backend",
    "explain",
    "functional",
    "optimize",
    "parametrizations",
    "patch",
    "recompute",
    "unpatch",
]

for _name in filter(lambda name: name[0].isupper(), __all__):
    globals()[_name].__module__ = __name__  # Pickles name the public path.
