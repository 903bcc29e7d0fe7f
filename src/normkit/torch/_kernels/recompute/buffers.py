"""Memory for results that will be dropped: a few mappings, outside the C library's heap.

In the heap each would leave a hole (see `heap.py`). Here the next result takes its pages.
"""

import math
import mmap
import sys
import threading
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from normkit._core.problem import Operand
from normkit._core.slots import ITEM_BYTES
from normkit.torch._kernels.planning import TorchCall
from normkit.torch._kernels.recompute import heap
from normkit.torch._operators.arguments import DTYPES

# Smaller holes are soon filled, and a mapping would cost more than their kernel.
_SMALLEST = 256 << 10
# Two sizes in turn, as in a bottleneck block, then both find pages that are in use.
_SPARES = 2

_of_thread = threading.local()


@dataclass(eq=False)
class _Buffer:
    memory: mmap.mmap
    lease: weakref.ref[memoryview]  # alive while a tensor's storage is


class Pool:
    """It lives from a region's start until the backward pass has read all that was dropped."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []  # the most recently lent last
        self.most_lent = 0

    @property
    def lent(self) -> int:
        """In bytes. PyTorch's profiler does not see them."""
        return sum(len(buffer.memory) for buffer in self._buffers if buffer.lease() is not None)

    def lend(self, size: int) -> memoryview:
        free = [buffer for buffer in self._buffers if buffer.lease() is None]
        self._buffers = [buffer for buffer in self._buffers if buffer not in free]
        free = free[-_SPARES:]
        if fitting := [buffer for buffer in free if len(buffer.memory) == size]:
            free.remove(fitting[0])
            memory = fitting[0].memory
        elif len(free) == _SPARES:
            memory = free.pop(0).memory
            memory.resize(size)
        else:
            memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        lease = memoryview(memory)
        self._buffers = [*free, *self._buffers, _Buffer(memory, weakref.ref(lease))]
        self.most_lent = max(self.most_lent, self.lent)
        return lease


def pool() -> Pool:
    """This thread's. Whoever will need it later must hold it."""
    found: Pool | None = _of_thread.pool() if hasattr(_of_thread, "pool") else None
    if found is None:
        found = Pool()
        _of_thread.pool = weakref.ref(found)
    return found


def _bytes(y: Operand) -> int:
    return math.prod(y.shape) * ITEM_BYTES[y.dtype]


def _new(y: Operand) -> Tensor:
    heap.trim_near_peak()
    try:
        memory = pool().lend(_bytes(y))
    except OSError as error:  # Programs that search for a batch size catch PyTorch's words.
        raise RuntimeError(f"can't allocate memory for a result of {_bytes(y)} bytes") from error
    return torch.frombuffer(memory, dtype=DTYPES[y.dtype]).as_strided_(y.shape, y.strides)


def pooled(call: TorchCall, x: Tensor) -> TorchCall:
    """The same call, with its result in a buffer where that helps."""
    if sys.platform != "linux" or not x.is_cpu or _bytes(call.problem.results["y"]) < _SMALLEST:
        return call
    if call.pooled is None:
        call.pooled = call.with_result_from(_new)
    return call.pooled
