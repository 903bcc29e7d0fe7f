"""Decides which devices may run normkit's kernels.

The PyTorch and Paddle front ends must agree on this, so the two facts behind it are here: the
variable NORMKIT_BACKEND, which is read once at import, and whether the kernels work on a given GPU.
"""

import functools
import importlib
import importlib.util
import os
import re
import warnings
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from normkit._core import dispatch
from normkit._core.arrays import ArrayT
from normkit._core.interfaces import Memory

_CHOICES = ("framework", "triton")
_OLDEST_TRITON = (3, 6)
_LOWEST_COMPUTE_CAPABILITY = 80  # Triton writes 8.0 in this way.
_OUT_OF_MEMORY = "out of memory|allocate memory"
NOT_INSTALLED = "Triton is not installed"

BACKEND = os.environ.get("NORMKIT_BACKEND") or None
if BACKEND not in (None, *_CHOICES):
    raise ValueError(f"NORMKIT_BACKEND is {BACKEND!r}, expected one of {_CHOICES} or nothing")
INTERPRETED = BACKEND == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
"""If this is true, CPU tensors take the GPU kernels, under Triton's interpreter."""


faults: dict[object, str] = {}
"""This maps the memory of each rejected GPU to the reason."""


class GpuMemory(Memory[ArrayT], Protocol[ArrayT]):
    """A front end's memory on one GPU, with the methods that this package needs."""

    @property
    def index(self) -> int: ...

    def on_device(self) -> AbstractContextManager[object]: ...

    def hosting_triton(self) -> AbstractContextManager[object]:
        """Returns a context in which Triton's `import torch` finds the framework's GPUs."""

    def __hash__(self) -> int: ...

    def is_capturing(self) -> bool:
        """Returns whether the current stream is recording a graph."""

    def from_numpy(self, values: NDArray[np.float64]) -> ArrayT: ...

    def to_host(self, array: ArrayT) -> ArrayT:
        """Returns the array on the CPU, with the same strides if it is dense."""


def why_gpu_unsupported(memory: GpuMemory[ArrayT]) -> str | None:
    """Returns the reason why the kernels cannot run on this memory's GPU, or None if they can.

    If the GPU is too full to find out, that error is raised, and the next call tries again.
    """
    return faults.get(memory) or _why_triton_fails(memory)


def reject(memory: GpuMemory[ArrayT], reason: str) -> None:
    """Hands this GPU to the framework's operators from now on, and warns once."""
    if memory not in faults:
        faults[memory] = reason
        dispatch.clear()  # Cached calls would not ask again.
        message = f"normkit takes the framework's own operators on GPU {memory.index}: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognizes a lack of memory, which says nothing about the kernels and must not reject a GPU.

    Only its message tells, since the frameworks, the drivers and Triton share no class for it.
    """
    if isinstance(error, MemoryError) or re.search(_OUT_OF_MEMORY, str(error), re.IGNORECASE):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def in_brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


def cannot_build(error: Exception) -> str:
    return f"Triton cannot build a kernel ({in_brief(error)})"


@functools.cache
def _why_triton_fails(memory: GpuMemory[ArrayT]) -> str | None:
    if not importlib.util.find_spec("triton"):
        return NOT_INSTALLED
    try:
        with memory.on_device():
            reason = _try_triton(memory)
    except Exception as error:  # Triton has no one class for a missing compiler, header or driver.
        if is_out_of_memory(error):
            raise
        reason = cannot_build(error)
    if reason:
        reject(memory, reason)
    return reason


def _try_triton(memory: GpuMemory[ArrayT]) -> str | None:
    import triton

    version = tuple(int(number) for number in re.findall(r"\d+", triton.__version__))
    if version < _OLDEST_TRITON:
        return f"Triton is {triton.__version__}, expected 3.6 or later"
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, and normkit interprets only on CPU tensors"
    with memory.hosting_triton():
        driver = triton.runtime.driver.active  # The first read creates the driver.
    target = driver.get_current_target()
    if target.backend == "cuda" and target.arch < _LOWEST_COMPUTE_CAPABILITY:
        return f"its compute capability is {target.arch / 10}, expected 8.0 or more"
    importlib.import_module("normkit._gpu").rehearse(memory)
    return None
