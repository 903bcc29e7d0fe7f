"""Each operator has one row here, with all that is particular to it in PyTorch.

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
from normkit.torch._operators.aliases import Tensors

# These say how the shards of a DTensor can be normalized without gathering it.
BY_POSITIONS, BY_SLICES = "positions", "slices"

Question = Callable[[Tensor], bool]


def _always(x: Tensor) -> bool:
    return True


def _never(x: Tensor) -> bool:
    return False


def _within_local_response_norm(x: Tensor, attributes: Attributes) -> tuple[str, ...]:
    return ("pow.Tensor_Scalar", "avg_pool3d") if x.ndim > 3 else ("pow.Tensor_Scalar",)


def has_fused_weight_norm(x: Tensor, attributes: Attributes) -> bool:
    """Returns whether PyTorch computes this weight norm in one kernel."""
    return attributes["axis"] in (0, x.ndim - 1) and x.dtype != torch.float16


def _within_weight_norm(x: Tensor, attributes: Attributes) -> tuple[str, ...]:
    is_fused = has_fused_weight_norm(x, attributes)
    return () if is_fused or attributes["axis"] is None else ("norm.ScalarOpt_dim",)


class Policy(NamedTuple):
    record: type[Operator]
    native: Callable[..., Tensor] | None
    """PyTorch's own form takes an instance of the record, and the tensors."""
    order: strides.Rule
    autocast: tuple[str, ...] | Callable[[Tensor, Attributes], tuple[str, ...]] = ()
    """Autocast may run these operators of PyTorch's form in float32."""
    trusts_native: Question = _always
    """If this is false for the input, the formula stands in for a kernel, and `native` does not."""
    native_needs_planar: Question = _never
    sharding: str | None = None
    flattens_parameters: bool = False
    """If this is true, parameters may have any shape that has one value for each channel."""


_LAYER = strides.unless_on_an_axis(strides.contiguous)
_RMS = strides.unless_on_an_axis(strides.either_format)

_ROWS = (
    Policy(
        _ops.GroupNorm,
        native.group_norm,
        strides.either_format,
        autocast=("group_norm",),
        # PyTorch's channels-last kernel cancels, and can crash.
        native_needs_planar=lambda x: x.is_cpu,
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
    # In float16, PyTorch's `eps` vanishes.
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
    # PyTorch's fused weight norm has a wrong second derivative. Its spectral norm of zeros is NaN.
    Policy(
        _ops.WeightNorm,
        native.weight_norm,
        strides.contiguous,
        autocast=_within_weight_norm,
        trusts_native=_never,
        sharding=BY_SLICES,
    ),
    Policy(_ops.SpectralNorm, native.spectral_norm, strides.as_input, trusts_native=_never),
    # The back end builds these two, and says which layout and dtype each result has.
    Policy(_ops.Map, None, strides.as_input, trusts_native=_never),
    Policy(_ops.Sum, None, strides.as_input, trusts_native=_never),
)
POLICIES = {row.record.name: row for row in _ROWS}


def output_order(op: Operator, x: Tensor) -> Order:
    return POLICIES[op.name].order(op, x.shape, x.stride())


def is_under_autocast(x: object) -> bool:
    # `may_autocast` overlooks autocast on MPS.
    if not isinstance(x, Tensor) or not (_private.may_autocast() or x.is_mps):
        return False
    device = x.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def under_autocast(
    record: type[Operator], arrays: Tensors, attributes: Attributes
) -> tuple[dict[str, Tensor], torch.dtype | None]:
    """Returns the tensors that need another precision, and the result's dtype if that is wider."""
    if not is_under_autocast(arrays.get("x")) or arrays["x"].dtype == torch.float64:
        return {}, None
    named = {n: t for n, t in arrays.items() if isinstance(t, Tensor) and t.is_floating_point()}
    x, casts = arrays["x"], {}
    if "residual" in named and named["residual"].dtype != x.dtype:
        dtype = torch.promote_types(x.dtype, named["residual"].dtype)
        x = x.to(dtype)
        casts = {"x": x, "residual": named["residual"].to(dtype)}
    rule = POLICIES[record.name].autocast
    operators = rule(x, attributes) if callable(rule) else rule
    widens = _private.autocast_widens(operators, x.device.type)
    for name, tensor in named.items():
        slot = record.slot_for(name)
        is_parameter = slot.trained and slot.role == CHANNELS
        if is_parameter and tensor.itemsize == 2 and (widens or x.dtype == torch.float32):
            casts[name] = tensor.float()
    return casts, torch.float32 if widens else None
