"""Binds a schedule to its code and its constant arguments, and launches it."""

import ctypes
import functools
import math
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple

from normkit import _threads
from normkit._core.arrays import ArrayT
from normkit._core.interfaces import Memory, OutOfRange
from normkit._core.picking import picker
from normkit._core.problem import Operand
from normkit._core.slots import ELEMENTS, ITEM_BYTES
from normkit._cpu import compiler, layout, pages, pool
from normkit._cpu.control import driver
from normkit._cpu.control.threads import OpenMP
from normkit._cpu.run import COMPUTE, Run, Schedule
from normkit._cpu.steps import APPLY
from normkit._cpu.target import CACHE_LINE

# Waking a thread costs about as much as this many elements.
_ELEMENTS_PER_THREAD = 16384
# The threads of normkit's own pool sleep sooner than OpenMP's, and then cost more to wake.
_ELEMENTS_PER_POOL_THREAD = 65536

Driver = ctypes.CFUNCTYPE(ctypes.c_int64)
"""The driver takes two `bytes`. Declaring them would add a call to a converter for each."""
_Free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def bind(schedule: Schedule, memory: Memory[ArrayT]) -> Callable[[Mapping[str, ArrayT]], None]:
    programs = [Program(run, memory) for run in schedule]

    def each(arrays: Mapping[str, ArrayT]) -> None:
        for program in programs:
            program(arrays)

    return programs[0] if len(programs) == 1 else each


class Program(Generic[ArrayT]):
    """A run with its code. Every argument but the thread count and the addresses is packed once.

    A program takes its arrays by name. If it has `array_names`, it takes a sequence of those arrays
    instead, and keeps the statistics in its workspace. If it `resumes`, it does only the tasks that
    a float32 run in place has left, since the others have overwritten their input.
    """

    def __init__(
        self,
        run: Run,
        memory: Memory[ArrayT],
        array_names: Sequence[str] | None = None,
        resumes: bool = False,
    ) -> None:
        self.run, self._memory, self._address = run, memory, memory.address
        self._in_float64: dict[bool, Program[ArrayT]] = {}
        variant = layout.variant_of(run)
        run_address, entry, *sweeps = compiler.addresses(variant)
        self._run = Driver(run_address)
        tasks = max(launch.tasks for launch in run.launches)
        openmp = pool.openmp(memory.openmp_libraries)
        self._most_threads = min(useful_threads(run.size, openmp), tasks)

        self._names = [name for name in variant.array_order if name in run.arrays]
        self._owns_statistics = array_names is not None and "statistics" in run.arrays
        if array_names is None:
            given, self._pick = self._names, picker(self._names)
        else:
            given = [name for name in self._names if name != "statistics"]
            self._pick = picker([array_names.index(name) for name in given])
        self._huge_outputs = huge_outputs(run, given)

        statistics = math.prod(run.arrays["statistics"].shape) if self._owns_statistics else 0
        workspace = lay_out_tables(run, reserved_bytes=statistics * ITEM_BYTES["float64"])
        self._fixed = fixed_arguments(run, sweeps, workspace, resumes)
        places = "".join("Q" if name in given else "8x" for name in variant.array_order)
        packing = struct.Struct(f"q{len(self._fixed)}s{places}")
        self._pack = packing.pack
        sizes = packing.size, workspace.shared_bytes, len(run.launches), self._most_threads
        plan = driver.Plan(*sizes, entry, *allocation_functions())
        if self._owns_statistics:
            plan = plan._replace(statistics_word=variant.fields().for_control["statistics"].word)
        self._plan, self._free = plan.pack(openmp, run.launches), plan.free

    def __call__(self, arrays: Mapping[str, ArrayT] | Sequence[ArrayT]) -> None:
        is_alone = self._most_threads == 1 or _threads.forked
        threads = 1 if is_alone else self._memory.threads()
        addresses = [*map(self._address, self._pick(arrays))]
        for index, length in self._huge_outputs:
            pages.populate(addresses[index], length, min(threads, self._most_threads))
        if stop := self.launch(self._pack(threads, self._fixed, *addresses)):
            self._recover(stop, threads, addresses)

    def launch(self, arguments: bytes) -> int:
        """Calls the driver, which runs without the GIL."""
        return self._run(arguments, self._plan)

    def _recover(self, stop: int, threads: int, addresses: list[int]) -> None:
        """Handles what the driver has returned in place of `DONE`."""
        if stop == driver.NO_MEMORY:
            used = min(threads, self._most_threads)
            raise OutOfMemory(f"can't allocate memory for the workspace of {used} threads")
        words = (ctypes.c_int64 * layout.HEADER_WORDS).from_address(stop)
        try:
            if not self.run.kernel.widens:
                raise OutOfRange
            if self._owns_statistics:  # The statistics are the first array of any kernel.
                addresses = [words[layout.WORKSPACE], *addresses]
            self._repeat_in_float64(threads, addresses, stopped_at=words[layout.OUT_OF_RANGE])
        finally:
            _Free(self._free)(stop)

    def _repeat_in_float64(self, threads: int, addresses: list[int], stopped_at: int) -> None:
        """Runs again in float64, which holds the square of any float32. The first time compiles."""
        is_forward = "dy" not in self._names and "y" in self._names
        is_in_place = is_forward and addresses.count(addresses[self._names.index("y")]) > 1
        resumes = is_in_place and bool(stopped_at & APPLY)
        if resumes not in self._in_float64:
            run = self.run._replace(compute_dtype="float64")
            self._in_float64[resumes] = Program(run, self._memory, resumes=resumes)
        wide = self._in_float64[resumes]
        if stop := wide.launch(wide._pack(threads, wide._fixed, *addresses)):
            wide._recover(stop, threads, addresses)


