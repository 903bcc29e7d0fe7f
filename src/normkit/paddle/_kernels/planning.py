"""Binds an operator to Paddle's tensors: it chooses the result's layout and the device."""

import importlib
from collections.abc import Hashable, Mapping
from typing import Any

from paddle import Tensor

from normkit import _cpu
from normkit._core import layout
from normkit._core.dispatch import BoundCall, dispatcher
from normkit._core.interfaces import Device
from normkit._devices import BACKEND, INTERPRETED, self_check, why_gpu_unsupported
from normkit._devices.guarded import guarded_gpu
from normkit._ops.binding import OperatorCall
from normkit._ops.operator import Attributes, Operator
from normkit.paddle._kernels.memory import HAS_ONLY_A_CPU, PaddleGpuMemory, memory_of
from normkit.paddle._operators import arguments, primitives

PaddleCall = OperatorCall[Tensor]


def form_of(arrays: Mapping[str, Any]) -> Hashable | None:
    """Returns all that a bound call depends on, or None unless all are dense and hold data."""
    form: list[object] = []
    for name, t in arrays.items():
        if t is None:
            continue
        if not (isinstance(t, Tensor) and t.is_dense() and t._is_initialized()):
            return None
        # Strides and a place's name are slow to get, and a dtype is slow to hash.
        strides = t.is_contiguous() or tuple(t.strides)
        place = HAS_ONLY_A_CPU or t._place_str
        form += name, *t.shape, strides, id(t.dtype), place, t.stop_gradient
    return tuple(form)


def _bind_in_graph(
    record: type[Operator], arrays: Mapping[str, Tensor], attributes: Attributes, dtype: str
) -> BoundCall:
    """Checks the sizes that a graph left open, and binds the call."""
    op, _ = arguments.check(record, arrays, attributes)
    # The backward pass may read no result, which a graph may overwrite.
    call = bind(op, arrays, dtype, inplace=False, may_keep_result=False)
    return BoundCall(lambda _: call)


_find_in_graph = dispatcher(form_of, _bind_in_graph)


def call_in_graph(op: Operator, arrays: Mapping[str, Tensor], dtype: str) -> PaddleCall:
    return _find_in_graph(type(op), arrays, op.attributes, dtype)


def bind(
    op: Operator,
    arrays: Mapping[str, Tensor],
    dtype: str,
    inplace: bool,
    may_keep_result: bool = True,
) -> PaddleCall | None:
    """Returns None where no kernel runs on the input's device."""
    x = arrays["x"]
    place: Any = x.place
    device: Device[Any]
    if place.is_cpu_place():
        memory = memory_of(None)
        device = _gpu_kernels() if INTERPRETED else _cpu
    elif place.is_gpu_place() and BACKEND == "triton":
        memory = memory_of(place.gpu_device_id())
        assert isinstance(memory, PaddleGpuMemory)
        if why_gpu_unsupported(memory):
            return None
        device = guarded_gpu(op, primitives, memory, memory_of(None))
    else:
        return None
    shape = tuple(x.shape)
    order = layout.memory_order(shape, x.strides) if inplace else layout.contiguous_order(shape)
    call = OperatorCall(
        op, arrays, memory, device, order=order, dtype=dtype, may_keep_result=may_keep_result
    )
    if isinstance(memory, PaddleGpuMemory):
        self_check.ensure(call.problem, memory, primitives)
    return call


def _gpu_kernels() -> Device[Any]:
    """Imports the GPU kernels late, since they need Triton."""
    return importlib.import_module("normkit._gpu")
