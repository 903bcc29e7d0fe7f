"""Runs a plan: allocates results, brings inputs into the planned form, and calls the kernels."""

import math
from collections.abc import Callable, Sequence

from normkit._ops import layout
from normkit._ops.operator import Array
from normkit._ops.plan import Memory, Plan, Steps


class Call:
    """A plan bound to one framework's memory and one device's kernels."""

    def __init__(self, plan: Plan, memory: Memory, prepare: Callable[[Plan], Steps]) -> None:
        self.plan = plan
        self._memory = memory
        self._steps = prepare(plan) if plan.size else None

    def forward(self, x: Array, parameters: Sequence[Array]) -> tuple[Array, Array]:
        """The result, and the statistics that `backward` needs."""
        plan, memory = self.plan, self._memory
        y = memory.empty(plan.shape, plan.strides, plan.output_dtype)
        statistics = memory.empty((plan.statistics_size,), (1,), "float64")
        if self._steps:
            x = memory.conform(x, plan.strides, plan.dtype)
            self._steps.forward(memory, y, x, statistics, *self._widen(parameters))
        if plan.strides != plan.output_strides:
            y = memory.conform(y, plan.output_strides, plan.output_dtype)
        return y, statistics

    def backward(
        self, dy: Array, x: Array, statistics: Array, parameters: Sequence[Array], needs_dx: bool
    ) -> list[Array]:
        """Gradients for the input and each parameter, the latter in the compute dtype."""
        plan, memory = self.plan, self._memory
        # `tensor.data = ...` can resize a saved tensor without autograd noticing.
        if tuple(x.shape) != plan.shape or any(map(self._is_resized, parameters)):
            raise RuntimeError(f"{plan.op.name}: an input changed shape after the forward pass")
        dx = memory.empty(plan.shape, plan.strides, plan.dtype) if needs_dx else None
        widened = self._widen(parameters)
        if self._steps:
            gradients = [
                memory.empty(w.shape, _contiguous(w), plan.compute_dtype) for w in widened
            ]
            dy = memory.conform(dy, plan.strides, plan.output_dtype)
            x = memory.conform(x, plan.strides, plan.dtype)
            statistics = memory.conform(statistics, (1,), "float64")
            step = self._steps.backward if needs_dx else self._steps.backward_parameters
            step(memory, dx, dy, x, statistics, *widened, *gradients)
        else:
            gradients = [memory.full(w.shape, 0.0, plan.compute_dtype) for w in widened]
        return [dx, *(None if p is None else g for p, g in zip(parameters, gradients, strict=True))]

    def _is_resized(self, parameter: Array) -> bool:
        return parameter is not None and math.prod(parameter.shape) != self.plan.fold.channels

    def _widen(self, parameters: Sequence[Array]) -> list[Array]:
        plan, memory = self.plan, self._memory
        return [
            memory.full((plan.fold.channels,), plan.op.neutral[index], plan.compute_dtype)
            if parameter is None
            else memory.conform(parameter, _contiguous(parameter), plan.compute_dtype)
            for index, parameter in enumerate(parameters)
        ]


def _contiguous(array: Array) -> layout.Shape:
    if array.ndim == 1:
        return (1,)
    return layout.dense_strides(array.shape, layout.contiguous_order(array.shape))
