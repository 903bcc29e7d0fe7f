"""Wraps a kernel's control code in the C function that each thread runs."""

from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from normkit._cpu.control.job_types import JobType
from normkit._cpu.control.threads import ENTRY
from normkit._cpu.control.translation import Library, register_declared, translate
from normkit._cpu.layout import Field
from normkit._cpu.run import Kernel
from normkit._cpu.simd.frame import RAISES, SYMBOL, loop
from normkit._cpu.simd.vector import I64
from normkit._cpu.steps import APPLY


@global_compiler_lock
def translate_kernel(kernel: Kernel, fields: Mapping[str, Field]) -> llvm.ModuleRef:
    """Generates an `ENTRY` function, which runs the control code on each task of one share."""
    register_declared()
    job_type = JobType(fields, f"{kernel.name}{hash(tuple(fields.items()))}")
    translated: Any = translate(kernel.control.implementation, (job_type, types.int64, types.int64))
    context = translated.target_context
    library = Library(context.codegen(), SYMBOL)
    module = library.create_ir_module(SYMBOL)
    function = ir.Function(module, ENTRY, SYMBOL)
    builder = ir.IRBuilder(function.append_basic_block())
    thread, threads, step, tasks, arguments = function.args
    first, end = (
        builder.udiv(builder.mul(tasks, index), threads)
        for index in (thread, builder.add(thread, I64(1)))
    )
    job = cgutils.make_anonymous_struct(builder, [arguments, thread, first, end])
    with loop(builder, first, end) as task:
        # The blocks that the reduction read last are still in cache, so apply those first.
        mirrored = builder.sub(builder.add(first, end), builder.add(task, I64(1)))
        task = builder.select(builder.icmp_signed("==", step, I64(APPLY)), mirrored, task)
        status, _ = context.call_internal_no_propagate(
            builder, translated.fndesc, translated.signature, [job, step, task]
        )
        with builder.if_then(status.is_error):
            builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), RAISES), [])
    builder.ret_void()
    library.add_ir_module(module)
    library.add_linking_library(translated.library)
    library.finalize()
    return library._final_module  # type: ignore[attr-defined]
