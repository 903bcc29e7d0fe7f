"""Finds the OpenMP runtime that a framework has loaded. Without one, normkit's own pool serves.

A runtime's idle threads spin, Intel's for 200 ms. Other threads would compete with them for the
cores, and make the whole model up to twice as slow. normkit never loads a runtime itself.
"""

import contextlib
import ctypes
import functools
import os
import sys

from normkit._cpu.control.threads import OpenMP

# Windows finds a function only in the library that defines it. PyTorch and Paddle both bring this.
_RUNTIME_ON_WINDOWS = "libiomp5md.dll"


@functools.cache
def _loaded(library: str | None) -> ctypes.CDLL:
    """Returns a library that is in the process, or raises `OSError`, which is not cached."""
    if sys.platform == "win32":
        find = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)
        if handle := find(("GetModuleHandleW", ctypes.windll.kernel32))(library):
            return ctypes.CDLL(library, handle=handle)
        raise ctypes.WinError()
    return ctypes.CDLL(library, os.RTLD_NOLOAD)


def _address(library: ctypes.CDLL, field: str) -> int:
    name = f"__{field}" if field.startswith("kmpc") else field
    return ctypes.cast(getattr(library, name, 0), ctypes.c_void_p).value or 0


def openmp(libraries: tuple[str | None, ...]) -> OpenMP:
    """Returns the runtime of the first library that is linked to one.

    `Memory.openmp_libraries` lists the libraries of each framework.
    """
    for library in [_RUNTIME_ON_WINDOWS] if sys.platform == "win32" else libraries:
        with contextlib.suppress(OSError):
            found = OpenMP(*(_address(_loaded(library), field) for field in OpenMP._fields))
            can_start = found.GOMP_parallel or found.kmpc_fork_call
            queries = found.omp_get_thread_num, found.omp_get_num_threads, found.omp_get_max_threads
            if can_start and all(queries):
                return found
    return OpenMP()


def thread_count(libraries: tuple[str | None, ...]) -> int | None:
    """Returns the thread count that the framework has set in its runtime, if it has one."""
    for library in [_RUNTIME_ON_WINDOWS] if sys.platform == "win32" else libraries:
        with contextlib.suppress(OSError, AttributeError):
            return int(_loaded(library).omp_get_max_threads())
    return None


def describe(libraries: tuple[str | None, ...]) -> str:
    return "OpenMP" if any(openmp(libraries)) else "normkit's own"
