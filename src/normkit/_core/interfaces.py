"""What a call needs of a framework and of a device."""

from collections.abc import Callable
from typing import Any, Protocol

from normkit._core.layout import Shape
from normkit._core.problem import Join, Problem, Stage
from normkit._core.slots import Array, Arrays


class Memory(Protocol):
    """A framework's arrays on one device."""

    threaded_library: str | None
    """The framework's library, if it is linked to an OpenMP runtime other than Numba's."""

    def allocator(self, shape: Shape, strides: Shape, dtype: str) -> Callable[[], Array]:
        """Makes an uninitialized array on each call."""

    def full(self, shape: Shape, value: float, dtype: str) -> Array: ...

    def is_readable(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> bool: ...

    def copy(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> Array:
        """Of an array that has this shape, but is not readable."""

    def assign(self, array: Array, values: Array) -> None: ...

    def strides(self, array: Array) -> Shape: ...

    def address(self, array: Array) -> int: ...

    def threads(self) -> int: ...


Program = Callable[[Arrays], None]
"""Launches kernels on the arrays that `Problem.arrays` names."""


class BackEnd(Protocol):
    """A device's kernels: the packages `_cpu` and `_gpu`."""

    def schedule(self, problem: Problem, stage: Stage) -> Any:
        """Plain data: the launches and their workspace. Nothing is compiled."""

    def bind(self, schedule: Any, memory: Memory) -> Program:
        """Builds the code, or takes it from the kernel cache, and fixes every constant argument."""

    def joining(self, join: Join) -> Any:
        """Likewise a schedule."""

    def transposition(self, shape: Shape, source: Shape, target: Shape, dtype: str) -> Any:
        """A schedule that copies "x" to "y", or None where the framework's own copy serves."""

    def turned(self, problem: Problem) -> Problem | None:
        """The problem with its result in `output_strides`, if kernels can transpose it there."""
