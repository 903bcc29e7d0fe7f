"""Compiles one variant of a kernel, and keeps its machine code on disk.

Numba's own cache misses changes in a helper's file and has no lock between processes. This one
holds an object file per variant, in a folder named by everything that the code depends on.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from filelock import FileLock
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from normkit._cpu import driver, target
from normkit._cpu.kernels.blocks import APPLY
from normkit._cpu.simd.inlining import Library, translate
from normkit._cpu.simd.job import Field, JobType

_ENTRY, _RAISES = "normkit_entry", "normkit_raises"
_DIGEST_BYTES = hashlib.sha256().digest_size
# An engine owns the memory of its code.
_engines: list[llvm.ExecutionEngine] = []


# A child must not inherit a compilation halfway through, with its locks held for good.
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


@functools.cache
def cache_folder() -> Path:
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    toolchain = numba.__version__, llvmlite.__version__, target.TRIPLE, target.CPU, target.FEATURES
    digest.update(repr(toolchain).encode())
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("NORMKIT_CACHE_DIR") or Path(caches, "normkit")
    return Path(root) / digest.hexdigest()[:16]


@functools.cache
def entry_address(kernel: Any, fields: tuple[Field, ...]) -> int:
    """The address of the driver that runs `kernel(job, step, task)`."""
    with _compiling:
        return _load(kernel, fields)


def _load(kernel: Any, fields: tuple[Field, ...]) -> int:
    variant = hashlib.sha256(repr(fields).encode()).hexdigest()[:16]
    name = f"{kernel.__wrapped__.__module__.rpartition('.')[2]}-{kernel.__name__}-{variant}"
    build = functools.cache(lambda: _machine().emit_object(lower(kernel, JobType(fields, name))))
    try:
        code = _cached(cache_folder() / f"{name}.o", build)
    except OSError:  # No writable cache: a slower start, and the same results.
        code = build()
    # llvmlite's memory manager keeps code and constants together, as the small code model needs.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address(driver.NAME))


def _cached(path: Path, build: Callable[[], bytes]) -> bytes:
    with FileLock(path.with_suffix(".lock")):
        stored = path.read_bytes() if path.exists() else b""
        code = stored[_DIGEST_BYTES:]
        # Loading a truncated object file would end the process.
        if stored[:_DIGEST_BYTES] != hashlib.sha256(code).digest():
            code = build()
            path.write_bytes(hashlib.sha256(code).digest() + code)
        return code


@global_compiler_lock
def lower(kernel: Any, job_type: JobType) -> llvm.ModuleRef:
    """The kernel as optimized LLVM IR."""

    @intrinsic
    def make_job(typing_context: Any, arguments: Any, thread: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return cgutils.make_anonymous_struct(builder, values)

        return job_type(arguments, thread), codegen

    # The signature is that of a ufunc's inner loop, which is what Numba's thread pool calls.
    def entry(position: Any, launch: Any, strides: Any, arguments: Any) -> None:
        thread, threads, step, tasks = position[0], launch[1], launch[2], launch[3]
        job: Any = make_job(arguments, thread)  # type: ignore[call-arg]
        first, end = tasks * thread // threads, tasks * (thread + 1) // threads
        for task in range(first, end):
            # The blocks that the reduction read last are still in cache, so apply those first.
            kernel(job, step, first + end - 1 - task if step == APPLY else task)

    module = _with_c_convention(translate(entry, (types.CPointer(types.int64),) * 4))
    module.triple, module.data_layout = target.TRIPLE, str(_machine().target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_interleaving = False  # The sweeps do their own.
    passes = llvm.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)
    # A later process loads this code without Numba's runtime, which exceptions need.
    assert all(f.name != _RAISES for f in module.functions), f"{job_type} can raise an exception"
    return module


def _with_c_convention(translated: Any) -> llvm.ModuleRef:
    context, signature = translated.target_context, translated.signature
    library = Library(context.codegen(), _ENTRY)
    module = library.create_ir_module(_ENTRY)
    c_signature = ir.FunctionType(ir.VoidType(), map(context.get_value_type, signature.args))
    entry = ir.Function(module, c_signature, _ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    status, _ = context.call_internal_no_propagate(
        builder, translated.fndesc, signature, entry.args
    )
    with builder.if_then(status.is_error):
        builder.call(ir.Function(module, ir.FunctionType(ir.VoidType(), []), _RAISES), [])
    builder.ret_void()
    entry.attributes.add("noinline")
    driver.define(module, entry)
    library.add_ir_module(module)
    library.add_linking_library(translated.library)
    library.finalize()
    return library._final_module  # type: ignore[attr-defined]


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # In the JIT's own code model, every constant costs a register or a 64-bit address load.
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU, target.FEATURES, opt=3, reloc="pic", codemodel="small", jit=True
    )
