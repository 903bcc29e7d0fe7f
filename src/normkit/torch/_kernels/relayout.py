"""The copy that a graph makes at the edges of a channels-last region."""

import functools
from typing import Any

import torch
from torch import Tensor

from normkit._core import layout
from normkit._core.conforming import Conformer
from normkit._core.layout import Order, Shape
from normkit._core.problem import Operand
from normkit._core.slots import ELEMENTS
from normkit.torch import _private
from normkit.torch._kernels import planning, routes
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._operators.arguments import dtype_name


def relayout(input: Tensor, order: Order) -> Tensor:
    """Returns the input with exactly the dense strides of this order.

    The gradient goes back in the input's own order.
    """
    if input.stride() == layout.dense_strides(input.shape, order):
        return input
    if routes.choose(input, [input]) is not routes.KERNEL:
        copy = input.permute(order).clone(memory_format=torch.contiguous_format)
        return copy.permute([order.index(axis) for axis in range(input.ndim)])
    if input.requires_grad and torch.is_grad_enabled():
        return _Relayout.apply(input, order)
    return _copy(input, order)


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, order: Order) -> Tensor:
        ctx.order = layout.memory_order(input.shape, input.stride())
        ctx.set_materialize_grads(False)
        return _copy(input, order)

    @staticmethod
    @_private.untraced
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:  # type: ignore[override]
        return None if gradient is None else relayout(gradient, ctx.order), None


def _copy(input: Tensor, order: Order) -> Tensor:
    shape = tuple(input.shape)
    wanted = Operand(ELEMENTS, shape, layout.dense_strides(shape, order), dtype_name(input.dtype))
    if layout.same_layout(shape, input.stride(), wanted.strides):  # Only axes of size 1 differ.
        return TorchMemory(input.device).copy(input, *wanted.form)
    return _conformer(input.device, input.stride(), wanted).conform(input, wanted)


@functools.lru_cache(maxsize=256)
def _conformer(device: torch.device, strides: Shape, wanted: Operand) -> Conformer[Tensor, object]:
    """Returns the object that keeps the transposing kernel for these strides."""
    return Conformer(TorchMemory(device), planning.kernels_for(device))
