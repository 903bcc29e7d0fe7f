"""Makes a new process compile kernels for another system or processor than its own."""

import ctypes
import os
import re
from typing import NamedTuple
from unittest import mock

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str


AVX2 = Target("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c")
AVX512 = AVX2._replace(cpu="skylake-avx512", features="+avx512f,+avx512vl,+avx2,+fma,+f16c")
ARM = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
APPLE = Target("arm64-apple-darwin23.0.0", "apple-m2", "+neon")
WINDOWS = AVX2._replace(triple="x86_64-pc-windows-msvc")

# Functions of other systems' C libraries, which this process lacks, and its names for them.
_COUNTERPARTS = {"SwitchToThread": "sched_yield"}


def compile_for(target):
    """Before anything has imported `normkit._cpu`."""
    import numba  # noqa: F401 (It reads the same variables, and must go on seeing this machine.)

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    with (
        mock.patch.dict(os.environ, NUMBA_CPU_NAME=target.cpu, NUMBA_CPU_FEATURES=target.features),
        mock.patch.object(llvm, "get_process_triple", lambda: target.triple),
    ):
        from normkit._cpu import target as chosen
    assert chosen.TRIPLE.startswith(target.triple)


def link_foreign_names():
    """Lets the loader find this process's functions by the names that other systems give them."""
    process, parse = ctypes.CDLL(None), llvm.ObjectFileRef.from_data

    def link(name, own_name):
        if function := getattr(process, own_name, None):
            llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)

    def parse_and_link(code):
        for name in re.findall(rb"\0_(\w+)(?=\0)", code):  # Apple's names start with "_".
            link(f"_{name.decode()}", name.decode())
        return parse(code)

    for name, own_name in _COUNTERPARTS.items():
        link(name, own_name)
    llvm.ObjectFileRef.from_data = parse_and_link


def each_variant(calls):
    """The variants that these (case, dtype) would launch, forward and backward. None is run."""
    import normkit.numpy as nk
    from normkit._cpu import compiler
    from normkit._cpu.control import driver
    from normkit._cpu.program import Program

    variants = []

    def note(variant):
        variants.append(variant)
        return [1] * len(compiler.units(variant))

    with (
        mock.patch.object(compiler, "addresses", note),
        mock.patch.object(Program, "launch", lambda *_: driver.DONE),
    ):
        for case, dtype in calls:
            case.differentiate(getattr(nk, f"{case.operator}_vjp"), *case.arrays(dtype))
    return variants
