"""Binds an operator to PyTorch's tensors: it chooses the result's layout and the device."""

import functools
import importlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit import _devices
from normkit._core import expression
from normkit._core.dispatch import BoundCall, dispatcher
from normkit._core.interfaces import Device
from normkit._core.layout import Order
from normkit._core.picking import picker
from normkit._core.problem import Problem
from normkit._devices import INTERPRETED, self_check
from normkit._devices.guarded import guarded_gpu
from normkit._ops.binding import OperatorCall
from normkit._ops.lowering import lower
from normkit._ops.operator import Attributes, Operator
from normkit.torch._kernels.guards import Guard, form_of, guard_for
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._operators import arguments, policy, primitives
from normkit.torch._operators.aliases import Tensors


class BackwardGuard(NamedTuple):
    """Recognizes a gradient and saved tensors that the kernels can read as they lie."""

    form: Hashable
    matches: Guard


class TorchCall(OperatorCall[torch.Tensor]):
    backward_guard: BackwardGuard | None = None
    pooled: "TorchCall | None" = None
    """`recompute()` keeps its twin of the call here."""

    @functools.cached_property
    def terms_of_total(self) -> list[str]:
        """The names of the tensors that the second result is computed from."""
        read = expression.operands(self.problem.fusion.before)
        return [name for name in read if name in self.problem.inputs]

    @functools.cached_property
    def gradient_names(self) -> list[str]:
        """The name of each input's gradient, in order. It is empty for an input without one."""
        sources = dict(self.problem.backward_plan.sources)
        return [sources.get(name, "") for name in self.problem.inputs]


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
    """Lowers a call without binding it to a device, so fake tensors will do."""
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


def call_for(
    record: type[Operator],
    arrays: Tensors,
    attributes: Attributes,
    dtype: torch.dtype,
    order: Order | None,
    strides: tuple[int, ...] | None = None,
) -> TorchCall:
    """Returns the call for tensors in their slots. It is checked and bound when first seen."""
    numbers = repr(attributes.get("number_values"))  # As text, 0.0 and −0.0 differ.
    return _find(record, arrays, attributes, dtype, order, strides, numbers)


def _bind(
    record: type[Operator],
    arrays: Tensors,
    attributes: Attributes,
    dtype: torch.dtype,
    order: Order | None,
    strides: Sequence[int] | None,
    numbers: str,
) -> BoundCall:
    op, x = arguments.check(record, arrays, attributes), arrays["x"]
    strides, order = _layouts(op, x, order, strides)
    on_card = _is_a_card(x.device)
    memory, dtype_name = TorchMemory(x.device), arguments.dtype_name(dtype)
    device: Device[Any] = kernels_for(x.device)
    if on_card:
        device = guarded_gpu(op, primitives, memory, TorchMemory(torch.device("cpu")))
    call = TorchCall(op, arrays, memory, device, order=order, dtype=dtype_name, strides=strides)
    if on_card:
        self_check.ensure(call.problem, memory, primitives)
    return BoundCall(lambda _: call, picker(list(arrays)), guard_for(list(arrays.values())))


_find = dispatcher(form_of, _bind)
