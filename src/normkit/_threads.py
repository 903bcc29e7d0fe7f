"""Keeps the thread count of the NumPy and Paddle front ends, and notes a fork of this process.

PyTorch has a thread count that normkit follows. NumPy has none, and Paddle's starts at 1, so
normkit keeps its own for those two.
"""

import contextlib
import numbers
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# OpenMP ends the process when it cannot start a thread.
MOST_THREADS = 1024
_FORKED_WITHOUT_EXEC = 0x40  # Linux calls this flag PF_FORKNOEXEC.
_FLAGS_FIELD = 6  # This index counts the fields of /proc/self/stat after the program's name.
_PROC = Path("/proc/self")


def _read_proc(name: str) -> bytes:
    """Returns Linux's file about this process, or nothing where it is missing or forbidden.

    A process that has dropped root may no longer read its own `environ`.
    """
    try:
        return (_PROC / name).read_bytes() if sys.platform == "linux" else b""
    except OSError:
        return b""


def _was_forked() -> bool:
    """Linux flags a process that has forked and not run a new program since."""
    fields = _read_proc("stat").rpartition(b")")[2].split()  # The name may hold spaces.
    return bool(fields and int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)


forked = _was_forked()
"""`forked` is True in a child, where GNU OpenMP would wait forever for its parent's threads."""


def _started_with_one_thread() -> bool:
    """Only Linux keeps the environment that a process started with."""
    return b"OMP_NUM_THREADS=1" in _read_proc("environ").split(b"\0")


def _mount_path(field: bytes) -> Path:
    """Returns a path from `mountinfo`, where spaces and backslashes are octal escapes."""
    return Path(os.fsdecode(field.decode("unicode_escape").encode("latin-1")))


def _cpu_groups() -> Iterator[Path]:
    """Yields the folders of the process's control group and of the ancestors that it can see."""
    groups = {}
    for line in _read_proc("cgroup").splitlines():
        _, controllers, path = line.split(b":", 2)
        if not controllers or b"cpu" in controllers.split(b","):
            groups[b"cgroup" if controllers else b"cgroup2"] = Path(os.fsdecode(path))
    for line in _read_proc("mountinfo").splitlines():
        _, _, _, root, mount_point, *_, kind, _, options = line.split(b" ")
        if kind in groups and (kind == b"cgroup2" or b"cpu" in options.split(b",")):
            # A container may mount only its own part of the tree.
            top, group = _mount_path(root), groups[kind]
            if group.is_relative_to(top) and ".." not in (own := group.relative_to(top)).parts:
                yield from (_mount_path(mount_point) / folder for folder in (own, *own.parents))


def _cpu_quotas() -> Iterator[int]:
    """Yields each limit on the process's CPU time, in cores and rounded up."""
    for folder in _cpu_groups():
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            # A group without a limit has the quota "max" in version 2, and -1 in version 1.
            with contextlib.suppress(OSError, ValueError):
                words = b" ".join((folder / name).read_bytes() for name in names).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    yield -(-quota // period)


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas: list[int] = []
    with contextlib.suppress(ValueError):  # A sandbox may imitate /proc only roughly.
        quotas += _cpu_quotas()
    return min([cores or 1, *quotas])


def _default_count() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    # Importing Paddle sets the variable to 1, and then it no longer tells what the user wants.
    set_by_paddle = requested == "1" and "paddle" in sys.modules and not _started_with_one_thread()
    if requested.isdecimal() and int(requested) > 0 and not set_by_paddle:
        return int(requested)
    return _usable_cores()


_count = _default_count()


def get_num_threads() -> int:
    """Returns how many threads a NumPy or Paddle call may use. PyTorch has its own count."""
    return _count


def set_num_threads(n: int) -> None:
    """Lets NumPy and Paddle calls use `n` threads, from 1 to 1024. Results do not depend on it."""
    global _count
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"set_num_threads: n is {n!r}, expected an integer")
    if not 1 <= n <= MOST_THREADS:
        raise ValueError(f"set_num_threads: n is {n}, expected 1 to {MOST_THREADS}")
    _count = int(n)


def _note_fork() -> None:
    global forked
    forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
