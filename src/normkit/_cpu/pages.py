"""Puts a large fresh output on huge pages, for as long as Linux supplies them quickly.

A huge page usually takes a tenth of the time of the small pages that it replaces. But it takes
several times as long as they do if Linux must compact memory first, or if a hypervisor has taken
it back while it was free. Nothing tells that beforehand, so each page is timed.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable
from time import perf_counter

SMALLEST_OUTPUT = 4 << 20
"""A smaller output may hold no whole huge page. NumPy asks for them from the same size."""
LARGE_OUTPUT = 32 << 20
"""From this many bytes, one slow page is a small loss for the call."""
HUGE_PAGE = 2 << 20
# One thread takes about this long for the faults of the small pages that a huge one replaces.
_SMALL_PAGES_SECONDS = 600e-6
# After a slow page, smaller outputs get none for this many times as long as it took. So their slow
# pages cost a program at most a twentieth of its time.
_PAUSE = 20
# Python's `mmap` lacks the second of these. Linux has it from 5.14.
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23

_paused_until = 0.0


def populate(address: int, length: int, threads: int) -> None:
    """Maps huge pages until one is slow. The kernel's threads fault in the rest as small pages."""
    global _paused_until
    is_paused = length < LARGE_OUTPUT and perf_counter() < _paused_until
    if is_paused or _is_resident(address + length // 2):
        return
    for page in range(address + -address % HUGE_PAGE, address + length - HUGE_PAGE + 1, HUGE_PAGE):
        start = perf_counter()
        if not _map_huge_page(page):
            return
        end = perf_counter()
        if end - start > _SMALL_PAGES_SECONDS / threads:
            _paused_until = end + _PAUSE * (end - start)
            return


def _map_huge_page(page: int) -> bool:
    """Returns False if Linux refuses. Unlike a write, this keeps the values of a call in place."""
    advise = _system_call("madvise", ctypes.c_int)
    return not (advise(page, HUGE_PAGE, _MADV_HUGEPAGE) or advise(page, 1, _MADV_POPULATE_WRITE))


def _is_resident(address: int) -> bool:
    flags = ctypes.c_ubyte()
    _system_call("mincore", ctypes.c_void_p)(address & -mmap.PAGESIZE, 1, ctypes.byref(flags))
    return bool(flags.value & 1)


@functools.cache
def _system_call(name: str, last: type) -> Callable[..., int]:
    """Returns a function of a range of memory. It keeps the GIL, which is slow to get back."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, last)
    return signature((name, ctypes.CDLL(None)))
