"""What PyTorch adds to binding a call: the result's layout, the device, and guards in the cache."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from normkit import _devices
from normkit._core import cache, expression
from normkit._core.interfaces import Device
from normkit._core.layout import Order
from normkit._core.problem import Problem
from normkit._devices import INTERPRETED, self_check
from normkit._devices.guarded import guarded_gpu
from normkit._ops.binding import OperatorCall
from normkit._ops.lowering import lower
from normkit._ops.operator import Attributes, Operator
from normkit.torch._kernels.guards import Guard, guard_for
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._operators import arguments, policy, primitives
from normkit.torch._operators.aliases import Tensors

# Calls with the same attributes and classes, and inputs of one size, that are told apart by guards.
_MOST_ENTRIES = 16

_Cached = TypeVar("_Cached")


class TorchCall(OperatorCall[torch.Tensor]):
    backward_guard: Guard | None = None
    """Passes an upstream gradient and saved tensors that the kernels can read as they are."""
    pooled: "TorchCall | None" = None
    """Its twin for `recompute()`, once that has needed one."""

    @functools.cached_property
    def terms_of_total(self) -> list[str]:
        """The tensors that the second result is computed from."""
        read = expression.operands(self.problem.fusion.before)
        return [name for name in read if name in self.problem.inputs]


class Entry(NamedTuple, Generic[_Cached]):
    """In the cache: a call, or a function that runs one, for the tensors that `guard` passes."""

    guard: Guard
    cached: _Cached


def remember(entries: list[Entry[_Cached]], arrays: Tensors, cached: _Cached) -> None:
    entries[:] = [Entry(guard_for(arrays), cached), *entries][:_MOST_ENTRIES]


class _Layouts(NamedTuple):
    input_strides: Sequence[int]
    result_order: Order


def _layouts(
    op: Operator, x: Tensor, order: Order | None, strides: Sequence[int] | None
) -> _Layouts:
    """`strides` are given if `x` only stands in for the input. `order` defaults to PyTorch's."""
    if strides is None:
        strides = x.stride()
    if order is None:
        order = policy.POLICIES[op.name].order(op, x.shape, strides)
    return _Layouts(strides, order)


def problem_for(
    op: Operator,
    arrays: Tensors,
    dtype: torch.dtype,
    order: Order | None,
    strides: Sequence[int] | None = None,
) -> Problem:
    """Without a device, for fake tensors."""
    x = arrays["x"]
    strides, order = _layouts(op, x, order, strides)
    return lower(op, arguments.describe_all(arrays), strides, order, arguments.dtype_name(dtype))


def _takes_gpu_kernels(device: torch.device) -> bool:
    return device.type != "cpu" or INTERPRETED


def _is_a_card(device: torch.device) -> bool:
    """Under the interpreter nothing is checked, and no fallback may hide a kernel's fault."""
    return _takes_gpu_kernels(device) and not _devices.INTERPRETED


def kernels_for(device: torch.device) -> Device[Any]:
    return importlib.import_module("normkit._gpu" if _takes_gpu_kernels(device) else "normkit._cpu")


def bind(
    op: Operator,
    arrays: Tensors,
    dtype: torch.dtype,
    order: Order | None,
    strides: Sequence[int] | None = None,
) -> TorchCall:
    x = arrays["x"]
    strides, order = _layouts(op, x, order, strides)
    on_card = _is_a_card(x.device)
    memory, dtype_name = TorchMemory(x.device), arguments.dtype_name(dtype)
    device: Device[Any] = kernels_for(x.device)
    if on_card:
        device = guarded_gpu(op, primitives, memory, TorchMemory(torch.device("cpu")))
    call = TorchCall(op, arrays, memory, device, order=order, dtype=dtype_name, strides=strides)
    if on_card:
        self_check.ensure(call.problem, memory, primitives)
    return call


def call_for(
    record: type[Operator],
    arrays: Tensors,
    attributes: Attributes,
    dtype: torch.dtype,
    order: Order | None,
    strides: tuple[int, ...] | None = None,
) -> TorchCall:
    """For callers that run the call themselves. It is checked when it is first seen."""
    key = tuple(arrays), tuple(attributes), arrays["x"].numel(), dtype, order, strides
    entries: list[Entry[TorchCall]] = cache.entries_for(
        TorchCall, record, key, *attributes.values()
    )
    for guard, call in entries:
        if guard(arrays):
            return call
    op = arguments.check(record, arrays, attributes)
    call = bind(op, arrays, dtype, order, strides)
    remember(entries, arrays, call)
    return call
