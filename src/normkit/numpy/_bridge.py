"""From NumPy arguments to a planned call and its pullback."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from normkit import _cpu
from normkit._ops import checks, layout
from normkit._ops.call import Call, slot_for
from normkit._ops.checks import ArraySpec, Refusal
from normkit._ops.plan import make_plan
from normkit.numpy._memory import DTYPES, Array, NumpyMemory

Pullback = Callable[[Any], tuple[Any, ...]]


def vjp(record: Any, arguments: Sequence[Any], *attributes: Any) -> tuple[Array, Pullback]:
    x, *parameters = arrays = [None if array is None else np.asarray(array) for array in arguments]
    call = _call_for(record, arrays, attributes)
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


def _call_for(record: Any, arrays: Sequence[Any], attributes: Sequence[Any]) -> Call:
    layouts = [a if a is None else (a.shape, a.dtype, a.strides) for a in arrays]
    slot = slot_for(NumpyMemory, record, *layouts, *attributes)
    if not slot:
        specs = [a if a is None else ArraySpec(a.shape, a.dtype.name, "cpu") for a in arrays]
        try:
            op = record.check(*specs, *attributes)
        except Refusal as refusal:
            raise refusal.as_error(record.name, {}) from None
        x = arrays[0]
        strides = [stride // x.itemsize for stride in x.strides]
        plan = make_plan(op, specs, strides, layout.memory_order(x.shape, strides), x.dtype.name)
        slot.append(Call(plan, NumpyMemory(), _cpu.prepare))
    return slot[0]
