"""Runs a plan: allocates results, brings inputs into the planned form, and calls the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from normkit._ops import layout
from normkit._ops.operator import Array
from normkit._ops.plan import Memory, Plan, Steps

_CACHED_CALLS = 1024


class Call:
    """A plan bound to one framework's memory and one device's kernels."""

    def __init__(self, plan: Plan, memory: Memory, prepare: Callable[[Plan], Steps]) -> None:
        self.plan = plan
        self._memory = memory
        self._steps = prepare(plan) if plan.size else None
        shape = plan.parameter_shape
        self._parameter_strides = layout.dense_strides(shape, layout.contiguous_order(shape))

    def forward(self, x: Array, parameters: Sequence[Array]) -> tuple[Array, Array]:
        """The result, and the statistics that `backward` needs."""
        plan, memory = self.plan, self._memory
        y = memory.empty(plan.shape, plan.strides, plan.output_dtype)
        statistics = memory.empty((plan.statistics_size,), (1,), "float64")
        if self._steps:
            x = memory.conform(x, plan.shape, plan.strides, plan.dtype)
            self._steps.forward(memory, y, x, statistics, *self._conform(parameters))
        if plan.strides != plan.output_strides:
            y = memory.conform(y, plan.shape, plan.output_strides, plan.output_dtype)
        return y, statistics

    def backward(
        self, dy: Array, x: Array, statistics: Array, parameters: Sequence[Array], needs_dx: bool
    ) -> list[Array]:
        """The gradients of the input and of each parameter, None for an absent one."""
        plan, memory = self.plan, self._memory
        small = plan.parameter_shape, self._parameter_strides, plan.parameter_dtype
        dx = memory.empty(plan.shape, plan.strides, plan.dtype) if needs_dx else None
        if self._steps:
            gradients = [memory.empty(*small) for _ in parameters]
            dy = memory.conform(dy, plan.shape, plan.strides, plan.output_dtype)
            x = memory.conform(x, plan.shape, plan.strides, plan.dtype)
            statistics = memory.conform(statistics, (plan.statistics_size,), (1,), "float64")
            step = self._steps.backward if needs_dx else self._steps.backward_parameters
            step(memory, dx, dy, x, statistics, *self._conform(parameters), *gradients)
        else:
            gradients = [memory.full(small[0], 0.0, small[2]) for _ in parameters]
        return [dx] + [None if p is None else gradients[i] for i, p in enumerate(parameters)]

    def _conform(self, parameters: Sequence[Array]) -> list[Array]:
        memory, shape, dtype = self._memory, self.plan.parameter_shape, self.plan.parameter_dtype
        return [
            memory.full(shape, self.plan.op.neutral[index], dtype)
            if parameter is None
            else memory.conform(parameter, shape, self._parameter_strides, dtype)
            for index, parameter in enumerate(parameters)
        ]


def slot_for(*key: Any) -> list[Call]:
    """A bounded cache's place for one call, empty until the arguments have been checked.

    Keys compare by type as well as value, so the plan for 2 does not answer for 2.0.
    """
    try:
        return _slot(*key)
    except TypeError:  # An unhashable attribute, which the check will name.
        return []


@functools.lru_cache(_CACHED_CALLS, typed=True)
def _slot(*key: Any) -> list[Call]:
    return []
