"""Binds a schedule to compiled kernels, and launches them by address.

Triton's own call looks at every argument again, which takes longer than most of these kernels run.
"""

import functools
import importlib
import operator
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, Protocol

import triton
import triton.language as tl

from normkit._core.arrays import ArrayT
from normkit._core.interfaces import BuildError, Memory
from normkit._core.picking import picker
from normkit._core.slots import ITEM_BYTES
from normkit._gpu.launch import Launch, Schedule

# Triton compiles for whether an address is a multiple of 16. Tables start on a cache line.
_ALIGNED, _TABLE_ALIGNMENT = 16, 256
_FRAME_ALIGNMENT = 8

Launcher = Callable[[int, Sequence[int]], None]
"""A launcher takes a stream, and the addresses of the schedule's arrays and then its tables."""

_Alignment = tuple[bool, ...] | None
"""An alignment says which of the arrays are aligned, and is None if all are."""

# Triton would let two threads build one kernel, and launch it while the other is still loading it.
_building = threading.Lock()


class DeviceMemory(Memory[ArrayT], Protocol[ArrayT]):
    index: int

    def on_device(self) -> AbstractContextManager[object]:
        """Makes the arrays' device the current one."""

    def stream(self) -> int:
        """Returns the framework's current stream. Triton's driver knows only one framework's."""


@dataclass(frozen=True, eq=False)
class Pointer:
    """A stand-in with all that Triton asks of an array, so that no framework's tensor is passed."""

    dtype: tl.dtype
    address: int
    place: int  # This is the array's index among a launcher's addresses.

    def data_ptr(self) -> int:
        return self.address


class Program(Generic[ArrayT]):
    def __init__(self, schedule: Schedule, memory: DeviceMemory[ArrayT]) -> None:
        self.schedule, self._memory = schedule, memory
        self._pick: Callable[[Mapping[str, ArrayT]], tuple[ArrayT, ...]] = picker(schedule.arrays)
        self._offsets, size = [], 0
        for dtype, length in schedule.tables.values():
            self._offsets.append(size)
            size += -(-length * ITEM_BYTES[dtype] // _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT
        self._new_workspace = memory.allocator((size // 8,), (1,), "float64") if size else None
        self._launchers: dict[_Alignment, list[Launcher]] = {}
        self._driver = None if triton.knobs.runtime.interpret else triton.runtime.driver.active

    def __call__(self, arrays: Mapping[str, ArrayT]) -> None:
        memory, driver = self._memory, self._driver
        addresses = [*map(memory.address, self._pick(arrays))]
        key = None
        if functools.reduce(operator.or_, addresses) % _ALIGNED:
            key = tuple(address % _ALIGNED == 0 for address in addresses)
        if self._new_workspace:
            start = memory.address(workspace := self._new_workspace())  # noqa: F841 (kept alive)
            addresses += [start + offset for offset in self._offsets]
        if driver is None:
            _interpret(self.schedule, pointers_to(self.schedule, addresses))
        elif driver.get_current_device() == memory.index:
            self._launch(key, memory.stream(), addresses)
        else:
            with memory.on_device():
                self._launch(key, memory.stream(), addresses)

    def _launch(self, key: _Alignment, stream: int, addresses: Sequence[int]) -> None:
        if (launchers := self._launchers.get(key)) is None:
            pointers = pointers_to(self.schedule, addresses)
            launchers = [launcher(launch, pointers) for launch in self.schedule.launches]
            self._launchers[key] = launchers
        for each in launchers:
            each(stream, addresses)


def pointers_to(schedule: Schedule, addresses: Sequence[int]) -> dict[str, Pointer]:
    dtypes = {name: array.dtype for name, array in schedule.arrays.items()}
    dtypes |= {name: table.dtype for name, table in schedule.tables.items()}
    return {
        name: Pointer(getattr(tl, dtype), addresses[place], place)
        for place, (name, dtype) in enumerate(dtypes.items())
    }


def launcher(launch: Launch, pointers: Mapping[str, Pointer]) -> Launcher:
    kernel, fill = loaded(launch, pointers), _filler(tuple(launch.arguments(pointers)))
    assert fill is not None  # Every kernel takes an array.
    run, programs = kernel.run, launch.programs
    settings = (
        kernel.packed_metadata,
        None,
        None,
        None,
    )  # Profilers' hooks are left out.

    def call(stream: int, addresses: Sequence[int]) -> None:
        # Holding the kernel keeps its code on the device. Its handle alone would not.
        run(programs, 1, 1, stream, kernel.function, *settings, *fill(addresses))

    return call


def _filler(argument: object) -> Callable[[Sequence[int]], Any] | None:
    """Returns a function that puts a call's addresses in the argument, or None if it needs none."""
    if isinstance(argument, Pointer):
        return operator.itemgetter(argument.place)
    if not isinstance(argument, tuple):
        return None
    varying = [(index, each) for index, each in enumerate(map(_filler, argument)) if each]

    def fill(addresses: Sequence[int]) -> tuple[object, ...]:
        values = [*argument]
        for index, each in varying:
            values[index] = each(addresses)
        return tuple(values)

    return fill if varying else None


def loaded(launch: Launch, pointers: Mapping[str, Pointer]) -> Any:
    """Returns Triton's `CompiledKernel`, loaded on the current device."""
    with _building:
        return _build(launch, launch.arguments(pointers, for_compiler=True))


def _build(launch: Launch, arguments: Sequence[object]) -> Any:
    try:
        for options in launch.options(triton.runtime.driver.active.get_current_target().backend):
            kernel = launch.kernel.warmup(*arguments, grid=(1,), **options)
            kernel._init_handles()  # Reading `run` loads the code too, but never tries again.
            if 4 * kernel.n_spills <= declared_local_bytes(kernel.asm.get("ptx", "")):
                break
    except Exception as error:  # Each stage of the compiler has its own.
        raise BuildError(f"{launch.kernel.__name__}: {error}") from error
    return kernel


def declared_local_bytes(ptx: str) -> int:
    """Returns the size of the local arrays in a kernel's PTX.

    Triton counts all local memory as spills, but `sin` and `cos` keep an array there.
    """
    sizes = map(int, re.findall(r"\.local \.align \d+ \.b8\s+\w+\[(\d+)\]", ptx))
    return sum(-(-size // _FRAME_ALIGNMENT) * _FRAME_ALIGNMENT for size in sizes)


def _interpret(schedule: Schedule, pointers: Mapping[str, Pointer]) -> None:
    """Runs a schedule under Triton's interpreter, on the arrays where they lie.

    The interpreter would copy any array that is not yet one of its own values.
    """
    convert = importlib.import_module("triton.runtime.interpreter")._implicit_cvt
    named = {name: convert(pointer) for name, pointer in pointers.items()}
    for launch in schedule.launches:
        launch.kernel[(launch.programs,)](*launch.arguments(named))
