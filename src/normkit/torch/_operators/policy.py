"""One row for each operator: all that is particular to it in PyTorch.

A row here also registers the custom operators `normkit::<name>` and `normkit::<name>_backward`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from normkit import _ops
from normkit._core.layout import Order
from normkit._core.slots import CHANNELS
from normkit._ops.operator import Attributes, Operator
from normkit.torch import _private
from normkit.torch._operators import native, strides
from normkit.torch._operators.aliases import OptionalTensors

# What a DTensor's shards can do without gathering it.
BY_POSITIONS, BY_SLICES = "positions", "slices"

Question = Callable[[Tensor], bool]


def _always(x: Tensor) -> bool:
    return True


def _never(x: Tensor) -> bool:
    return False


def _within_local_response_norm(x: Tensor, attributes: Attributes) -> tuple[str, ...]:
    return ("pow.Tensor_Scalar", "avg_pool3d") if x.ndim > 3 else ("pow.Tensor_Scalar",)


def has_fused_weight_norm(x: Tensor, attributes: Attributes) -> bool:
    """Whether PyTorch has one kernel for it."""
    return attributes["axis"] in (0, x.ndim - 1) and x.dtype != torch.float16


def _within_weight_norm(x: Tensor, attributes: Attributes) -> tuple[str, ...]:
    is_fused = has_fused_weight_norm(x, attributes)
    return () if is_fused or attributes["axis"] is None else ("norm.ScalarOpt_dim",)


class Policy(NamedTuple):
    record: type[Operator]
    native: Callable[..., Tensor] | None  # of an instance of the record, and the tensors
    order: strides.Rule
    # The operators within PyTorch's form that autocast may run in float32, given the attributes.
    autocast: tuple[str, ...] | Callable[[Tensor, Attributes], tuple[str, ...]] = ()
    trusts_native: Question = _always  # whether that stands in for a kernel, or else the formula
    native_needs_planar: Question = _never
    sharding: str | None = None
    flattens_parameters: bool = False  # whether they may have any shape with one value per channel


_LAYER = strides.unless_on_an_axis(strides.contiguous)
_RMS = strides.unless_on_an_axis(strides.either_format)

_ROWS = (
    Policy(
        _ops.GroupNorm,
        native.group_norm,
        strides.either_format,
        autocast=("group_norm",),
        native_needs_planar=lambda x: x.is_cpu,  # Its channels-last kernel cancels, and can crash.
        sharding=BY_POSITIONS,
    ),
    Policy(
        _ops.InstanceNorm,
        native.instance_norm,
        strides.contiguous,
        autocast=("batch_norm",),
        sharding=BY_POSITIONS,
    ),
    Policy(
        _ops.BatchNorm,
        native.instance_norm,
        strides.either_dense_format,
        autocast=("batch_norm",),
        sharding=BY_POSITIONS,
        flattens_parameters=True,
    ),
    Policy(_ops.LayerNorm, native.layer_norm, _LAYER, autocast=("layer_norm",)),
    Policy(_ops.AddLayerNorm, native.layer_norm, _LAYER, autocast=("layer_norm",)),
    Policy(_ops.RMSNorm, native.layer_norm, _RMS, autocast=("rms_norm",)),
    Policy(_ops.AddRMSNorm, native.layer_norm, _RMS, autocast=("rms_norm",)),
    # Its `eps` vanishes in float16.
    Policy(
        _ops.Normalize,
        native.normalize,
        strides.as_input,
        autocast=("norm.ScalarOpt_dim",),
        trusts_native=lambda x: x.itemsize > 2,
    ),
    # PyTorch's LRN is not fused.
    Policy(
        _ops.LocalResponseNorm,
        native.local_response_norm,
        strides.as_input,
        autocast=_within_local_response_norm,
        trusts_native=_never,
    ),
    Policy(
        _ops.Renorm,
        native.renorm,
        strides.contiguous,
        autocast=("renorm",),
        trusts_native=lambda x: x.ndim > 1,
        sharding=BY_SLICES,
    ),
    # Its fused weight norm has a wrong second derivative, and its spectral norm of zeros is NaN.
    Policy(
        _ops.WeightNorm,
        native.weight_norm,
        strides.contiguous,
        autocast=_within_weight_norm,
        trusts_native=_never,
        sharding=BY_SLICES,
    ),
    Policy(_ops.SpectralNorm, native.spectral_norm, strides.as_input, trusts_native=_never),
)
# The back end builds these, and says which layout and dtype each result has.
_FUSED_ROWS = [
    Policy(record, None, strides.as_input, trusts_native=_never)
    for record in (
        _ops.FusedGroupNorm,
        _ops.FusedInstanceNorm,
        _ops.FusedBatchNorm,
        _ops.FusedLayerNorm,
        _ops.FusedRMSNorm,
        _ops.FusedNormalize,
        _ops.Map,
        _ops.Sum,
    )
]
POLICIES = {row.record.name: row for row in (*_ROWS, *_FUSED_ROWS)}


def output_order(op: Operator, x: Tensor) -> Order:
    return POLICIES[op.name].order(op, x.shape, x.stride())


def under_autocast(
    record: type[Operator], arrays: OptionalTensors, attributes: Attributes
) -> tuple[OptionalTensors, torch.dtype | None]:
    """The tensors in precisions that go together, and the result's dtype if that is wider."""
    x = arrays["x"]
    if not isinstance(x, Tensor) or x.dtype == torch.float64:
        return arrays, None
    device = x.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return arrays, None
    named = {n: t for n, t in arrays.items() if isinstance(t, Tensor) and t.is_floating_point()}
    if "residual" in named:
        dtype = torch.promote_types(x.dtype, named["residual"].dtype)
        x = named["x"] = x.to(dtype)
        named["residual"] = named["residual"].to(dtype)
    rule = POLICIES[record.name].autocast
    operators = rule(x, attributes) if callable(rule) else rule
    widens = _private.autocast_widens(operators, device)
    for name, slot in record.slots.items():
        is_parameter = name in named and slot.trained and slot.role == CHANNELS
        if is_parameter and named[name].itemsize == 2 and (widens or x.dtype == torch.float32):
            named[name] = named[name].float()
    return {**arrays, **named}, torch.float32 if widens else None