def useful_threads(elements: int, openmp: OpenMP) -> int:
    grain = _ELEMENTS_PER_THREAD if any(openmp) else _ELEMENTS_PER_POOL_THREAD
    return min(max(1, elements // grain), _threads.MOST_THREADS)


def fixed_arguments(
    run: Run, sweeps: Sequence[int], workspace: "Workspace", resumes: bool = False
) -> bytes:
    """Packs the words between the thread count and the arrays' addresses."""
    numbers = *run.numbers.values(), *[0] * (layout.NUMBER_WORDS - len(run.numbers))
    attempt = layout.IN_FLOAT32 if run.compute_dtype == "float32" else layout.IN_FLOAT64
    header = workspace.private_bytes, 0, layout.REST_IN_FLOAT64 if resumes else attempt
    words = *header, *sweeps, *layout.settings_of(run).values(), *workspace.words, *numbers
    kinds = "".join("d" if isinstance(word, float) else "q" for word in words)
    return struct.pack(kinds, *words)


def huge_outputs(run: Run, names: Sequence[str]) -> list[tuple[int, int]]:
    """Returns the place among the names, and the bytes, of each output that may get huge pages."""
    return [
        (index, length)
        for index, name in enumerate(names)
        if run.arrays[name].role == ELEMENTS and name in _written(run)
        if (length := _bytes(run.arrays[name])) >= pages.SMALLEST_OUTPUT
        if sys.platform == "linux"
    ]


def _bytes(array: Operand) -> int:
    return math.prod(array.shape) * ITEM_BYTES[array.dtype]


def _written(run: Run) -> list[str]:
    if "dy" not in run.arrays:
        return ["y", "total"]
    return [name for name in run.arrays if name.startswith("d") and name not in ("dy", "dtotal")]


def table_bytes(run: Run) -> dict[str, int]:
    sizes = {}
    for name, table in run.kernel.tables.items():
        dtype = run.compute_dtype if table.dtype == COMPUTE else table.dtype
        sizes[name] = run.lengths[table.length] * ITEM_BYTES[dtype]
    return sizes


class Workspace(NamedTuple):
    """The shared tables come first, and then each thread's own."""

    words: list[int]  # Each table has an offset, and a stride from one thread to the next.
    shared_bytes: int
    private_bytes: int


def lay_out_tables(run: Run, reserved_bytes: int = 0) -> Workspace:
    """Places the tables behind the first `reserved_bytes` of the workspace."""
    sizes = {name: _whole_lines(size) for name, size in table_bytes(run).items()}
    shared, shared_end = run.shared, _whole_lines(reserved_bytes)
    shared_bytes = private_end = shared_end + sum(sizes[name] for name in shared)
    private_bytes = sum(size for name, size in sizes.items() if name not in shared)
    words: list[int] = []
    for name, size in sizes.items():
        if name in shared:
            words += shared_end, 0
            shared_end += size
        else:
            words += private_end, private_bytes
            private_end += size
    return Workspace(words, shared_bytes, private_bytes)


def _whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


@functools.cache
def allocation_functions() -> tuple[int, ...]:
    """Returns the addresses of `malloc` and `free`."""
    library = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None)
    return tuple(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (library.malloc, library.free))


class OutOfMemory(MemoryError, RuntimeError):
    """NumPy's users catch a `MemoryError`, and PyTorch's catch a `RuntimeError`."""
