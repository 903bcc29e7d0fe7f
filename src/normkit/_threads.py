"""How many threads the NumPy and Paddle front ends use."""

import numbers
import os

forked = False
"""True in a forked child, where GNU OpenMP would wait forever for its parent's threads."""


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_count = _default_count()
# OpenMP ends the process when it cannot start a thread.
_MOST_THREADS = 1024


def get_num_threads() -> int:
    """The threads that a call may use. `normkit.torch` follows `torch.get_num_threads()`."""
    return _count


def set_num_threads(n: int) -> None:
    """Set the threads that a call may use. Results do not depend on it."""
    global _count
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"set_num_threads: n is {n!r}, expected an integer")
    if not 1 <= n <= _MOST_THREADS:
        raise ValueError(f"set_num_threads: n is {n}, expected 1 to {_MOST_THREADS}")
    _count = int(n)


def _note_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
