"""Binds a schedule to its code and its constant arguments, and launches it."""

import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Callable
from typing import Any

from normkit import _threads
from normkit._core.call import picker
from normkit._core.interfaces import Memory
from normkit._core.slots import ELEMENTS, ITEM_BYTES, Arrays
from normkit._cpu import compiler, layout, pool
from normkit._cpu.control import driver
from normkit._cpu.run import COMPUTE, Run, Schedule
from normkit._cpu.target import CACHE_LINE

# Waking a thread costs about as much as this many elements.
_ELEMENTS_PER_THREAD = 16384
# From here on, page faults on a fresh output cost more than the kernel. NumPy advises alike.
_HUGE_PAGES_FROM = 4 << 20

_Driver = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_char_p)


def bind(schedule: Schedule, memory: Memory) -> Callable[[Arrays], None]:
    programs = [Program(run, memory) for run in schedule]

    def each(arrays: Arrays) -> None:
        for program in programs:
            program(arrays)

    return programs[0] if len(programs) == 1 else each


class Program:
    def __init__(self, run: Run, memory: Memory) -> None:
        self.run, self._memory = run, memory
        variant = layout.variant_of(run)
        run_address, entry, *sweeps = compiler.addresses(variant)
        self._run = _Driver(run_address)
        tasks = max(tasks for _, tasks in run.launches)
        self._most_threads = min(max(1, run.size // _ELEMENTS_PER_THREAD), tasks)
        names = [name for name in variant.array_order if name in run.arrays]
        self._pick = picker(names)
        self._huge_outputs = [
            (index, length)
            for index, name in enumerate(names)
            if run.arrays[name].role == ELEMENTS and name in _written(run)
            if (length := run.size * ITEM_BYTES[run.arrays[name].dtype]) >= _HUGE_PAGES_FROM
            if sys.platform == "linux"
        ]
        tables, shared_bytes, private_bytes = lay_out_tables(run)
        numbers = *run.numbers.values(), *[0] * (layout.NUMBER_WORDS - len(run.numbers))
        words = private_bytes, *sweeps, *layout.settings_of(run).values(), *tables, *numbers
        kinds = "".join("d" if isinstance(word, float) else "q" for word in words)
        self._fixed = struct.pack(kinds, *words)
        places = "".join("Q" if name in run.arrays else "8x" for name in variant.array_order)
        packing = struct.Struct(f"q{len(self._fixed)}s{places}")
        self._pack = packing.pack
        threading = pool.parallel_for(), pool.team(memory.threaded_library)
        functions = entry, *threading, *allocation_functions()
        plan = driver.Plan(packing.size, shared_bytes, len(run.launches), *functions)
        self._plan = plan.pack(run.launches)

    def __call__(self, arrays: Arrays) -> None:
        threads = self._most_threads
        if threads > 1:
            threads = 1 if _threads.forked else min(self._memory.threads(), threads)
        addresses = [*map(self._memory.address, self._pick(arrays))]
        for index, length in self._huge_outputs:
            _advise_huge_pages(addresses[index], length)
        self.launch(threads, self._pack(threads, self._fixed, *addresses))

    def launch(self, threads: int, arguments: bytes) -> None:
        """The GIL is released meanwhile."""
        if not self._run(arguments, self._plan):
            raise OutOfMemory(f"can't allocate memory for the workspace of {threads} threads")


def _written(run: Run) -> list[str]:
    if "dy" not in run.arrays:
        return ["y", "total"]
    return [name for name in run.arrays if name.startswith("d") and name not in ("dy", "dtotal")]


def table_bytes(run: Run) -> dict[str, int]:
    return {
        name: run.lengths.get(name, 0)
        * ITEM_BYTES[run.compute_dtype if dtype == COMPUTE else dtype]
        for name, (_, dtype, *_) in run.kernel.tables.items()
    }


def lay_out_tables(run: Run) -> tuple[list[int], int, int]:
    """Each table's offset and stride per thread; the shared tables' bytes; and a thread's own."""
    sizes = {name: -(-size // CACHE_LINE) * CACHE_LINE for name, size in table_bytes(run).items()}
    shared = sum(size for name, size in sizes.items() if name in run.shared)
    private = sum(sizes.values()) - shared
    words: list[int] = []
    ends = {True: 0, False: shared}
    for name, size in sizes.items():
        is_shared = name in run.shared
        words += ends[is_shared], 0 if is_shared else private
        ends[is_shared] += size
    return words, shared, private


@functools.cache
def allocation_functions() -> tuple[int, ...]:
    library = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)
    return tuple(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (library.malloc, library.free))


class OutOfMemory(MemoryError, RuntimeError):
    """NumPy raises the first, and PyTorch the second."""


def _advise_huge_pages(address: int, length: int) -> None:
    """Only fresh memory, judged by its middle page. Pages that are in use cost no faults."""
    advise, look_up = _paging()
    skipped, is_resident = -address % mmap.PAGESIZE, ctypes.c_ubyte()
    look_up((address + length // 2) & -mmap.PAGESIZE, 1, is_resident)
    if not is_resident.value & 1:
        advise(address + skipped, length - skipped, mmap.MADV_HUGEPAGE)


@functools.cache
def _paging() -> tuple[Callable[..., int], ...]:
    span = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t
    last: dict[str, Any] = {"madvise": ctypes.c_int, "mincore": ctypes.POINTER(ctypes.c_ubyte)}
    return tuple(ctypes.CFUNCTYPE(*span, last[name])((name, ctypes.CDLL(None))) for name in last)
