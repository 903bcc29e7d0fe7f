"""Runs a plan: allocates results, brings inputs into the planned form, and calls the kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from normkit._ops import layout
from normkit._ops.layout import Shape
from normkit._ops.operator import Array
from normkit._ops.plan import Halves, Memory, Operand, Plan, Steps

_CACHED_CALLS = 1024


class Call:
    """A plan bound to one framework's memory and one device's kernels.

    `arrays` is always the input and then the operator's other arrays, with None for absent ones.
    """

    def __init__(self, plan: Plan, memory: Memory, device: Any) -> None:
        self.plan = plan
        self.memory = memory
        self._device = device
        self._steps: Steps | None = device.prepare(plan) if plan.size else None
        self._input = plan.shape, plan.strides, plan.dtype
        self._output = plan.shape, plan.strides, plan.output_dtype
        self._statistics = (plan.statistics_size,), (1,), "float64"
        self._kept, self._trained = plan.kept, plan.trained
        self._updated = [i for i, o in enumerate(plan.operands) if o.name in plan.op.updated]
        self._direct: Callable[..., None] | None = None
        self._places = [operand.place for operand in plan.operands]
        self.adds = plan.has("residual")
        self.saved = len(plan.op.arrays) - len(plan.op.forward_only)
        """How many of the arrays `backward` needs."""

    def forward(self, arrays: Sequence[Array]) -> tuple[Array, Array]:
        """The result, and the statistics that `backward` needs.

        With a residual the result is a pair: the normalized sum, and the sum.
        """
        memory = self.memory
        y, statistics = memory.empty(*self._output), memory.empty(*self._statistics)
        if self._direct:
            self._direct(memory, y, arrays[0], statistics, *[arrays[i] for i in self._places])
            return y, statistics
        total = [memory.empty(*self._input)] if self.adds else []
        if self._steps:
            x, *operands = self._read(arrays, self.plan.operands)
            self._steps.forward(memory, y, x, statistics, *operands, *total)
            for index in self._updated:
                if operands[index] is not (array := arrays[self.plan.operands[index].place]):
                    memory.assign(array, operands[index])
        y = self._lay_out(y, self.plan.output_dtype)
        return ((y, self._lay_out(total[0], self.plan.dtype)) if total else y), statistics

    def trust(self, arrays: Sequence[Array]) -> None:
        """Promise that `forward` gets only arrays laid out as these, so it need not look again."""
        plan = self.plan
        if self._steps and not self.adds and plan.strides == plan.output_strides:
            forms = [(0, self._input), *((place, form) for place, _, form in plan.operands)]
            if all(self.memory.is_readable(arrays[place], *form) for place, form in forms):
                self._direct = self._steps.forward

    def backward(
        self,
        dy: Array,
        arrays: Sequence[Array],
        statistics: Array,
        needs_dx: bool,
        dtotal: Array = None,
    ) -> list[Array]:
        """A gradient or None for each array. With a residual, the sum stands for the input."""
        memory = self.memory
        dx = memory.empty(*self._input) if needs_dx else None
        if not self._steps or not (needs_dx or self._trained):
            return self._by_place(dx, self._zeros())
        gradients = [memory.empty(*form) for _, _, form in self._trained]
        added = [dtotal if dtotal is None else memory.conform(dtotal, *self._input)] * self.adds
        step = self._steps.backward if needs_dx else self._steps.backward_parameters
        step(memory, dx, *self._read_backward(dy, arrays, statistics), *gradients, *added)
        return self._by_place(dx, gradients)

    def measure(self, arrays: Sequence[Array]) -> Array:
        """The first half of `forward`: each group's mean and variance, zero where it is empty."""
        statistics = self.memory.full(self._statistics[0], 0.0, "float64")
        if self._steps:
            x, *operands = self._read(arrays, self.plan.operands)
            self._halves.measure(self.memory, None, x, statistics, *operands)
        return statistics

    def apply(self, arrays: Sequence[Array], statistics: Array) -> Array:
        y = self.memory.empty(*self._output)
        if self._steps:
            x, *operands = self._read(arrays, self.plan.operands)
            statistics = self.memory.conform(statistics, *self._statistics)
            self._halves.apply(self.memory, y, x, statistics, *operands)
        return self._lay_out(y, self.plan.output_dtype)

    def backward_in_halves(
        self,
        dy: Array,
        arrays: Sequence[Array],
        statistics: Array,
        join: Callable[[Array], Array],
        needs_dx: bool,
    ) -> list[Array]:
        """As `backward`. `join` turns this part's slopes into those of the whole tensor."""
        memory, gradients = self.memory, self._zeros()
        slopes = memory.full(self._statistics[0], 0.0, "float64")
        dx = memory.empty(*self._input) if needs_dx else None
        if self._steps:
            inputs = *self._read_backward(dy, arrays, statistics), *gradients
            self._halves.measure_gradient(memory, None, *inputs, slopes)
        slopes = memory.conform(join(slopes), *self._statistics)
        if self._steps and needs_dx:
            self._halves.apply_gradient(memory, dx, *inputs, slopes)
        return self._by_place(dx, gradients)

    @functools.cached_property
    def _halves(self) -> Halves:
        halves: Halves = self._device.moments.halves(self.plan, self.plan.op)
        return halves

    def _read(self, arrays: Sequence[Array], operands: Sequence[Operand]) -> list[Array]:
        conform = self.memory.conform
        read = [self._large(arrays[0], *self._input)]
        for place, _, form in operands:
            read.append(conform(arrays[place], *form))
        return read

    def _read_backward(self, dy: Array, arrays: Sequence[Array], statistics: Array) -> list[Array]:
        x, *operands = self._read(arrays, self._kept)
        statistics = self.memory.conform(statistics, *self._statistics)
        return [self._large(dy, *self._output), x, statistics, *operands]

    def _lay_out(self, result: Array, dtype: str) -> Array:
        plan = self.plan
        if plan.strides == plan.output_strides:
            return result
        return self._large(result, plan.shape, plan.output_strides, dtype)

    def _large(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> Array:
        """As `Memory.conform`, with the device's own kernel where the copy is a transposition."""
        memory = self.memory
        if memory.is_readable(array, shape, strides, dtype):
            return array
        layout.require_shape(array.shape, shape)
        found = memory.strides(array)
        transpose = self._device.transposer(shape, found, strides, dtype)
        if not transpose or not memory.is_readable(array, shape, found, dtype):
            return memory.conform(array, shape, strides, dtype)
        copy = memory.empty(shape, strides, dtype)
        transpose(memory, copy, array)
        return copy

    def _zeros(self) -> list[Array]:
        return [self.memory.full(shape, 0.0, dtype) for _, _, (shape, _, dtype) in self._trained]

    def _by_place(self, dx: Array, gradients: Sequence[Array]) -> list[Array]:
        found = [dx] + [None] * (len(self.plan.op.arrays) - 1)
        for index, operand in enumerate(self._trained):
            found[operand.place] = gradients[index]
        return found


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
