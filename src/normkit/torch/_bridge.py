"""Sends each call to a kernel, a compiled graph's custom operator, or a fallback."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from normkit._ops.call import Call
from normkit.torch import _conventions, _custom_ops, _fallback, _planning

_PLAIN = (Tensor, torch.nn.Parameter)


def apply(record: Any, tensors: Sequence[Any], *attributes: Any) -> Tensor:
    x = tensors[0]
    widen = torch._C._is_any_autocast_enabled() and _conventions.autocast_widens(record.name, x)
    if widen:  # Autocast accepts parameters of any precision.
        tensors = [x, *(p.float() if _is_16_bit(p) else p for p in tensors[1:])]
    compiling = torch.compiler.is_compiling()
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _fallback.formula(_conventions.check(record, tensors, attributes), tensors, widen)
    is_recorded = torch.compiler.is_exporting() if compiling else _is_traced()
    if is_recorded or not _are_plain(tensors, compiling) or not _planning.has_kernels(x):
        return _fallback.native(_conventions.check(record, tensors, attributes), tensors, widen)
    if compiling:
        return _custom_ops.apply(_conventions.check(record, tensors, attributes), tensors, widen)
    call = _planning.call_for(record, tensors, attributes, widen)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return _record(call, *tensors)
    y: Tensor = call.forward(x, tensors[1:])[0]
    return y


def _is_16_bit(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in (torch.float16, torch.bfloat16)


def _is_traced() -> bool:
    """Tracers and dispatch modes cannot see a kernel that is called by address."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def _are_plain(tensors: Sequence[Any], compiling: bool) -> bool:
    """A subclass may hold no data, or give operators a meaning of its own."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN or tensor.is_nested:
            return False
        if not (compiling or torch._C._has_storage(tensor)):
            return False
    return tensors[0] is not None


class _Kernel(torch.autograd.Function):
    # With `setup_context`, which torch.func would need, a call takes four times as long.
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> Tensor:
        y, statistics = call.forward(tensors[0], tensors[1:])
        ctx.call, ctx.statistics = call, statistics
        ctx.save_for_backward(*tensors)
        result: Tensor = y
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call, tensors, needed = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or _is_traced() or not _are_plain([dy, *tensors], False):
            widen = call.plan.output_dtype != call.plan.dtype
            return None, *_fallback.gradients(call.plan.op, tensors, needed, dy, widen)
        return None, *call.backward(dy, tensors[0], ctx.statistics, tensors[1:], needed[0])


# `Function.apply` would look for torch.func's wrappers again, at 5 µs a call.
_record: Callable[..., Tensor] = super(torch.autograd.Function, _Kernel).apply  # type: ignore[misc]
