"""One record per operator: its slots, check, lowering and formula. It knows no framework."""

from normkit._ops.batch_norm import BatchNorm, InstanceNorm
from normkit._ops.fused import (
    FusedBatchNorm,
    FusedGroupNorm,
    FusedInstanceNorm,
    FusedLayerNorm,
    FusedNormalize,
    FusedRMSNorm,
    Map,
    Sum,
)
from normkit._ops.group_norm import GroupNorm
from normkit._ops.layer_norm import AddLayerNorm, AddRMSNorm, LayerNorm, RMSNorm
from normkit._ops.local_response_norm import LocalResponseNorm
from normkit._ops.normalize import Normalize
from normkit._ops.renorm import Renorm
from normkit._ops.spectral_norm import SpectralNorm
from normkit._ops.weight_norm import WeightNorm

__all__ = [
    "AddLayerNorm",
    "AddRMSNorm",
    "BatchNorm",
    "FusedBatchNorm",
    "FusedGroupNorm",
    "FusedInstanceNorm",
    "FusedLayerNorm",
    "FusedNormalize",
    "FusedRMSNorm",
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
