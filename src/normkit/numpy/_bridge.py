"""From NumPy arguments to a planned call and its pullback."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from normkit import _cpu
from normkit._ops import checks, layout
from normkit._ops.call import Call
from normkit._ops.checks import ArraySpec, Refusal
from normkit._ops.plan import PLAN_CACHE_SIZE, make_plan
from normkit.numpy._memory import DTYPES, Array, NumpyMemory

Pullback = Callable[[Any], tuple[Any, ...]]


def vjp(record: Any, arguments: Sequence[Any], *attributes: Any) -> tuple[Array, Pullback]:
    x, *parameters = arrays = [None if array is None else np.asarray(array) for array in arguments]
    layouts = tuple(None if a is None else (a.shape, a.dtype, a.strides) for a in arrays)
    try:
        call = _plan_call(record, layouts, *attributes)
    except TypeError:  # Perhaps an unhashable attribute, which the check will name.
        call = _plan_call.__wrapped__(record, layouts, *attributes)
    y, statistics = call.forward(x, parameters)

    def pullback(dy: Any) -> tuple[Any, ...]:
        upstream = np.asarray(dy)
        try:
            checks.float_array("dy", ArraySpec(upstream.shape, upstream.dtype.name, "cpu"))
            if upstream.shape != call.plan.shape:
                raise Refusal(
                    "dy", f"has shape {upstream.shape}", f"the result's {call.plan.shape}"
                )
        except Refusal as refusal:
            raise refusal.as_error(record.name, {}) from None
        gradients = call.backward(upstream, x, statistics, parameters, needs_dx=True)
        return tuple(
            None if array is None else gradient.astype(DTYPES[array.dtype.name], copy=False)
            for array, gradient in zip(arrays, gradients, strict=True)
        )

    return y, pullback


@functools.lru_cache(PLAN_CACHE_SIZE, typed=True)
def _plan_call(record: Any, layouts: tuple[Any, ...], *attributes: Any) -> Call:
    specs = [found and ArraySpec(found[0], found[1].name, "cpu") for found in layouts]
    try:
        op = record.check(*specs, *attributes)
    except Refusal as refusal:
        raise refusal.as_error(record.name, {}) from None
    shape, dtype, byte_strides = layouts[0]
    strides = [stride // dtype.itemsize for stride in byte_strides]
    plan = make_plan(op, specs, strides, layout.memory_order(shape, strides), dtype.name)
    return Call(plan, NumpyMemory(), _cpu.prepare)
