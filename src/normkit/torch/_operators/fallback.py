"""Computes a call with PyTorch's own operators. Each function returns the results by name."""

import torch
from torch import Tensor

from normkit._core.layout import Order
from normkit._ops import LayerNorm, formulas
from normkit._ops.chained import Chained
from normkit._ops.operator import Operator
from normkit.torch._operators import primitives
from normkit.torch._operators.aliases import Tensors
from normkit.torch._operators.arguments import dtype_name
from normkit.torch._operators.policy import POLICIES, output_order


def formula(op: Operator, arrays: Tensors, dtype: torch.dtype, order: Order | None) -> Tensors:
    """Runs the formula. Unlike PyTorch's fused operators, it has every derivative."""
    found = formulas.results(primitives, op, arrays, dtype_name(dtype))
    return finish(op, arrays["x"], found, dtype, order)


def native(op: Operator, arrays: Tensors, dtype: torch.dtype, order: Order | None) -> Tensors:
    """Runs PyTorch's fused operator, for devices without a kernel and for exported graphs."""
    x, policy = arrays["x"], POLICIES[op.name]
    has_no_native = "lengths" in arrays or _is_grouped_layer_norm(op)
    if has_no_native or not policy.trusts_native(x) or x.numel() == 0:
        return formula(op, arrays, dtype, order)
    given = arrays
    # Between the steps around a norm, nothing is rounded.
    has_steps = formulas.has_steps_beside_affine(op, arrays)
    if has_steps or dtype != x.dtype or any(t.dtype != x.dtype for t in arrays.values()):
        given = formulas.widened(primitives, op, arrays)
        if any(given[name] is not arrays[name] for name in op.updated(arrays)):
            return formula(op, arrays, dtype, order)  # The update would go to a copy.
    if policy.native_needs_planar(x):
        given = {**given, "x": given["x"].contiguous()}
    return finish(op, x, as_written(op, given, dtype_name(x.dtype)), dtype, order)


def as_written(op: Operator, arrays: Tensors, dtype: str) -> Tensors:
    """Computes the call as a user writes it with PyTorch alone."""
    norm = POLICIES[op.name].native
    if norm is None or _is_grouped_layer_norm(op):
        return formulas.results(primitives, op, arrays, dtype)
    if not isinstance(op, Chained):
        return {"y": norm(op, arrays)}
    return formulas.around(primitives, op, arrays, dtype, lambda own: norm(op, own))


def _is_grouped_layer_norm(op: Operator) -> bool:
    """PyTorch's layer and RMS norm take no groups."""
    return isinstance(op, LayerNorm) and op.groups > 1


def finish(
    op: Operator, x: Tensor, found: Tensors, dtype: torch.dtype, order: Order | None
) -> Tensors:
    """Gives the results the dtypes and strides that the kernel's would have."""
    order = output_order(op, x) if order is None else order
    narrow = formulas.narrowed(primitives, found, dtype_name(x.dtype), dtype_name(dtype))
    return {name: _lay_out(y, order) for name, y in narrow.items()}


def _lay_out(y: Tensor, order: Order) -> Tensor:
    if order == tuple(range(y.ndim)):
        return y.contiguous()
    return y.permute(order).contiguous().permute([order.index(a) for a in range(y.ndim)])
