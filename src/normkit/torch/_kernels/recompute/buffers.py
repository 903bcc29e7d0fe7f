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

# A smaller result stays in the heap. Its hole is soon filled, and a mapping would cost more time.
_SMALLEST = 256 << 10
# With two free buffers, both of a bottleneck block's sizes find pages that are already mapped.
_SPARES = 2

_of_thread = threading.local()


@dataclass(eq=False)
class _Buffer:
    memory: mmap.mmap
    lease: weakref.ref[memoryview]
    """The view that was lent lives as long as a tensor's storage uses it."""


class Pool:
    """Mappings that are lent to results, and reused once those are freed.

    A pool lives from a region's start until the backward pass has read all that was dropped.
    """

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []  # The most recently lent is the last.
        self.most_lent = 0

    @property
    def lent(self) -> int:
        """Returns the bytes that are in use, which PyTorch's profiler does not see."""
        return sum(len(buffer.memory) for buffer in self._buffers if buffer.lease() is not None)

    def lend(self, size: int) -> memoryview:
        """Returns `size` bytes, from a spare of that size, a resized spare or a new mapping."""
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
    """Returns this thread's pool, which lives only as long as some caller holds it."""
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
    """Returns a call that puts its result into a buffer, or the given one where that is no gain."""
    if sys.platform != "linux" or not x.is_cpu or _bytes(call.problem.results["y"]) < _SMALLEST:
        return call
    if call.pooled is None:
        call.pooled = call.with_result_from(_new)
    return call.pooled
