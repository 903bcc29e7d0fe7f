"""These protocols say what a call needs of a framework and of a device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

from normkit._core.arrays import ArrayT
from normkit._core.layout import Shape
from normkit._core.problem import Join, Problem, Stage
from normkit._core.slots import ArraySpec

ScheduleT = TypeVar("ScheduleT")

Program = Callable[[Mapping[str, ArrayT]], None]
"""A program launches kernels on the arrays that `Problem.arrays` names."""

Inference = Callable[[Sequence[ArrayT]], None]
"""This forward program takes a problem's results and then its inputs, but no statistics."""


class BuildError(RuntimeError):
    """A program could not build or load a kernel. It has launched nothing."""


class OutOfRange(ArithmeticError):
    """A kernel that has no float64 form has met a value that it cannot serve."""


class Memory(Protocol[ArrayT]):
    """A framework's arrays on one device. Strides count elements."""

    openmp_libraries: tuple[str | None, ...]
    """The framework's OpenMP runtime may be in these libraries. None means the global symbols."""

    def describe(self, array: ArrayT) -> ArraySpec: ...

    def strides(self, array: ArrayT) -> Shape: ...

    def address(self, array: ArrayT) -> int: ...

    def is_readable(self, array: ArrayT, shape: Shape, strides: Shape, dtype: str) -> bool:
        """Returns whether the array has this form, and kernels can read it as it lies."""

    def allocator(self, shape: Shape, strides: Shape, dtype: str) -> Callable[[], ArrayT]:
        """Returns a function that makes an uninitialized array on each call."""

    def full(self, shape: Shape, value: float, dtype: str) -> ArrayT: ...

    def copy(self, array: ArrayT, shape: Shape, strides: Shape, dtype: str) -> ArrayT:
        """Returns a readable copy of an array that has this shape."""

    def assign(self, array: ArrayT, values: ArrayT) -> None: ...

    def threads(self) -> int:
        """Returns how many threads a CPU kernel may use."""


class Device(Protocol[ScheduleT]):
    """A device's kernels: the package `_cpu` or `_gpu`.

    A schedule is plain data: the launches and their workspace. Making one compiles nothing.
    """

    def schedule(self, problem: Problem, stage: Stage) -> ScheduleT: ...

    def schedule_join(self, join: Join) -> ScheduleT:
        """Schedules the merge of several ranks' moments."""

    def schedule_transposition(
        self, shape: Shape, source: Shape, target: Shape, dtype: str
    ) -> ScheduleT | None:
        """Schedules a copy of "x" to "y" in other strides. None leaves it to the framework."""

    def transposing(self, problem: Problem) -> Problem | None:
        """Returns a problem whose kernels write in the caller's strides, or None if none can."""

    def bind(self, schedule: ScheduleT, memory: Memory[ArrayT]) -> Program[ArrayT]:
        """Builds the code, or takes it from the kernel cache, and fixes every constant argument."""

    def bind_inference(self, problem: Problem, memory: Memory[ArrayT]) -> Inference[ArrayT] | None:
        """Binds the forward pass with its statistics in the workspace, if the device can do so."""
