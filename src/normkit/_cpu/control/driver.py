"""Generates the native function that makes a workspace and runs a kernel's launches.

`int64 run(int64 *arguments, int64 *plan)` returns `DONE` or `NO_MEMORY`, unless a step has found
values out of float32's range. Then it returns the address of its copy of the arguments, whose word
`OUT_OF_RANGE` holds that step. The copy and the workspace are one allocation, which the caller
must then free.

Each trip from Python into a kernel costs about as much as a small kernel, so there is only one.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from normkit._cpu.control.threads import (
    OpenMP,
    Work,
    at,
    call,
    define_launch,
    define_team_size,
    read,
)
from normkit._cpu.layout import OUT_OF_RANGE, PRIVATE_BYTES, WORKSPACE
from normkit._cpu.run import Launch
from normkit._cpu.simd.frame import SYMBOL, WORDS, loop
from normkit._cpu.simd.vector import I64
from normkit._cpu.target import CACHE_LINE

DONE, NO_MEMORY = 0, -1

# The caller puts the number of threads in this word, where kernels find the workspace's address.
_THREADS = WORKSPACE


class Plan(NamedTuple):
    """The start of a packed plan. An `OpenMP` follows, and then each launch's step and tasks."""

    argument_bytes: int
    shared_bytes: int
    launches: int
    most_shares: int  # A share is one thread's part of a launch's tasks.
    entry: int  # This and the next two are the addresses of functions.
    malloc: int
    free: int
    statistics_word: int = WORKSPACE
    """This word of the arguments gets the workspace's address too, for statistics at its start."""

    def pack(self, openmp: OpenMP, launches: Sequence[Launch]) -> bytes:
        words = *self, *openmp, *sum(launches, ())
        return struct.pack(f"{len(words)}q", *words)


def define() -> ir.Module:
    module = ir.Module()
    run = ir.Function(module, ir.FunctionType(I64, [WORDS, WORDS]), SYMBOL)
    builder = ir.IRBuilder(run.append_basic_block())
    arguments, words = run.args
    plan = Plan(*read(builder, words, len(Plan._fields)))
    openmp = at(builder, words, len(plan))
    launches = at(builder, openmp, len(OpenMP._fields))
    work = builder.alloca(I64, len(Work._fields))

    threads = builder.load(at(builder, arguments, _THREADS))
    has_enough = builder.icmp_signed(">", threads, plan.most_shares)
    shares = builder.select(has_enough, plan.most_shares, threads)
    private_bytes = builder.mul(shares, builder.load(at(builder, arguments, PRIVATE_BYTES)))
    head = builder.add(plan.argument_bytes, I64(CACHE_LINE - 1))
    size = builder.add(head, builder.add(plan.shared_bytes, private_bytes))
    memory = call(builder, plan.malloc, I64, size)
    with builder.if_then(builder.icmp_signed("==", memory, I64(0)), likely=False):
        builder.ret(I64(NO_MEMORY))
    copy = builder.inttoptr(memory, WORDS)
    memcpy = module.declare_intrinsic("llvm.memcpy", [WORDS, WORDS, I64])
    builder.call(memcpy, [copy, arguments, plan.argument_bytes, ir.IntType(1)(False)])
    workspace = builder.and_(builder.add(memory, head), I64(-CACHE_LINE))
    builder.store(workspace, at(builder, copy, WORKSPACE))
    builder.store(workspace, builder.gep(copy, [plan.statistics_word]))

    launch, runtime = define_launch(module), builder.ptrtoint(openmp, I64)
    team_size = builder.call(define_team_size(module), [runtime, threads])
    with loop(builder, I64(0), plan.launches) as index:
        step, tasks = read(builder, builder.gep(launches, [builder.add(index, index)]), 2)
        used = builder.select(builder.icmp_signed("==", tasks, I64(1)), I64(1), shares)
        fields = Work(plan.entry, used, step, tasks, memory, runtime, team_size)
        for place, value in enumerate(fields):
            builder.store(value, at(builder, work, place))
        builder.call(launch, [work])
        flag = builder.load(at(builder, copy, OUT_OF_RANGE))
        with builder.if_then(builder.icmp_signed("!=", flag, I64(0)), likely=False):
            builder.store(step, at(builder, copy, OUT_OF_RANGE))
            builder.ret(memory)
    call(builder, plan.free, ir.VoidType(), memory)
    builder.ret(I64(DONE))
    return module
