"""Gives the driver a Python function in place of a kernel, to see who does each share."""

import contextlib
import ctypes
import struct
import threading
from unittest import mock

from normkit._cpu import compiler, layout, program
from normkit._cpu.control import driver
from normkit._cpu.run import Launch

_Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
_run = program.Driver(compiler.address_of(compiler.DRIVER))


def launch(openmp, shares, threads=None, meet=False):
    """The thread of each share. With `meet`, all must be at work at once."""
    done, everyone = [], threading.Barrier(shares if meet else 1, timeout=60)

    @_Entry
    def entry(share, *_):
        everyone.wait()
        done.append((share, threading.get_native_id()))

    arguments = struct.pack("q", threads or shares).ljust(8 * layout.HEADER_WORDS, b"\0")
    functions = ctypes.cast(entry, ctypes.c_void_p).value, *program.allocation_functions()
    plan = driver.Plan(len(arguments), 0, 1, shares, *functions)
    assert _run(arguments, plan.pack(openmp, [Launch(0, shares)])) == driver.DONE
    assert sorted(share for share, _ in done) == list(range(shares))
    return [thread for _, thread in sorted(done)]


@contextlib.contextmanager
def counting_threads():
    """Yields a list that gets, for each kernel call, how many threads ran its shares."""
    counts, real_launch = [], program.Program.launch
    head = struct.Struct(f"{len(driver.Plan._fields)}q")

    def observed_launch(own, arguments):
        plan = driver.Plan(*head.unpack_from(own._plan))
        threads, meetings = set(), {}

        @_Entry
        def entry(share, shares, *rest):
            threads.add(threading.get_native_id())
            # Without a meeting, the caller could take back the share of a worker that wakes late.
            with contextlib.suppress(threading.BrokenBarrierError):
                meetings.setdefault(shares, threading.Barrier(shares, timeout=60)).wait()
            _Entry(plan.entry)(share, shares, *rest)

        observed = plan._replace(entry=ctypes.cast(entry, ctypes.c_void_p).value)
        with mock.patch.object(own, "_plan", head.pack(*observed) + own._plan[head.size :]):
            status = real_launch(own, arguments)
        counts.append(len(threads))
        return status

    with mock.patch.object(program.Program, "launch", observed_launch):
        yield counts


def keeps_its_threads(openmp):
    """Four work at once, and are the same four after a launch that needs only two."""
    first = launch(openmp, 4, meet=True)
    assert len(set(first)) == 4 and first[0] == threading.get_native_id()
    assert launch(openmp, 2, threads=4, meet=True) == first[:2]
    assert launch(openmp, 4, meet=True) == first
