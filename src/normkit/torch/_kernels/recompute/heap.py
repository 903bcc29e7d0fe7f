"""Gives the holes in glibc's heap back to the system, when they would raise the process's peak.

For an aligned block glibc looks for a little more than its size, so a tensor does not fit where
another of its size was freed. A convolution's temporaries leave such holes in every layer.
"""

import ctypes
import mmap
import os
import sys
from pathlib import Path

# The holes may add this much to the peak, since a trim costs page faults when they are reused.
_SLACK = 16 << 20
_SIZES = Path("/proc/self/statm")

IS_OBSERVABLE = sys.platform == "linux" and os.access(_SIZES, os.R_OK)
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if IS_OBSERVABLE else None
_most_needed = 0
"""This is the most bytes that were resident right after a trim."""


def resident() -> int:
    """Returns the bytes that the process has in memory."""
    return int(_SIZES.read_bytes().split()[1]) * mmap.PAGESIZE


def trim_near_peak() -> None:
    """Trims the heap if the process holds clearly more than it has ever needed."""
    global _most_needed
    if _malloc_trim is not None and resident() > _most_needed + _SLACK:
        _malloc_trim(ctypes.c_size_t(0))
        _most_needed = max(_most_needed, resident())


def start_afresh() -> None:
    """Trims, and forgets the earlier peaks, so that a measurement does not depend on them."""
    global _most_needed
    _most_needed = 0
    trim_near_peak()
