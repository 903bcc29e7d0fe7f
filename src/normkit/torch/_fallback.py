"""Answers without a kernel, from PyTorch's own operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._ops.batch_norm import InstanceNorm
from normkit._ops.operator import Operator
from normkit.torch import _conventions, _primitives, _stock
from normkit.torch._memory import DTYPES


def formula(op: Operator, tensors: Sequence[Any], widen: bool) -> Tensor:
    """Right in every mode of differentiation, which PyTorch's fused operators are not."""
    x = tensors[0]
    if x.numel() == 0:  # Nothing to compute, but every parameter gets its zero gradient.
        return finish(op, x, x + sum(p.sum() * 0 for p in tensors[1:] if p is not None), widen)
    wide = widened(op, tensors)
    if isinstance(op, InstanceNorm) and op.training and tensors[-1] is not None:
        for running, new in zip(tensors[-2:], op.running_formula(_primitives, *wide), strict=True):
            running.detach().copy_(new.detach())
    return finish(op, x, op.formula(_primitives, *wide), widen)


def native(op: Operator, tensors: Sequence[Any], widen: bool) -> Tensor:
    """PyTorch's fused operator, for devices without a kernel and for exported graphs.

    Its LRN is not fused, its fused weight norm has a wrong second derivative, its spectral norm
    of zeros is NaN, and it knows no lengths.
    """
    x, named = tensors[0], dict(zip(op.arrays, tensors, strict=True))
    is_fused = op.family in ("moments", "rows") or (op.name == "renorm" and x.ndim > 1)
    if not is_fused or x.numel() == 0 or named.get("lengths") is not None:
        return formula(op, tensors, widen)
    is_mixed = any(tensor is not None and tensor.dtype != x.dtype for tensor in tensors)
    if is_mixed and op.name != "rms_norm":
        if named.get("running_mean") is not None and named["running_mean"].dtype != torch.float32:
            return formula(op, tensors, widen)  # The update would go to a copy.
        named = dict(zip(op.arrays, _cast(tensors, torch.float32), strict=True))
    if named.get("weight") is None and named.get("bias") is not None:
        named["weight"] = torch.ones_like(named["bias"])  # PyTorch's backward fails without one.
    if op.name == "group_norm" and x.device.type == "cpu":
        named["x"] = named["x"].contiguous()  # Its channels-last kernel cancels, and can crash.
    return finish(op, x, _stock.call(op, *named.values()), widen)


def widened(op: Operator, tensors: Sequence[Any]) -> list[Any]:
    return _cast(tensors, DTYPES[op.compute_dtype(_conventions.dtype_name(tensors[0].dtype))])


def _cast(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    return [t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors]


def finish(op: Operator, x: Tensor, y: Tensor, widen: bool) -> Tensor:
    dtype = torch.float32 if widen else x.dtype
    return lay_out(op, x, y if y.dtype == dtype else y.to(dtype))


def lay_out(op: Operator, x: Tensor, y: Tensor) -> Tensor:
    """With the strides that the kernel's result would have."""
    order = _conventions.output_order(op, x.shape, x.stride())
    if order == tuple(range(x.ndim)):
        return y.contiguous()
    return y.permute(order).contiguous().permute([order.index(a) for a in range(x.ndim)])


def gradients(
    op: Operator,
    tensors: Sequence[Any],
    statistics: Tensor,
    needed: Sequence[bool],
    dy: Tensor,
    widen: bool,
) -> list[Any]:
    """A backward pass that can itself be differentiated or batched."""
    create_graph = torch.is_grad_enabled()
    needed = [
        need and name not in op.constants for name, need in zip(op.arrays, needed, strict=True)
    ]
    tensors = op.restored(tensors, statistics) if dy.numel() else tensors
    with torch.enable_grad():
        # Fresh aliases keep the gradients partial when one input is, or derives from, another.
        aliases = [t.view_as(t) if need else t for t, need in zip(tensors, needed, strict=True)]
        wanted = [t for t, need in zip(aliases, needed, strict=True) if need]
        y = formula(op, aliases, widen)
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph) if wanted else ())
    return [next(found) if need else None for need in needed]
