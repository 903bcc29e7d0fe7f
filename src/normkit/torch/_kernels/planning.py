"""Lowers a checked call on tensors to a problem, and binds that to their device."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from normkit._backend import INTERPRETED
from normkit._core import cache
from normkit._core.call import Call
from normkit._core.layout import Order
from normkit._core.problem import Problem
from normkit._core.slots import Arrays
from normkit._ops.lowering import lower
from normkit._ops.operator import Operator
from normkit.torch._kernels.guards import Guard, guard_for
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._operators import arguments, policy

# Calls with the same attributes and classes, and inputs of one size, that are told apart by guards.
_MOST_ENTRIES = 16


class TorchCall(Call):
    op: Operator
    backward_guard: Guard | None = None
    """Passes an upstream gradient and saved tensors that the kernels can read as they are."""


class Entry(NamedTuple):
    """In the cache. `run` takes the arrays, and returns what the public function does."""

    guard: Guard
    run: Callable[[Arrays], Any]


def remember(entries: list[Entry], arrays: Arrays, run: Callable[[Arrays], Any]) -> None:
    entries[:] = [Entry(guard_for(arrays), run), *entries][:_MOST_ENTRIES]


def problem_for(
    op: Operator,
    arrays: Arrays,
    dtype: torch.dtype,
    order: Order | None,
    strides: Sequence[int] | None = None,
) -> Problem:
    """`strides` are the input's, if it is no longer at hand."""
    x = arrays["x"]
    strides = x.stride() if strides is None else strides
    order = policy.POLICIES[op.name].order(op, x.shape, strides) if order is None else order
    return lower(op, arguments.describe_all(arrays), strides, order, arguments.dtype_name(dtype))


def bind(op: Operator, problem: Problem, arrays: Arrays) -> TorchCall:
    device = arrays["x"].device
    on_cpu = device.type == "cpu" and not INTERPRETED
    back_end: Any = importlib.import_module("normkit._cpu" if on_cpu else "normkit._gpu")
    call = TorchCall(problem, TorchMemory(device), back_end, arrays)
    call.op = op
    return call


def call_for(
    record: Any,
    arrays: Arrays,
    attributes: Sequence[Any],
    dtype: Any,
    order: Order | None,
    strides: Any = None,
) -> TorchCall:
    """For callers that run the call themselves. It is checked when it is first seen."""
    key = tuple(arrays), arrays["x"].numel(), dtype, order, strides
    entries = cache.entries_for(TorchCall, record, key, *attributes)
    for guard, call in entries:
        if guard(arrays):
            return call
    op = arguments.check(record, arrays, attributes)
    call = bind(op, problem_for(op, arrays, dtype, order, strides), arrays)
    remember(entries, arrays, call)  # type: ignore[arg-type]
    return call
