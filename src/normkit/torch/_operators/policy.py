"""One row for each operator: all that is particular to it in PyTorch.

A row here also registers the custom operators `normkit::<name>` and `normkit::<name>_backward`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit import _ops
from normkit._core.layout import Order, Shape
from normkit._core.slots import CHANNELS, Arrays
from normkit.torch import _private
from normkit.torch._operators import stock, strides

# What a DTensor's shards can do without gathering it.
BY_POSITIONS, BY_SLICES = "positions", "slices"

Question = Callable[[Tensor], bool]


def _always(x: Tensor) -> bool:
    return True


def _never(x: Tensor) -> bool:
    return False


def _windows(x: Tensor, attributes: Sequence[Any]) -> tuple[str, ...]:
    return ("pow.Tensor_Scalar", "avg_pool3d") if x.ndim > 3 else ("pow.Tensor_Scalar",)


def _unless_fused(x: Tensor, attributes: Sequence[Any]) -> tuple[str, ...]:
    is_fused = attributes[0] in (0, x.ndim - 1) and x.dtype != torch.float16
    return () if is_fused or attributes[0] is None else ("norm.ScalarOpt_dim",)


class Policy(NamedTuple):
    record: Any
    stock: Callable[[Any, Arrays], Tensor]
    order: Callable[[Any, Shape, Sequence[int]], Order]
    # The operators within PyTorch's form that autocast may run in float32, given the attributes.
    autocast: str | Callable[[Tensor, Sequence[Any]], tuple[str, ...]] | None = None
    trusts_stock: Question = _always  # whether that stands in for a kernel, or else the formula
    stock_needs_planar: Question = _never
    sharding: str | None = None
    flattens_parameters: bool = False  # whether they may have any shape with one value per channel


_LAYER = strides.unless_on_an_axis(strides.contiguous)
_RMS = strides.unless_on_an_axis(strides.either_format)

_ROWS = (
    Policy(
        _ops.GroupNorm,
        stock.group_norm,
        strides.either_format,
        "group_norm",
        stock_needs_planar=lambda x: x.is_cpu,  # Its channels-last kernel cancels, and can crash.
        sharding=BY_POSITIONS,
    ),
    Policy(
        _ops.InstanceNorm,
        stock.instance_norm,
        strides.contiguous,
        "batch_norm",
        sharding=BY_POSITIONS,
    ),
    Policy(
        _ops.BatchNorm,
        stock.instance_norm,
        strides.either_dense_format,
        "batch_norm",
        sharding=BY_POSITIONS,
        flattens_parameters=True,
    ),
    Policy(_ops.LayerNorm, stock.layer_norm, _LAYER, "layer_norm"),
    Policy(_ops.AddLayerNorm, stock.layer_norm, _LAYER, "layer_norm"),
    Policy(_ops.RMSNorm, stock.layer_norm, _RMS, "rms_norm"),
    Policy(_ops.AddRMSNorm, stock.layer_norm, _RMS, "rms_norm"),
    # Its `eps` vanishes in float16.
    Policy(
        _ops.Normalize,
        stock.normalize,
        strides.as_input,
        "norm.ScalarOpt_dim",
        lambda x: x.itemsize > 2,
    ),
    # PyTorch's LRN is not fused.
    Policy(
        _ops.LocalResponseNorm,
        stock.local_response_norm,
        strides.as_input,
        _windows,
        _never,
    ),
    Policy(
        _ops.Renorm,
        stock.renorm,
        strides.contiguous,
        "renorm",
        lambda x: x.ndim > 1,
        sharding=BY_SLICES,
    ),
    # Its fused weight norm has a wrong second derivative, and its spectral norm of zeros is NaN.
    Policy(
        _ops.WeightNorm,
        stock.weight_norm,
        strides.contiguous,
        _unless_fused,
        _never,
        sharding=BY_SLICES,
    ),
    Policy(_ops.SpectralNorm, stock.spectral_norm, strides.as_input, None, _never),
)
POLICIES = {row.record.name: row for row in _ROWS}


def output_order(op: Any, x: Tensor) -> Order:
    return POLICIES[op.name].order(op, x.shape, x.stride())


def under_autocast(
    record: Any, arrays: Arrays, attributes: Sequence[Any]
) -> tuple[Arrays, torch.dtype | None]:
    """The tensors in precisions that go together, and the result's dtype if that is wider."""
    x = arrays["x"]
    device = x.device.type if isinstance(x, Tensor) and x.dtype != torch.float64 else "meta"
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return arrays, None
    named = {n: t for n, t in arrays.items() if isinstance(t, Tensor) and t.is_floating_point()}
    if "residual" in named:
        dtype = torch.promote_types(x.dtype, named["residual"].dtype)
        x = named["x"] = x.to(dtype)
        named["residual"] = named["residual"].to(dtype)
    rule = POLICIES[record.name].autocast
    operators = rule(x, attributes) if callable(rule) else (rule,) if rule else ()
    widens = _private.autocast_widens(operators, device)
    for name, slot in record.slots.items():
        is_parameter = name in named and slot.trained and slot.role == CHANNELS
        if is_parameter and named[name].itemsize == 2 and (widens or x.dtype == torch.float32):
            named[name] = named[name].float()
    return {**arrays, **named}, torch.float32 if widens else None
