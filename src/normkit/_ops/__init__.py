"""An operator's record has its slots, check, lowering and formulas, for all frameworks."""

from normkit._ops.batch_norm import BatchNorm, InstanceNorm
from normkit._ops.group_norm import GroupNorm
from normkit._ops.layer_norm import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm
from normkit._ops.local_response_norm import LocalResponseNorm
from normkit._ops.maps import Map, Sum
from normkit._ops.normalize import Normalize
from normkit._ops.renorm import Renorm
from normkit._ops.spectral_norm import SpectralNorm
from normkit._ops.weight_norm import WeightNorm

__all__ = [
    "AddLayerNorm",
    "AddRMSNorm",
    "BatchNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LocalResponseNorm",
    "Map",
    "Normalize",
    "RMSNorm",
    "Renorm",
    "SpectralNorm",
    "Sum",
    "WeightNorm",
]
