"""Buffers that the intermediate results of a compiled graph take turns in.

A large tensor from the C library is often fresh pages, which cost more than the kernel that fills
them. A buffer is lent again only once no tensor uses it, so no mistake in a plan can overwrite one.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normkit._core.layout import Shape
from normkit.torch import _private

SMALLEST = 256 << 10
"""The C library keeps the pages of a tensor with fewer bytes, and is quicker to ask."""
# A buffer is at most this many times as large as its result. Small results that live long, as the
# frames of a video do, would otherwise each hold a large one.
_MOST_ROOM = 2


@dataclass(eq=False)
class _Buffer:
    memory: NDArray[np.uint8]
    lease: Callable[[], memoryview | None] = lambda: None
    """This is a weak reference to the view that was lent, which lives as long as its tensors."""


class Scratch:
    """These are the buffers of one call."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []  # They rise in size.

    def lend(self, size: int) -> memoryview:
        """Takes the smallest free buffer that fits, or replaces the largest that is too small."""
        free = [buffer for buffer in self._buffers if buffer.lease() is None]
        found = next((b for b in free if size <= len(b.memory) <= _MOST_ROOM * size), None)
        if found is None:
            if too_small := [buffer for buffer in free if len(buffer.memory) < size]:
                self._buffers.remove(too_small.pop())
            found = _Buffer(_private.empty_strided_cpu((size,), (1,), torch.uint8).numpy())
            self._buffers = sorted([*self._buffers, found], key=lambda each: len(each.memory))
        lease = found.memory.data[:size]
        found.lease = weakref.ref(lease)
        return lease


class _Thread(threading.local):
    scratch: Scratch | None = None


_thread = _Thread()
_idle: list[Scratch] = []
"""All frozen graphs share these, and there is one for each call that has run at the same time."""
_watched: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def allocator(shape: Shape, strides: Shape, dtype: torch.dtype) -> Callable[[], Tensor]:
    """Returns a function that makes a dense CPU tensor. Within `using`, that lies in a buffer."""
    ordinary = functools.partial(_private.empty_strided_cpu, shape, strides, dtype)
    size = math.prod(shape) * dtype.itemsize

    def new() -> Tensor:
        if (scratch := _thread.scratch) is None:
            return ordinary()
        return torch.frombuffer(scratch.lend(size), dtype=dtype).as_strided_(shape, strides)

    return new if size >= SMALLEST else ordinary


def using(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function with a first argument, from which its kernels take their results."""

    @functools.wraps(function)
    def with_scratch(scratch: Scratch, *args: Any, **kwargs: Any) -> Any:
        _thread.scratch = scratch
        try:
            return function(*args, **kwargs)
        finally:
            _thread.scratch = None

    return with_scratch


def for_one_call() -> Scratch:
    return Scratch()


def borrow(weight: Tensor) -> Scratch:
    """Returns buffers that an earlier call has left. They are freed with the model's weight."""
    if (storage := weight.untyped_storage()) not in _watched:
        _watched.add(storage)
        weakref.finalize(storage, release)
    try:
        return _idle.pop()
    except IndexError:
        return Scratch()


def give_back(scratch: Scratch) -> None:
    _idle.append(scratch)


def release() -> None:
    """Frees the buffers that no call is using."""
    _idle.clear()
