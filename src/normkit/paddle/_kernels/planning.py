"""Finds the bound call for a set of tensors in the cache, or checks them and makes one."""

import importlib
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from normkit import _cpu
from normkit._core import cache, layout
from normkit._core.interfaces import Device
from normkit._devices import BACKEND, INTERPRETED, self_check, why_gpu_unsupported
from normkit._devices.guarded import guarded_gpu
from normkit._ops.operator import Attributes, Operator
from normkit.paddle._kernels.calls import PaddleCall
from normkit.paddle._kernels.memory import PaddleGpuMemory, memory_of
from normkit.paddle._operators import arguments, primitives

_HAS_ONLY_A_CPU = not (
    paddle.device.is_compiled_with_cuda()
    or paddle.device.is_compiled_with_xpu()
    or paddle.device.is_compiled_with_ipu()
    or paddle.device.get_all_custom_device_type()
)


def call_for(
    record: type[Operator],
    arrays: Mapping[str, Tensor],
    attributes: Attributes,
    out_dtype: object,
    inplace: object,
) -> tuple[PaddleCall | None, bool]:
    """The call, if kernels cover it, and whether any tensor needs a gradient.

    A record always gets the same attributes, in the same order.
    """
    # These have everything that decides whether a kernel can read a tensor as it is.
    forms: list[object] = []
    is_frozen = True
    t: Any
    for name, t in arrays.items():
        if not (isinstance(t, Tensor) and t.is_dense() and t._is_initialized()):
            return None, False
        # Strides and a place's name are slow to get, and a dtype is slow to hash.
        strides = t.is_contiguous() or tuple(t.strides)
        forms += name, *t.shape, strides, id(t.dtype), _HAS_ONLY_A_CPU or t._place_str
        is_frozen = is_frozen and t.stop_gradient
    entries = cache.entries_for(record, out_dtype, inplace, tuple(forms), *attributes.values())
    if not entries:
        op, dtype = arguments.check(record, arrays, attributes, out_dtype, inplace)
        entries.append(_bind(op, arrays, dtype, bool(inplace)) if op.has_kernels else None)
    return entries[0], not is_frozen


def call_in_graph(op: Operator, arrays: Mapping[str, Tensor], dtype: str) -> Any:
    """For a graph's CPU tensors. Its backward pass reads no result, which a graph may overwrite."""
    key: list[object] = [op, dtype]
    for name, t in arrays.items():
        key += name, *t.shape, *t.strides, id(t.dtype)
    entries = cache.entries_for(*key)
    if not entries:
        arguments.check_sizes(op, arrays)
        entries.append(_bind(op, arrays, dtype, inplace=False, may_keep_result=False))
    return entries[0]


def _bind(
    op: Operator,
    arrays: Mapping[str, Tensor],
    dtype: str,
    inplace: bool,
    may_keep_result: bool = True,
) -> PaddleCall | None:
    """None where no kernel runs on the input's device."""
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
    call = PaddleCall(
        op, arrays, memory, device, order=order, dtype=dtype, may_keep_result=may_keep_result
    )
    if isinstance(memory, PaddleGpuMemory):
        self_check.ensure(call.problem, memory, primitives)
    return call


def _gpu_kernels() -> Device[Any]:
    """Imported late, since they need Triton."""
    return importlib.import_module("normkit._gpu")
