"""Sends each call to a kernel, or to Paddle's own operators."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from normkit import _cpu
from normkit._backend import BACKEND, INTERPRETED, gpu_obstacle
from normkit._core import cache, layout
from normkit._core.call import Call
from normkit._core.slots import Arrays, present
from normkit._ops.lowering import lower
from normkit.paddle import _amp, _autograd, _conventions, _fallback, _nodes
from normkit.paddle._memory import Tensor, memory_of

observers: list[Callable[..., None]] = []
"""Told of each call, while `explain` runs."""


@paddle.jit.not_to_static  # It has no control flow that depends on a tensor's values.
def apply(
    record: Any,
    arrays: Arrays,
    attributes: Sequence[Any],
    out_dtype: Any = None,
    inplace: Any = False,
) -> Tensor:
    """`arrays` may have None for an absent one."""
    arrays, is_dynamic = present(arrays), paddle.in_dynamic_mode()
    if _amp.is_on():
        arrays, dtype = _amp.cast(record, arrays)
        out_dtype = dtype if out_dtype is None and inplace is False else out_dtype
        with paddle.amp.auto_cast(False):
            return apply(record, arrays, attributes, out_dtype, inplace)
    op: Any
    call, needs_gradient = None, False
    if is_dynamic and BACKEND != "framework":
        op, call, needs_gradient = _call_for(record, arrays, attributes, out_dtype, inplace)
        needs_gradient = needs_gradient and paddle.is_grad_enabled()
    for observer in observers:
        observer(record, arrays, attributes, call is not None)
    # Only Paddle's own operators can hand what they save to the user's hooks.
    if call is None or (needs_gradient and _nodes.are_saved_tensors_hooked()):
        return _without_kernels(record, arrays, attributes, out_dtype, inplace)
    if inplace:
        _conventions.check_overwriting(record.name, arrays)
        call.forward(arrays, arrays["x"])
        arrays["x"]._bump_inplace_version()
        return arrays["x"]
    if needs_gradient:
        return _autograd.record(op, call, arrays)
    return call.results(call.forward(arrays))


def _without_kernels(
    record: Any, arrays: Arrays, attributes: Sequence[Any], out_dtype: Any, inplace: Any
) -> Tensor:
    op, dtype = _conventions.check(record, arrays, attributes, out_dtype, inplace)
    if inplace:
        _conventions.check_overwriting(record.name, arrays)
    found = _fallback.native(op, arrays, dtype)
    if inplace:
        return paddle.assign(found["y"], arrays["x"])
    return tuple(found.values()) if len(found) > 1 else found["y"]


def _call_for(
    record: Any, arrays: Arrays, attributes: Sequence[Any], out_dtype: Any, inplace: Any
) -> tuple[Any, Call | None, bool]:
    """The operator, its call if kernels cover it, and whether any tensor needs a gradient."""
    # Everything that decides whether a kernel can read a tensor as it is.
    key, is_frozen = [record, out_dtype, inplace], True
    for name, t in arrays.items():
        if not (isinstance(t, paddle.Tensor) and t.is_dense() and t._is_initialized()):
            return None, None, False
        key += name, *t.shape, *t.strides, id(t.dtype), t._place_str  # A dtype hashes slowly.
        is_frozen = is_frozen and t.stop_gradient
    entries = cache.entries_for(*key, *attributes)
    if not entries:
        (op, dtype), call = _conventions.check(record, arrays, attributes, out_dtype, inplace), None
        if op.has_kernels and (device := _device_for(arrays["x"].place)):
            specs, strides = _conventions.describe_all(arrays), arrays["x"].strides
            shape = specs["x"].shape
            order = (
                layout.memory_order(shape, strides) if inplace else layout.contiguous_order(shape)
            )
            call = Call(lower(op, specs, strides, order, dtype), *device, arrays)
        entries.append((op, call))
    op, call = entries[0]
    return op, call, not is_frozen


def _device_for(place: Any) -> tuple[Any, Any] | None:
    """The memory and the back end."""
    if place.is_cpu_place():
        return memory_of(None), importlib.import_module("normkit._gpu") if INTERPRETED else _cpu
    if BACKEND != "triton" or not place.is_gpu_place():
        return None
    _host_triton()
    memory = memory_of(place.gpu_device_id())
    return None if gpu_obstacle(memory) else (memory, importlib.import_module("normkit._gpu"))


@functools.cache
def _host_triton() -> None:
    """Triton asks PyTorch for the device. Each call of this would add an import hook."""
    paddle.enable_compat(scope={"triton"})
