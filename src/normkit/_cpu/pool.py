"""The loop that gives each thread its share of a launch."""

import contextlib
import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any

_Share = ctypes.CFUNCTYPE(None, *[c_void_p] * 4)


@functools.cache
def parallel_for() -> int:
    """The address of Numba's OpenMP loop, which shares PyTorch's threads.

    Going through `prange` would fix Numba's threading layer and thread limit for the whole
    process, and take a second to compile.
    """
    try:
        from numba.np.ufunc import omppool  # type: ignore[attr-defined]
    except ImportError:  # The system has no OpenMP runtime.
        return ctypes.cast(_on_python_threads, c_void_p).value or 0
    # With no threads this only records the process id. Without that, the loop takes a container's
    # first process, whose parent's id is 0, for a forked child and skips the work.
    ctypes.CFUNCTYPE(None, c_int)(omppool.launch_threads)(0)
    return int(omppool.parallel_for)


@functools.cache
def team(library: str | None) -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that this library uses, or 0.

    A runtime's idle threads spin, Intel's for 200 ms. Those of a second runtime would compete with
    them for the cores, and make the whole model up to twice as slow.
    """
    start = getattr(ctypes.CDLL(library), "GOMP_parallel", 0) if library else 0
    return ctypes.cast(start, c_void_p).value or 0


@ctypes.CFUNCTYPE(None, _Share, *[c_void_p] * 4, c_size_t, c_size_t, c_int)
def _on_python_threads(
    entry: Any, _: int, launch: int, strides: int, arguments: int, *rest: int
) -> None:
    shares = iter(range(rest[-1]))

    def work() -> None:
        for thread in shares:
            entry(byref(c_int64(thread)), launch, strides, arguments)

    # No exception can pass through C, so if threads cannot start, this one does their shares.
    with contextlib.suppress(RuntimeError), ThreadPoolExecutor(rest[-1]) as threads:
        for _ in range(rest[-1]):
            threads.submit(work)
    work()
