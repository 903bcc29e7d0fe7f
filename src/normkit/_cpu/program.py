"""A kernel bound to one plan: its variant, sizes, workspace and sequence of launches."""

import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from normkit._cpu import compiler, pool
from normkit._cpu.simd.job import Field
from normkit._cpu.target import CACHE_LINE
from normkit._ops.plan import ITEM_BYTES, Memory, Plan

# Waking a thread costs about as much as this many elements.
_ELEMENTS_PER_THREAD = 16384
# From here on, page faults on a fresh output cost more than the kernel. NumPy advises alike.
_HUGE_PAGES_FROM = 4 << 20

_as_ctypes: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer

Tables = Mapping[str, tuple[str, int]]
"""The dtype and length of each named table."""


class Program:
    """Call it with the arrays, in the order of `arrays`. The first is the large output.

    `shared` tables last for one call, and each thread has its own `private` ones. Among the
    settings, strings and booleans select the compiled variant, while numbers are arguments.
    `declared` has all the arrays that the kernel names, in the same order, if it lacks some.
    """

    def __init__(
        self,
        kernel: Callable[..., None],
        plan: Plan,
        launches: Sequence[tuple[int, int]],
        arrays: Mapping[str, str],
        shared: Tables,
        private: Tables,
        declared: Mapping[str, str] | None = None,
        **settings: str | float,
    ) -> None:
        self._kernel = kernel
        self._launches = launches
        self._most_threads = min(
            max(1, plan.size // _ELEMENTS_PER_THREAD), max(tasks for _, tasks in launches)
        )
        self._output_bytes = plan.size * ITEM_BYTES[next(iter(arrays.values()))]
        self._wants_huge_pages = self._output_bytes >= _HUGE_PAGES_FROM and sys.platform == "linux"
        declared = declared or arrays
        assert [name for name in declared if name in arrays] == list(arrays)
        addresses = "".join("Q" if name in arrays else "8x" for name in declared)  # 8x is null
        self._pack_addresses = struct.Struct(f"2q{addresses}").pack
        fields = [Field(name, "array", dtype) for name, dtype in declared.items()]
        words = []
        offset = 0
        ends = []
        for kind, tables in (("shared", shared), ("private", private)):
            for name, (dtype, length) in tables.items():
                fields.append(Field(name, kind, dtype))
                words.append(struct.pack("q", offset))
                offset += -(-length * ITEM_BYTES.get(dtype, 0) // CACHE_LINE) * CACHE_LINE
            ends.append(offset)
        self._shared_bytes, self._private_bytes = ends[0], ends[1] - ends[0]
        for name, value in {"compute": plan.compute_dtype, **settings}.items():
            if isinstance(value, str | bool):
                fields.append(Field(name, "constant", value))
            else:
                fields.append(Field(name, type(value).__name__))
                words.append(struct.pack("q" if isinstance(value, int) else "d", value))
        self._fields = tuple(fields)
        self._fixed_words = b"".join(words)

    @functools.cached_property
    def _entry(self) -> Callable[..., None]:
        return pool.Entry(compiler.entry_address(self._kernel, self._fields))

    def __call__(self, memory: Memory, *arrays: Any) -> None:
        threads = 1 if self._most_threads == 1 else min(memory.threads(), self._most_threads)
        address = memory.address
        addresses = [0 if array is None else address(array) for array in arrays]
        if self._wants_huge_pages and addresses[0]:
            _advise_huge_pages(addresses[0], self._output_bytes)
        workspace = np.empty(self._shared_bytes + threads * self._private_bytes + CACHE_LINE, "B")
        start = -(-ctypes.addressof(_as_ctypes(workspace)) & -CACHE_LINE)
        arguments = self._pack_addresses(start, self._private_bytes, *addresses) + self._fixed_words
        pool.run(self._entry, arguments, self._launches, threads)


def _advise_huge_pages(address: int, length: int) -> None:
    skipped = -address % mmap.PAGESIZE
    _madvise()(address + skipped, length - skipped, mmap.MADV_HUGEPAGE)


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))
