"""What a call needs of a framework and of a device."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from normkit._core.arrays import ArrayT
from normkit._core.layout import Shape
from normkit._core.problem import Join, Problem, Stage
from normkit._core.slots import ArraySpec

ScheduleT = TypeVar("ScheduleT")

Program = Callable[[Mapping[str, ArrayT]], None]
"""Launches kernels on the arrays that `Problem.arrays` names."""


class BuildError(RuntimeError):
    """A program could not build or load a kernel. It has launched nothing."""


class Memory(Protocol[ArrayT]):
    """A framework's arrays on one device. Strides count elements."""

    openmp_libraries: tuple[str | None, ...]
    """Where to look for the framework's OpenMP runtime. None is the process's global symbols."""

    def describe(self, array: ArrayT) -> ArraySpec: ...

    def strides(self, array: ArrayT) -> Shape: ...

    def address(self, array: ArrayT) -> int: ...

    def is_readable(self, array: ArrayT, shape: Shape, strides: Shape, dtype: str) -> bool:
        """Whether kernels can take its address for that of an array in this form."""

    def allocator(self, shape: Shape, strides: Shape, dtype: str) -> Callable[[], ArrayT]:
        """Makes an uninitialized array on each call."""

    def full(self, shape: Shape, value: float, dtype: str) -> ArrayT: ...

    def copy(self, array: ArrayT, shape: Shape, strides: Shape, dtype: str) -> ArrayT:
        """A readable copy of an array that has this shape."""

    def assign(self, array: ArrayT, values: ArrayT) -> None: ...

    def threads(self) -> int:
        """How many a CPU kernel may use."""


class Device(Protocol[ScheduleT]):
    """A device's kernels: the package `_cpu` or `_gpu`.

    A schedule is plain data: the launches and their workspace. Making one compiles nothing.
    """

    def schedule(self, problem: Problem, stage: Stage) -> ScheduleT: ...

    def schedule_join(self, join: Join) -> ScheduleT: ...

    def schedule_transposition(
        self, shape: Shape, source: Shape, target: Shape, dtype: str
    ) -> ScheduleT | None:
        """Copies "x" to "y", which has other strides. None where the framework's copy serves."""

    def transposing(self, problem: Problem) -> Problem | None:
        """The problem with its result in `output_strides`, if kernels can write that layout."""

    def bind(self, schedule: ScheduleT, memory: Memory[ArrayT]) -> Program[ArrayT]:
        """Builds the code, or takes it from the kernel cache, and fixes every constant argument."""
