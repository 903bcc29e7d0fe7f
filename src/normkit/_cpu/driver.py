"""The C function that Python calls: it makes a workspace and runs a kernel's launches.

`int run(int64 *arguments, int64 *schedule)` returns 0 if it cannot allocate. Each trip from Python
into a kernel costs about as much as a small kernel, so there is only this one.
"""

import struct
from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from normkit._cpu.simd.job import PRIVATE_STRIDE, WORKSPACE
from normkit._cpu.simd.operands import loop
from normkit._cpu.simd.vector import I32, I64
from normkit._cpu.target import CACHE_LINE

NAME = "normkit_run"
# The caller puts the number of threads in this word, and kernels get a copy with the workspace.
_THREADS = WORKSPACE

_ARGUMENT_BYTES, _SHARED_BYTES, _PARALLEL_FOR, _COUNT, _LAUNCHES = range(5)
_WORDS, _BYTES = I64.as_pointer(), cgutils.voidptr_t


def schedule(
    argument_bytes: int, shared_bytes: int, parallel_for: int, launches: Sequence[tuple[int, int]]
) -> bytes:
    words = argument_bytes, shared_bytes, parallel_for, len(launches), *sum(launches, ())
    return struct.pack(f"{len(words)}q", *words)


def define(module: ir.Module, entry: ir.Function) -> None:
    """`entry(&thread, &(threads, threads, step, tasks), strides, arguments)` does one share."""
    run = ir.Function(module, ir.FunctionType(I32, [_WORDS, _WORDS]), NAME)
    builder = ir.IRBuilder(run.append_basic_block())
    arguments, plan = run.args

    def word(words: ir.Value, index: int) -> ir.Value:
        return builder.load(builder.gep(words, [I64(index)]))

    def on_stack(*values: ir.Value) -> ir.Value:
        packed = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, values))
        return builder.bitcast(packed, _WORDS)

    threads, head = word(arguments, _THREADS), word(plan, _ARGUMENT_BYTES)
    tables = builder.add(
        word(plan, _SHARED_BYTES), builder.mul(threads, word(arguments, PRIVATE_STRIDE))
    )
    malloc = ir.Function(module, ir.FunctionType(_BYTES, [I64]), "malloc")
    memory = builder.call(malloc, [builder.add(builder.add(head, tables), I64(CACHE_LINE))])
    with builder.if_then(cgutils.is_null(builder, memory), likely=False):
        builder.ret(I32(0))
    cgutils.raw_memcpy(builder, memory, builder.bitcast(arguments, _BYTES), head, 1)
    copy = builder.bitcast(memory, _WORDS)
    end = builder.add(builder.ptrtoint(memory, I64), builder.add(head, I64(CACHE_LINE - 1)))
    builder.store(builder.and_(end, I64(-CACHE_LINE)), builder.gep(copy, [I64(WORKSPACE)]))

    loop_type = ir.FunctionType(ir.VoidType(), [entry.type, *[_WORDS] * 4, I64, I64, I32])
    parallel_for = builder.inttoptr(word(plan, _PARALLEL_FOR), loop_type.as_pointer())
    with loop(builder, I64(0), word(plan, _COUNT)) as index:
        pair = builder.gep(plan, [builder.add(index, index)])
        step, tasks = word(pair, _LAUNCHES), word(pair, _LAUNCHES + 1)
        used = builder.select(builder.icmp_signed("==", tasks, I64(1)), I64(1), threads)
        # A loop over one "array" at address 0 with stride 1 hands each thread its index.
        share = [on_stack(I64(0)), on_stack(used, used, step, tasks), on_stack(I64(1)), copy]
        with builder.if_else(builder.icmp_signed("==", used, I64(1))) as (alone, together):
            with alone:
                builder.call(entry, share)
            with together:
                builder.call(
                    parallel_for, [entry, *share, I64(3), I64(1), builder.trunc(used, I32)]
                )
    builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), [_BYTES]), "free"), [memory])
    builder.ret(I32(1))
