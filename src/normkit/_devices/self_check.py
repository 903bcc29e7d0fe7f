"""Compares small calls of a reduction with the framework's operators, before a GPU first uses it.

A kernel that is wrong on some card or with some Triton would otherwise spoil a run in silence.
"""

import importlib
import threading
from collections.abc import Mapping

import numpy as np

from normkit import _devices
from normkit._core import layout
from normkit._core.problem import BackwardPlan, Problem
from normkit._devices import GpuMemory
from normkit._devices.samples import SAMPLES, Sample
from normkit._ops import formulas
from normkit._ops.binding import OperatorCall
from normkit._ops.namespace import Namespace, TensorT, absolute
from normkit._ops.operator import Operator

# The tolerances are shares of a tensor's largest value. They only tell a fault from rounding.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}

_checked: set[tuple[object, type, str]] = set()
_lock = threading.Lock()  # Other threads must wait for the verdict.


def ensure(problem: Problem, memory: GpuMemory[TensorT], xp: Namespace[TensorT]) -> None:
    """Checks the problem's reduction and dtype once for each GPU, and rejects a GPU that fails.

    If the GPU is too full for the check, that error is raised, and the next call checks again.
    """
    reduction, dtype = type(problem.reduction), problem.dx.dtype
    with _lock:
        if (memory, reduction, dtype) in _checked or memory in _devices.faults:
            return
        for sample in SAMPLES[reduction]:
            if sample.in_self_check and (fault := _fault(sample, dtype, memory, xp)):
                _devices.reject(memory, fault)
                break
        _checked.add((memory, reduction, dtype))


def _fault(
    sample: Sample, dtype: str, memory: GpuMemory[TensorT], xp: Namespace[TensorT]
) -> str | None:
    """Returns the reason why the sample fails on this GPU, or None if it passes."""
    name = f"{sample.record.name} in {dtype}"
    with memory.on_device():
        if memory.is_capturing():
            return "kernels cannot be checked during graph capture, so run the model before it"
        try:
            found = errors(sample, dtype, memory, xp)
        except Exception as error:  # Building, loading and launching raise unrelated classes.
            if _devices.is_out_of_memory(error):
                raise
            return f"a small {name} failed ({_devices.in_brief(error)})"
    for array, share in found.items():
        if not share <= _TOLERANCES[dtype]:
            return f"a small {name} came out wrong ({array} is off by {share:.1e})"
    return None


def errors(
    sample: Sample, dtype: str, memory: GpuMemory[TensorT], xp: Namespace[TensorT]
) -> dict[str, float]:
    """Returns the errors of the result and of each gradient, as shares of their largest values.

    The true values come from the operator's formulas, in float64 on the CPU.
    """
    generator = np.random.default_rng(0)

    def drawn(shape: layout.Shape) -> TensorT:
        # A mean of 1 keeps the sums, and spectral norm's divisor, far from zero.
        return xp.cast(memory.from_numpy(generator.normal(1, 1, shape)), dtype)

    def on_host(array: TensorT) -> TensorT:
        return memory.to_host(xp.cast(array, "float64"))

    def share(found: TensorT, true: TensorT) -> float:
        difference = absolute(on_host(found) - true)
        # Not every framework's maximum passes a NaN on, but its sum does.
        largest = difference.max() + difference.sum() * 0
        return float(largest / absolute(true).max())  # type: ignore[arg-type]

    arrays = {name: drawn(shape) for name, shape in sample.shapes.items()}
    op = sample.check({name: memory.describe(array) for name, array in arrays.items()})
    arrays = op.in_slots(arrays)
    dy = drawn(op.result_shape(sample.shape))
    y, gradients, plan = _run_kernels(op, arrays, dy, dtype, memory)
    wide = {name: on_host(array) for name, array in arrays.items()}
    true_y = formulas.results(xp, op, wide, "float64")["y"]
    true_gradients = formulas.gradients(xp, op, wide | {"dy": on_host(dy)}, plan)
    shares = {
        f"d{op.argument_for(slot)}": share(gradients[slot], true)
        for slot, true in true_gradients.items()
    }
    return {"y": share(y, true_y), **shares}


def _run_kernels(
    op: Operator, arrays: Mapping[str, TensorT], dy: TensorT, dtype: str, memory: GpuMemory[TensorT]
) -> tuple[TensorT, Mapping[str, TensorT], BackwardPlan]:
    """Runs both passes without autograd. Returns the result, the gradients and their plan."""
    device = importlib.import_module("normkit._gpu")
    order = layout.contiguous_order(tuple(arrays["x"].shape))
    call = OperatorCall(op, arrays, memory, device, order=order, dtype=dtype)
    named = call.forward(arrays)
    return named["y"], call.backward(named | {"dy": dy}, needs_dx=True), call.problem.backward_plan
