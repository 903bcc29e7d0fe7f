"""Answers without a kernel, from PyTorch's own operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._ops.group_norm import GroupNorm
from normkit._ops.operator import Operator
from normkit._ops.renorm import Renorm
from normkit.torch import _conventions, _primitives
from normkit.torch._memory import DTYPES


def formula(op: Operator, tensors: Sequence[Any], widen: bool) -> Tensor:
    """Right in every mode of differentiation, which PyTorch's fused operators are not."""
    x = tensors[0]
    if x.numel() == 0:  # Nothing to compute, but every parameter gets its zero gradient.
        y = x + sum(p.sum() * 0 for p in tensors[1:] if p is not None)
    else:
        dtype = DTYPES[op.compute_dtype(_conventions.dtype_name(x.dtype))]
        y = op.formula(_primitives, *(t if t is None else t.to(dtype) for t in tensors))
    return _finish(op, x, y, widen)


def native(op: Operator, tensors: Sequence[Any], widen: bool) -> Tensor:
    """PyTorch's fused operator, for devices without a kernel and for exported graphs.

    Its LRN is not fused, and its fused weight norm has a wrong second derivative.
    """
    x = tensors[0]
    if isinstance(op, GroupNorm) and x.numel() != 0:
        y = _native_group_norm(op, *tensors)
    elif isinstance(op, Renorm) and x.ndim > 1:
        y = torch.renorm(x, op.p, op.axis, op.max_norm)
    else:
        return formula(op, tensors, widen)
    return _finish(op, x, y, widen)


def _native_group_norm(op: GroupNorm, x: Any, weight: Any, bias: Any) -> Tensor:
    if any(p is not None and p.dtype != x.dtype for p in (weight, bias)):
        x, weight, bias = (t if t is None else t.float() for t in (x, weight, bias))
    if weight is None and bias is not None:  # PyTorch's backward fails without a weight.
        weight = torch.ones_like(bias)
    if x.device.type == "cpu":  # Its channels-last kernel cancels, and can crash in backward.
        x = x.contiguous()
    return _primitives.activate(torch.group_norm(x, op.groups, weight, bias, op.eps), op.activation)


def _finish(op: Operator, x: Tensor, y: Tensor, widen: bool) -> Tensor:
    y = y.to(torch.float32 if widen else x.dtype)
    order = _conventions.output_order(op.name, x.shape, x.stride())
    if order == tuple(range(x.ndim)):
        return y.contiguous()
    return y.permute(order).contiguous().permute([order.index(a) for a in range(x.ndim)])


def gradients(
    op: Operator, tensors: Sequence[Any], needed: Sequence[bool], dy: Tensor, widen: bool
) -> list[Tensor | None]:
    """A backward pass that can itself be differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases keep the gradients partial when one input is, or derives from, another.
        aliases = [t.view_as(t) if need else t for t, need in zip(tensors, needed, strict=True)]
        wanted = [t for t, need in zip(aliases, needed, strict=True) if need]
        y = formula(op, aliases, widen)
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(found) if need else None for need in needed]
