"""Compares small calls of a reduction with the framework's operators, before a GPU first uses it.

A kernel that is wrong on some card or with some Triton would otherwise spoil a run in silence.
"""

import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Generic, NamedTuple

import numpy as np

from normkit import _devices, _ops
from normkit._core import layout
from normkit._core.expression import operand
from normkit._core.fusion import Fusion, X
from normkit._core.layout import Shape
from normkit._core.problem import Bilinear, Moments, NoNorm, Problem, Rows, Slices, Window
from normkit._core.slots import CHANNELS
from normkit._devices import GpuMemory
from normkit._ops import formulas
from normkit._ops.binding import OperatorCall
from normkit._ops.namespace import Namespace, TensorT, absolute
from normkit._ops.operator import Attributes, Operator

# As shares of a tensor's largest value. They are to tell a fault from rounding, and no more.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


class Sample(NamedTuple):
    """A call without its data."""

    record: type[Operator]
    shapes: Mapping[str, Shape]
    attributes: Attributes


def _group_norm(positions: int) -> Sample:
    shapes = {"x": (2, 4, positions), "weight": (4,), "bias": (4,)}
    return Sample(_ops.GroupNorm, shapes, {"groups": 2, "eps": 1e-5, "activation": "silu"})


_PRODUCT = {
    "expressions": Fusion(after=X * operand("t0")),
    "tensor_roles": (CHANNELS,),
    "axis": (1,),
}
# Where a reduction is either held in registers or split and merged, there is a sample of each.
SAMPLES: dict[type, list[Sample]] = {
    Moments: [_group_norm(49), _group_norm(4201)],
    Rows: [
        Sample(
            _ops.LayerNorm,
            {"x": (9, 768), "weight": (768,), "bias": (768,)},
            {"normalized_shape": 768, "eps": 1e-5},
        )
    ],
    Slices: [
        Sample(_ops.WeightNorm, {"x": (24, 75), "gain": (24, 1)}, {"axis": 0}),
        Sample(_ops.WeightNorm, {"x": (150, 24), "gain": (1, 24)}, {"axis": 1}),
    ],
    Window: [
        Sample(
            _ops.LocalResponseNorm,
            {"x": (2, 19, 66)},
            {"size": 5, "alpha": 0.5, "beta": 0.75, "k": 1.0},
        )
    ],
    Bilinear: [Sample(_ops.SpectralNorm, {"x": (40, 70), "u": (40,), "v": (70,)}, {"axis": 0})],
    NoNorm: [Sample(_ops.Sum, {"x": (2, 4, 600), "t0": (4,)}, {**_PRODUCT, "keeps": CHANNELS})],
}

_Errors = dict[str, float]
"""Of the result and each gradient, as shares of its largest value."""

_checked: set[tuple[object, type, str]] = set()
_lock = threading.Lock()  # Other threads must wait for the verdict.


def ensure(problem: Problem, memory: GpuMemory[TensorT], xp: Namespace[TensorT]) -> None:
    """Checks the problem's reduction and dtype once for each GPU, and rejects a GPU that fails.

    If the GPU is too full for the check, that error is raised, and the next call checks again.
    """
    reduction, dtype = type(problem.reduction), problem.dx.dtype
    checks = [
        (sample.record.name, partial(errors, sample, dtype, memory, xp))
        for sample in SAMPLES[reduction]
    ]
    _check_once(reduction, dtype, memory, checks)


def _check_once(
    kind: type,
    dtype: str,
    memory: GpuMemory[TensorT],
    checks: Sequence[tuple[str, Callable[[], _Errors]]],
) -> None:
    with _lock:
        if (memory, kind, dtype) in _checked or memory in _devices.faults:
            return
        for name, check in checks:
            if fault := _fault(f"{name} in {dtype}", check, _TOLERANCES[dtype], memory):
                _devices.reject(memory, fault)
                break
        _checked.add((memory, kind, dtype))


def _fault(
    name: str, check: Callable[[], _Errors], tolerance: float, memory: GpuMemory[TensorT]
) -> str | None:
    with memory.on_device():
        if memory.is_capturing():
            return "kernels cannot be checked during graph capture, so run the model before it"
        try:
            found = check()
        except Exception as error:  # Building, loading and launching each have their own.
            if _devices.is_out_of_memory(error):
                raise
            return f"a small {name} failed ({_devices.in_brief(error)})"
    for array, share in found.items():
        if not share <= tolerance:
            return f"a small {name} came out wrong ({array} is off by {share:.1e})"
    return None


def errors(
    sample: Sample, dtype: str, memory: GpuMemory[TensorT], xp: Namespace[TensorT]
) -> _Errors:
    trial = _Trial(sample, dtype, memory, xp)
    named = trial.call.forward(trial.arrays)
    return trial.errors(named["y"], trial.call.backward(named | {"dy": trial.dy}, needs_dx=True))


class _Trial(Generic[TensorT]):
    """A sample's call, with seeded arrays. Autograd has no part in it."""

    def __init__(
        self, sample: Sample, dtype: str, memory: GpuMemory[TensorT], xp: Namespace[TensorT]
    ) -> None:
        self._memory, self._xp = memory, xp
        generator = np.random.default_rng(0)

        def drawn(shape: Shape) -> TensorT:
            # A mean of 1 keeps the sums, and spectral norm's divisor, far from zero.
            return xp.cast(memory.from_numpy(generator.normal(1, 1, shape)), dtype)

        self.arrays = {name: drawn(shape) for name, shape in sample.shapes.items()}
        specs = {name: memory.describe(array) for name, array in self.arrays.items()}
        op = sample.record.check(specs, **sample.attributes)
        device = importlib.import_module("normkit._gpu")
        order = layout.contiguous_order(specs["x"].shape)
        self.call = OperatorCall(op, self.arrays, memory, device, order=order, dtype=dtype)
        self.dy = drawn(self.call.problem.results["y"].shape)

    def errors(self, y: TensorT, gradients: Mapping[str, TensorT]) -> _Errors:
        """Against the operator's formulas, in float64 on the CPU."""
        xp, op, plan = self._xp, self.call.op, self.call.problem.backward_plan
        wide = {name: self._on_host(array) for name, array in self.arrays.items()}
        found = {"y": self._share(y, formulas.results(xp, op, wide, "float64")["y"])}
        wide["dy"] = self._on_host(self.dy)
        for name, true in formulas.gradients(xp, op, wide, plan).items():
            found[f"d{name}"] = self._share(gradients[name], true)
        return found

    def _on_host(self, array: TensorT) -> TensorT:
        return self._memory.to_host(self._xp.cast(array, "float64"))

    def _share(self, found: TensorT, true: TensorT) -> float:
        difference = absolute(self._on_host(found) - true)
        # Not every framework's maximum passes a NaN on.
        largest = difference.max() + difference.sum() * 0
        return float(largest / absolute(true).max())  # type: ignore[arg-type]
