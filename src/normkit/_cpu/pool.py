"""Runs a compiled kernel on several threads."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_size_t, c_void_p

from normkit import _threads

Entry = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_char_p, c_char_p)
_ParallelFor = ctypes.CFUNCTYPE(None, c_void_p, *[c_char_p] * 4, c_size_t, c_size_t, c_int)

_word = struct.Struct("q").pack
_launch = struct.Struct("4q").pack
_ZERO, _ONE = _word(0), _word(1)


def run(
    entry: Callable[..., None], arguments: bytes, launches: Sequence[tuple[int, int]], threads: int
) -> None:
    """For each (step, tasks), give each thread a contiguous share. The GIL is released."""
    for step, tasks in launches:
        if threads == 1 or tasks == 1 or _threads.forked:
            entry(_ZERO, _launch(1, 1, step, tasks), _ONE, arguments)
            continue
        launch = _launch(threads, threads, step, tasks)
        if parallel_for := _openmp():
            # A loop over one "array" at address 0 with stride 1 hands each thread its index.
            parallel_for(entry, _ZERO, launch, _ONE, arguments, 3, 1, threads)
        else:
            shares = [(_word(index), launch, _ONE, arguments) for index in range(threads)]
            list(_executor().map(lambda share: entry(*share), shares))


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
    # With no threads this only records the process id. Without that, the loop takes a container's
    # first process, whose parent's id is 0, for a forked child and skips the work.
    ctypes.CFUNCTYPE(None, c_int)(omppool.launch_threads)(0)
    return _ParallelFor(omppool.parallel_for)


@functools.cache
def _executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="normkit")
