"""Runs a compiled kernel on several threads."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from normkit import _threads

Entry = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_char_p, c_char_p)
_ParallelFor = ctypes.CFUNCTYPE(None, c_void_p, *[c_char_p] * 4, c_size_t, c_size_t, c_int)

_word = struct.Struct("q").pack
_launch = struct.Struct("4q").pack
_ZERO, _ONE = _word(0), _word(1)


def run(entry: Callable[..., None], arguments: bytes, step: int, tasks: int, threads: int) -> None:
    """Give each thread an equal, contiguous share of the tasks. The GIL is released meanwhile."""
    threads = 1 if _threads.forked else min(threads, tasks)
    launch = _launch(threads, threads, step, tasks)
    if threads == 1:
        entry(_ZERO, launch, _ONE, arguments)
    elif parallel_for := _openmp():
        # A loop over one "array" at address 0 with stride 1 hands each thread its own index.
        parallel_for(entry, _ZERO, launch, _ONE, arguments, 3, 1, threads)
    else:
        list(_executor().map(lambda i: entry(_word(i), launch, _ONE, arguments), range(threads)))


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """Numba's OpenMP loop, which shares PyTorch's threads.

    Going through `prange` would fix Numba's threading layer and thread limit for the whole
    process, and take a second to compile.
    """
    try:
        from numba.np.ufunc import omppool  # type: ignore[attr-defined]
    except ImportError:  # The system has no OpenMP runtime.
        return None
    return _ParallelFor(omppool.parallel_for)


@functools.cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="normkit")
