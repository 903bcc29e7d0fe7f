"""Answers without a kernel, from PyTorch's own operators. Each returns the results by name."""

from typing import Any

import torch
from torch import Tensor

from normkit._core.layout import Order
from normkit._core.slots import Arrays
from normkit._ops import formulas
from normkit._ops.chained import Chained
from normkit._ops.operator import Operator
from normkit.torch._operators import primitives
from normkit.torch._operators.arguments import dtype_name
from normkit.torch._operators.policy import POLICIES, output_order


def formula(op: Operator, arrays: Arrays, dtype: torch.dtype, order: Order | None) -> Arrays:
    """Right in every mode of differentiation, which PyTorch's fused operators are not."""
    found = formulas.results(primitives, op, arrays, dtype_name(dtype))
    return finish(op, arrays["x"], found, dtype, order)


def native(op: Operator, arrays: Arrays, dtype: torch.dtype, order: Order | None) -> Arrays:
    """PyTorch's fused operator, for devices without a kernel and for exported graphs."""
    x, policy = arrays["x"], POLICIES[op.name]
    if not policy.trusts_stock(x) or x.numel() == 0 or "lengths" in arrays:
        return formula(op, arrays, dtype, order)
    chain, given = op.chain(arrays, dtype_name(x.dtype)), arrays
    # Between the steps of a chain, nothing is rounded.
    has_steps = bool(chain.before) or len(chain.after) > len({"weight", "bias"} & set(arrays))
    if has_steps or dtype != x.dtype or any(t.dtype != x.dtype for t in arrays.values()):
        given = formulas.widened(primitives, op, arrays)
        if any(given[name] is not arrays[name] for name in op.updated(arrays)):
            return formula(op, arrays, dtype, order)  # The update would go to a copy.
    if policy.stock_needs_planar(x):
        given = {**given, "x": given["x"].contiguous()}
    return finish(op, x, as_written(op, given, dtype_name(x.dtype)), dtype, order)


def as_written(op: Any, arrays: Arrays, dtype: str) -> Arrays:
    """The call as a user writes it with PyTorch alone."""
    stock = POLICIES[op.name].stock
    if not isinstance(op, Chained):
        return {"y": stock(op, arrays)}
    return formulas.around(primitives, op, arrays, dtype, lambda own: stock(op, own))


def finish(
    op: Operator, x: Tensor, found: Arrays, dtype: torch.dtype, order: Order | None
) -> Arrays:
    """With the dtypes and strides that the kernel's results would have."""
    order = output_order(op, x) if order is None else order
    narrow = formulas.narrowed(primitives, found, dtype_name(x.dtype), dtype_name(dtype))
    return {name: _lay_out(y, order) for name, y in narrow.items()}


def _lay_out(y: Tensor, order: Order) -> Tensor:
    if order == tuple(range(y.ndim)):
        return y.contiguous()
    return y.permute(order).contiguous().permute([order.index(a) for a in range(y.ndim)])
