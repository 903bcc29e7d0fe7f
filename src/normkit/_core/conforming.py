"""Brings arrays as users hold them into the form that kernels read and write."""

import math
from collections.abc import Collection, Mapping
from typing import Generic

from normkit._core.arrays import ArrayT
from normkit._core.interfaces import Device, Memory, Program, ScheduleT
from normkit._core.layout import Shape
from normkit._core.problem import Operand, Problem
from normkit._core.slots import ELEMENTS, ITEM_BYTES

# A call keeps this many transposing programs. Its callers may hold arrays in any strides.
_MOST_TRANSPOSITIONS = 8


class Conformer(Generic[ArrayT, ScheduleT]):
    def __init__(self, memory: Memory[ArrayT], device: Device[ScheduleT]) -> None:
        self._memory, self._device = memory, device
        self._transpositions: dict[tuple[Shape, Operand], Program[ArrayT] | None] = {}

    def are_readable(self, arrays: Mapping[str, ArrayT], operands: Mapping[str, Operand]) -> bool:
        """Returns whether kernels can read each operand that is among the arrays as it lies."""
        return all(
            self._memory.is_readable(arrays[name], *operand.form)
            for name, operand in operands.items()
            if name in arrays
        )

    def conform_all(
        self, arrays: Mapping[str, ArrayT], operands: Mapping[str, Operand]
    ) -> dict[str, ArrayT]:
        conformed = {name: self.conform(arrays[name], each) for name, each in operands.items()}
        return {**arrays, **conformed}

    def conform(self, array: ArrayT, operand: Operand) -> ArrayT:
        """Returns the array itself if kernels can read it in the operand's form, or else a copy."""
        memory = self._memory
        if memory.is_readable(array, *operand.form):
            return array
        shape = memory.describe(array).shape
        if shape != operand.shape:  # It can be resized between the two passes.
            raise RuntimeError(f"an array's shape changed from {operand.shape} to {shape} in place")
        strides = memory.strides(array)
        differs_only_in_strides = memory.is_readable(array, shape, strides, operand.dtype)
        transpose = self._transposition(strides, operand) if differs_only_in_strides else None
        if transpose is None:
            return memory.copy(array, *operand.form)
        copy = memory.allocator(*operand.form)()
        transpose({"y": copy, "x": array})
        return copy

    def write_back(
        self, arrays: Mapping[str, ArrayT], conformed: Mapping[str, ArrayT], names: Collection[str]
    ) -> None:
        """Updates each of the caller's arrays of which kernels have updated a copy."""
        for name in names:
            if conformed[name] is not arrays[name]:
                self._memory.assign(arrays[name], conformed[name])

    def can_write(
        self, out: ArrayT, arrays: Mapping[str, ArrayT], problem: Problem, are_readable: bool
    ) -> bool:
        """Returns whether kernels can write to `out`. It must match each input it overlaps."""
        memory, y = self._memory, problem.results["y"]
        if not memory.is_readable(out, *y.form):
            return False
        start, item_bytes = memory.address(out), ITEM_BYTES[y.dtype]
        end = start + problem.size * item_bytes
        for name, operand in problem.inputs.items():
            if not (are_readable or memory.is_readable(arrays[name], *operand.form)):
                continue  # Kernels read a copy.
            first, own_bytes = memory.address(arrays[name]), ITEM_BYTES[operand.dtype]
            overlaps = first < end and start < first + math.prod(operand.shape) * own_bytes
            is_same = operand.role == ELEMENTS and first == start and own_bytes == item_bytes
            if overlaps and not is_same:
                return False
        return True

    def _transposition(self, strides: Shape, operand: Operand) -> Program[ArrayT] | None:
        if (strides, operand) in self._transpositions:
            return self._transpositions[strides, operand]
        schedule = self._device.schedule_transposition(
            operand.shape, strides, operand.strides, operand.dtype
        )
        program = None if schedule is None else self._device.bind(schedule, self._memory)
        if len(self._transpositions) < _MOST_TRANSPOSITIONS:
            self._transpositions[strides, operand] = program
        return program
