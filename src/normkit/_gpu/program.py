"""Binds a schedule to compiled kernels, and launches them by address.

Triton's own call looks at every argument again, which takes longer than most of these kernels run.
"""

import functools
import importlib
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import triton
import triton.language as tl

from normkit._core.call import picker
from normkit._core.interfaces import Memory
from normkit._core.slots import ITEM_BYTES, Arrays
from normkit._gpu.launch import Launch, Schedule

# Triton compiles for whether an address is a multiple of the first. Tables start on a cache line.
_ALIGNED, _TABLE_ALIGNMENT = 16, 256

Launcher = Callable[[int, Sequence[int]], None]
"""Takes a stream, and the addresses of the schedule's arrays and then its tables."""


class DeviceMemory(Memory, Protocol):
    index: int

    def on_device(self) -> AbstractContextManager[Any]:
        """Makes the arrays' device the current one."""

    def stream(self) -> int:
        """The framework's current one. Triton's driver knows only one framework in a process."""


@dataclass(frozen=True, eq=False)
class Pointer:
    """All that Triton asks of an array, so no framework's tensor reaches it."""

    dtype: Any
    address: int
    place: int  # among a launcher's addresses

    def data_ptr(self) -> int:
        return self.address


class Program:
    def __init__(self, schedule: Schedule, memory: DeviceMemory) -> None:
        self.schedule, self._memory = schedule, memory
        self._pick, self._offsets, size = picker(schedule.arrays), [], 0
        for dtype, length in schedule.tables.values():
            self._offsets.append(size)
            size += -(-length * ITEM_BYTES[dtype] // _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT
        self._new_workspace = memory.allocator((size // 8,), (1,), "float64") if size else None
        self._launchers: dict[Any, list[Launcher]] = {}
        self._driver = None if triton.knobs.runtime.interpret else triton.runtime.driver.active

    def __call__(self, arrays: Arrays) -> None:
        memory, driver = self._memory, self._driver
        addresses = [*map(memory.address, self._pick(arrays))]
        key = None
        if functools.reduce(operator.or_, addresses) % _ALIGNED:
            key = tuple(address % _ALIGNED == 0 for address in addresses)
        if self._new_workspace:
            start = memory.address(workspace := self._new_workspace())  # noqa: F841 (kept alive)
            addresses += [start + offset for offset in self._offsets]
        if driver is None:
            _interpret(self.schedule, self._pointers(addresses))
        elif driver.get_current_device() == memory.index:
            self._launch(key, memory.stream(), addresses)
        else:
            with memory.on_device():
                self._launch(key, memory.stream(), addresses)

    def _launch(self, key: Any, stream: int, addresses: Sequence[int]) -> None:
        if (launchers := self._launchers.get(key)) is None:
            pointers = self._pointers(addresses)
            launchers = [launcher(launch, pointers) for launch in self.schedule.launches]
            self._launchers[key] = launchers
        for each in launchers:
            each(stream, addresses)

    def _pointers(self, addresses: Sequence[int]) -> dict[str, Pointer]:
        dtypes = {name: array.dtype for name, array in self.schedule.arrays.items()}
        dtypes |= {name: dtype for name, (dtype, _) in self.schedule.tables.items()}
        return {
            name: Pointer(getattr(tl, dtype), addresses[place], place)
            for place, (name, dtype) in enumerate(dtypes.items())
        }


def launcher(launch: Launch, pointers: Mapping[str, Pointer]) -> Launcher:
    arguments = launch.arguments(pointers)
    for options in launch.options(triton.runtime.driver.active.get_current_target().backend):
        kernel = launch.kernel.warmup(*arguments, grid=(1,), **options)
        run, programs = kernel.run, launch.programs  # Reading `run` loads the code onto the device.
        if not kernel.n_spills:
            break
    handles = kernel.function, kernel.packed_metadata, None, None, None  # and no profiler's hooks
    pickers: dict[int, Any] = {}
    for index, argument in enumerate(arguments):
        if isinstance(argument, Pointer):
            pickers[index] = operator.itemgetter(argument.place)
        elif type(argument) is tuple:
            pickers[index] = picker([pointer.place for pointer in argument])  # type: ignore[misc]
    varying = list(pickers.items())

    def call(stream: int, addresses: Sequence[int]) -> None:
        values = arguments.copy()
        for index, pick in varying:
            values[index] = pick(addresses)
        run(programs, 1, 1, stream, *handles, *values)

    return call


def _interpret(schedule: Schedule, pointers: Mapping[str, Pointer]) -> None:
    """On the arrays where they lie. Given anything but its own values, it copies them first."""
    convert = importlib.import_module("triton.runtime.interpreter")._implicit_cvt
    named = {name: convert(pointer) for name, pointer in pointers.items()}
    for launch in schedule.launches:
        launch.kernel[(launch.programs,)](*launch.arguments(named))
