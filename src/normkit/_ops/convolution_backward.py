"""Runs what training adds to a convolution, on one framework's arrays.

Each call raises `OutOfRange` if it meets a value that it cannot serve.
"""

import functools
from collections.abc import Mapping
from typing import Any, Generic

from normkit._core.arrays import ArrayT
from normkit._core.call import allocators
from normkit._core.conforming import Conformer
from normkit._core.convolution import (
    COEFFICIENTS,
    CORRECTIONS,
    CoefficientsProblem,
    ConvolutionProblem,
    ConvolvingDevice,
)
from normkit._core.interfaces import Memory, Program
from normkit._core.winograd import Tiling


class WeightGradientCall(Generic[ArrayT]):
    """`tiling` replaces the one that the device estimates to be the quickest."""

    def __init__(
        self,
        problem: ConvolutionProblem,
        memory: Memory[ArrayT],
        device: ConvolvingDevice[Any],
        tiling: Tiling | None = None,
    ) -> None:
        self.problem, self._memory, self._device = problem, memory, device
        self._conformer = Conformer(memory, device)
        self.estimate = device.estimate_weight_gradient(problem)
        self.tiling = tiling or self.estimate.tiling
        self._new_gradients = allocators(memory, problem.parameter_gradients)
        self._inputs = problem.gradient_inputs

    @functools.cached_property
    def _program(self) -> Program[ArrayT]:
        threads = self._memory.threads()
        schedule = self._device.schedule_weight_gradient(self.problem, self.tiling, threads)
        return self._device.bind(schedule, self._memory)

    def run(self, arrays: Mapping[str, ArrayT]) -> dict[str, ArrayT]:
        """Returns the gradients of "weight" and "bias", from "dy" and the forward pass's arrays."""
        found = {name: new() for name, new in self._new_gradients}
        self._program(self._conformer.conform_all(arrays, self._inputs) | found)
        return {name.removeprefix("d"): gradient for name, gradient in found.items()}


class CoefficientsCall(Generic[ArrayT]):
    """Both passes take the norm's arrays, and the sources' moments unless the norm is frozen."""

    def __init__(
        self, problem: CoefficientsProblem, memory: Memory[ArrayT], device: ConvolvingDevice[Any]
    ) -> None:
        self.problem, self._memory, self._device = problem, memory, device
        self._conformer = Conformer(memory, device)
        self._new = memory.allocator(*problem.by_sample.form)
        self._results = [*CORRECTIONS, *(f"d{name}" for name in problem.trained)]
        self._inputs = {**problem.inputs, "da": problem.by_sample, "db": problem.by_sample}

    @functools.cached_property
    def _forward(self) -> Program[ArrayT]:
        return self._device.bind(self._device.schedule_coefficients(self.problem), self._memory)

    @functools.cached_property
    def _backward(self) -> Program[ArrayT]:
        return self._device.bind(self._device.schedule_corrections(self.problem), self._memory)

    def forward(self, arrays: Mapping[str, ArrayT]) -> dict[str, ArrayT]:
        """Returns the coefficients. It updates running statistics, unless it raises."""
        found = {name: self._new() for name in COEFFICIENTS}
        conformed = self._conformer.conform_all(arrays, self.problem.inputs)
        self._forward(conformed | found)
        self._conformer.write_back(arrays, conformed, self.problem.updated)
        return found

    def backward(self, arrays: Mapping[str, ArrayT]) -> dict[str, ArrayT]:
        """Takes "da" and "db" to the corrections, and to `d<name>` for each affine operand."""
        found = {name: self._new() for name in self._results}
        self._backward(self._conformer.conform_all(arrays, self._inputs) | found)
        return found
