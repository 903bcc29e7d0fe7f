"""Runs the GPU kernels, with a way out for calls that are under way when a GPU is rejected.

A new call goes to the framework before it is bound. But a backward pass cannot, and nor can the
custom operator in a compiled graph. Their programs fill the same arrays without a kernel.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple

from normkit import _devices
from normkit._core.arrays import ArrayT
from normkit._core.interfaces import BuildError, Device, Memory, Program
from normkit._core.problem import Join, Moments, Problem, Stage
from normkit._devices import GpuMemory
from normkit._ops import formulas
from normkit._ops.namespace import Namespace, TensorT
from normkit._ops.operator import Operator

_BACKWARD = Stage.BACKWARD, Stage.BACKWARD_FROM_BOTH, Stage.PARAMETERS


class _Ways(NamedTuple, Generic[TensorT]):
    launches: object
    fallback: Program[TensorT]


def guarded_gpu(
    op: Operator, xp: Namespace[TensorT], memory: GpuMemory[TensorT], host: Memory[TensorT]
) -> Device[Any]:
    """Returns the device for one operator. `host` is the framework's memory on the CPU."""
    return _GuardedGpu(op, xp, memory, host)


class _GuardedGpu(Generic[TensorT]):
    def __init__(
        self,
        op: Operator,
        xp: Namespace[TensorT],
        memory: GpuMemory[TensorT],
        host: Memory[TensorT],
    ) -> None:
        self._op, self._xp, self._memory, self._host = op, xp, memory, host
        self._gpu: Device[Any] = importlib.import_module("normkit._gpu")
        self.schedule_transposition = self._gpu.schedule_transposition
        self.transposing = self._gpu.transposing
        self.bind_inference = self._gpu.bind_inference

    def schedule(self, problem: Problem, stage: Stage) -> _Ways[Any]:
        if stage is Stage.FORWARD:
            fallback = functools.partial(self._forward, problem)
        elif stage is Stage.REBUILD:
            fallback = functools.partial(self._rebuild, problem)
        elif stage in _BACKWARD:
            fallback = functools.partial(self._backward, problem, stage)
        else:
            fallback = functools.partial(self._on_host, lambda cpu: cpu.schedule(problem, stage))
        return _Ways(self._gpu.schedule(problem, stage), fallback)

    def schedule_join(self, join: Join) -> _Ways[Any]:
        fallback = functools.partial(self._on_host, lambda cpu: cpu.schedule_join(join))
        return _Ways(self._gpu.schedule_join(join), fallback)

    def bind(self, schedule: _Ways[Any], memory: Memory[ArrayT]) -> Program[ArrayT]:
        """Returns a program that launches the kernels, or falls back once the GPU is rejected.

        `memory` is this device's own, which the protocol cannot say.
        """
        kernels, fallback = self._gpu.bind(schedule.launches, memory), schedule.fallback
        faults, own = _devices.faults, self._memory

        def run(arrays: Mapping[str, ArrayT]) -> None:
            # A rejection is for good, so no kernel reads statistics that a fallback left unwritten.
            if not faults or own not in faults:
                try:
                    return kernels(arrays)
                except BuildError as error:
                    if _devices.is_out_of_memory(error):
                        raise
                    _devices.reject(own, _devices.cannot_build(error))
            return fallback(arrays)

        return run

    def _forward(self, problem: Problem, arrays: Mapping[str, TensorT]) -> None:
        xp, inputs = self._xp, {name: arrays[name] for name in problem.inputs}
        found = formulas.results(xp, self._op, inputs, problem.results["y"].dtype)
        if isinstance(problem.reduction, Moments) and problem.reduction.frozen:
            # Frozen statistics are the only ones that a gradient's formula reads.
            pairs = xp.zeros_like(arrays["statistics"]).reshape([-1, problem.reduction.groups, 2])
            mean, variance = (
                xp.cast_like(inputs[name], pairs).reshape([-1, 1])
                for name in ("running_mean", "running_var")
            )
            found["statistics"] = pairs + xp.where(xp.indices(pairs, 2) < 1, mean, variance)
        self._fill(arrays, found)

    def _rebuild(self, problem: Problem, arrays: Mapping[str, TensorT]) -> None:
        plan = problem.backward_plan
        kept = {name: arrays[name] for name in (*plan.kept, "statistics")}
        fusion = problem.fusion.given_h() if plan.keeps_h else problem.fusion
        found = self._op.formula(self._xp, formulas.widened(self._xp, self._op, kept), fusion)
        self._fill(arrays, {"y": found["y"]})

    def _backward(self, problem: Problem, stage: Stage, arrays: Mapping[str, TensorT]) -> None:
        plan, operands = problem.backward_plan, problem.arrays(stage)
        read = [name for name in (*plan.kept, "statistics", "dy", "dtotal") if name in operands]
        found = formulas.gradients(self._xp, self._op, {name: arrays[name] for name in read}, plan)
        wanted = [name for name in ("x", *plan.computed) if f"d{name}" in operands]
        self._fill(arrays, {f"d{name}": found[name] for name in wanted})

    def _fill(self, arrays: Mapping[str, TensorT], found: Mapping[str, TensorT]) -> None:
        for name, values in found.items():
            self._memory.assign(arrays[name], values.reshape(arrays[name].shape))

    def _on_host(
        self, schedule: Callable[[Device[Any]], Any], arrays: Mapping[str, TensorT]
    ) -> None:
        """Runs half of a split call on the CPU, since the halves have no formulas.

        No graph holds one, so this is rare.
        """
        cpu: Device[Any] = importlib.import_module("normkit._cpu")
        copies = {name: self._memory.to_host(array) for name, array in arrays.items()}
        cpu.bind(schedule(cpu), self._host)(copies)
        for name, copy in copies.items():
            is_input = name == "dy" or (name in self._op.slots and not self._op.slots[name].state)
            if not is_input:
                self._memory.assign(arrays[name], copy)
