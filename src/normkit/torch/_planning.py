"""Finds the planned call for some tensors, checking them the first time that they are seen."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._ops.call import Call
from normkit._ops.checks import ArraySpec
from normkit._ops.operator import Operator
from normkit._ops.plan import PLAN_CACHE_SIZE, Plan, Steps, make_plan
from normkit.torch import _conventions
from normkit.torch._memory import TorchMemory


def plan_for(op: Operator, x: Tensor, widen: bool) -> Plan:
    spec = ArraySpec(tuple(x.shape), _conventions.dtype_name(x.dtype), str(x.device))
    order = _conventions.output_order(op.name, spec.shape, x.stride())
    return make_plan(op, spec, x.stride(), order, "float32" if widen else spec.dtype)


def has_kernels(backend: str | None, x: Tensor) -> bool:
    return backend != "framework" and x.device.type == "cpu"


def _kernels(device: torch.device) -> Callable[[Plan], Steps]:
    from normkit import _cpu

    return _cpu.prepare


def call_for(record: Any, tensors: Sequence[Any], attributes: Sequence[Any], widen: bool) -> Call:
    try:
        layouts = [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]
        slot = _slot(record, widen, tensors[0].stride(), *layouts, *attributes)
    except (TypeError, RuntimeError):  # Unhashable or not dense: the check will say which.
        slot = []
    if not slot:
        plan = plan_for(_conventions.check(record, tensors, attributes), tensors[0], widen)
        device = tensors[0].device
        slot.append(Call(plan, TorchMemory(device), _kernels(device)))
    return slot[0]


@functools.lru_cache(PLAN_CACHE_SIZE, typed=True)
def _slot(*key: Any) -> list[Call]:
    """A place for the call with this key. The cache never holds on to a tensor."""
    return []
