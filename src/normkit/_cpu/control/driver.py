"""The C function that Python calls: it makes a workspace and runs a kernel's launches.

`int run(int64 *arguments, int64 *plan)` returns 0 if it cannot allocate. Each trip from Python
into a kernel costs about as much as a small kernel, so there is only this one.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from normkit._cpu.layout import PRIVATE_BYTES, WORKSPACE
from normkit._cpu.simd.frame import SYMBOL, WORDS, loop
from normkit._cpu.simd.vector import I32, I64
from normkit._cpu.target import CACHE_LINE

# The caller puts the number of threads in this word, and kernels get a copy with the workspace.
_THREADS = WORKSPACE
_BYTES = cgutils.voidptr_t
_ENTRY = ir.FunctionType(ir.VoidType(), [WORDS] * 4)


class Plan(NamedTuple):
    """The words before the launches. The last five are functions' addresses."""

    argument_bytes: int
    shared_bytes: int
    launches: int
    entry: int
    parallel_for: int
    team: int  # if not 0, it takes the place of `parallel_for`
    malloc: int
    free: int

    def pack(self, launches: Sequence[tuple[int, int]]) -> bytes:
        words = *self, *sum(launches, ())
        return struct.pack(f"{len(words)}q", *words)


def _define_member(module: ir.Module) -> ir.Function:
    """Each thread of a team takes shares until none is left, so a smaller team does them all."""
    member = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORDS]), "member")
    member.linkage = "internal"
    builder = ir.IRBuilder(member.append_basic_block())
    (taken,) = member.args  # the first of these words
    shares, entry, *arguments = (builder.load(builder.gep(taken, [I64(i)])) for i in range(1, 6))
    position = builder.alloca(I64)
    with loop(builder, I64(0), shares):
        index = builder.atomic_rmw("add", taken, I64(1), "monotonic")
        with builder.if_then(builder.icmp_signed(">=", index, shares)):
            builder.ret_void()
        builder.store(index, position)
        pointers = [builder.inttoptr(argument, WORDS) for argument in arguments]
        builder.call(builder.inttoptr(entry, _ENTRY.as_pointer()), [position, *pointers])
    builder.ret_void()
    return member


def define() -> ir.Module:
    """`entry(&thread, &(threads, threads, step, tasks), strides, arguments)` does one share."""
    module = ir.Module()
    run = ir.Function(module, ir.FunctionType(I32, [WORDS, WORDS]), SYMBOL)
    builder = ir.IRBuilder(run.append_basic_block())
    arguments, plan = run.args

    def word(words: ir.Value, index: int) -> ir.Value:
        return builder.load(builder.gep(words, [I64(index)]))

    def on_stack(*values: ir.Value) -> ir.Value:
        packed = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, values))
        return builder.bitcast(packed, WORDS)

    def function(address: ir.Value, result: ir.Type, *parameters: ir.Type) -> ir.Value:
        return builder.inttoptr(address, ir.FunctionType(result, parameters).as_pointer())

    own, void = Plan(*(word(plan, index) for index in range(len(Plan._fields)))), ir.VoidType()
    threads, head = word(arguments, _THREADS), own.argument_bytes
    tables = builder.add(own.shared_bytes, builder.mul(threads, word(arguments, PRIVATE_BYTES)))
    malloc = function(own.malloc, _BYTES, I64)
    memory = builder.call(malloc, [builder.add(builder.add(head, tables), I64(CACHE_LINE))])
    with builder.if_then(cgutils.is_null(builder, memory), likely=False):
        builder.ret(I32(0))
    cgutils.raw_memcpy(builder, memory, builder.bitcast(arguments, _BYTES), head, 1)
    copy = builder.bitcast(memory, WORDS)
    end = builder.add(builder.ptrtoint(memory, I64), builder.add(head, I64(CACHE_LINE - 1)))
    builder.store(builder.and_(end, I64(-CACHE_LINE)), builder.gep(copy, [I64(WORKSPACE)]))

    entry, member = builder.inttoptr(own.entry, _ENTRY.as_pointer()), _define_member(module)
    team = function(own.team, void, member.type, WORDS, I32, I32)
    parallel_for = function(own.parallel_for, void, entry.type, *[WORDS] * 4, I64, I64, I32)
    with loop(builder, I64(0), own.launches) as index:
        pair = builder.gep(plan, [builder.add(index, index)])
        step, tasks = word(pair, len(own)), word(pair, len(own) + 1)
        used = builder.select(builder.icmp_signed("==", tasks, I64(1)), I64(1), threads)
        # A loop over one "array" at address 0 with stride 1 hands each thread its index.
        share = [on_stack(I64(0)), on_stack(used, used, step, tasks), on_stack(I64(1)), copy]
        with builder.if_else(builder.icmp_signed("==", used, I64(1))) as (alone, together):
            with alone:
                builder.call(entry, share)
            with together:
                count = builder.trunc(used, I32)
                with builder.if_else(cgutils.is_null(builder, own.team)) as (in_numba, in_team):
                    with in_numba:
                        builder.call(parallel_for, [entry, *share, I64(3), I64(1), count])
                    with in_team:
                        rest = [builder.ptrtoint(pointer, I64) for pointer in share[1:]]
                        work = on_stack(I64(0), used, own.entry, *rest)
                        builder.call(team, [member, work, count, I32(0)])
    builder.call(function(own.free, void, _BYTES), [memory])
    builder.ret(I32(1))
    return module
