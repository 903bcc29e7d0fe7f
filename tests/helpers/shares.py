"""Runs the driver on a Python function in place of a kernel, to see who does each share."""

import ctypes
import struct
import threading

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


def keeps_its_threads(openmp):
    """Four work at once, and are the same four after a launch that needs only two."""
    first = launch(openmp, 4, meet=True)
    assert len(set(first)) == 4 and first[0] == threading.get_native_id()
    assert launch(openmp, 2, threads=4, meet=True) == first[:2]
    assert launch(openmp, 4, meet=True) == first
