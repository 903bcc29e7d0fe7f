"""Builds a variant from units that many variants share, and loads their machine code.

A kernel's control code knows neither the dtypes nor the layout nor the chain, so Numba translates
it once. Each sweep is emitted as LLVM IR, and control code calls it through a pointer.
"""

import functools
import gc
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from normkit._cpu import cache, target
from normkit._cpu.control import driver, entry
from normkit._cpu.layout import Variant
from normkit._cpu.simd.frame import SYMBOL

_NOTICE_AFTER = 2.0
# llvmlite's memory manager ends the process if it has reserved too little: it leaves out each
# section's padding and a table of imports. Widely aligned sections make it reserve more.
_SLACK = "@constants = constant i8 1, align 512\n@data = global i8 1, align 512"
_log = logging.getLogger("normkit")
# An engine owns the memory of its code.
_engines: dict[str, llvm.ExecutionEngine] = {}
waited = 0.0
"""The seconds that this process has spent on kernels that were not in the cache."""

# A child must not inherit a compilation halfway through, with its locks held for good.
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class Unit(NamedTuple):
    """One function, and one file in the cache."""

    name: str
    emit: Callable[[], llvm.ModuleRef]
    passes: str  # "loops" to vectorize, or "clean-up" for code that is vectors already


def _unit(label: str, key: Any, emit: Callable[[], llvm.ModuleRef], passes: str) -> Unit:
    return Unit(f"{label}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}", emit, passes)


def units(variant: Variant) -> list[Unit | None]:
    """The driver, the control code, and each sweep, or None for one that has nothing to do."""
    kernel, (seen, fields) = variant.kernel, variant.fields()
    found: list[Unit | None] = [
        _unit("driver", (), lambda: llvm.parse_assembly(str(driver.define())), "clean-up"),
        _unit(kernel.name, seen, functools.partial(entry.translate_kernel, kernel, seen), "loops"),
    ]
    for sweep in kernel.sweeps:
        key, define = sweep.prepare(variant, fields)
        emit = functools.partial(lambda define: llvm.parse_assembly(str(define())), define)
        found.append(key and _unit(f"{kernel.name}.{sweep.name.strip('_')}", key, emit, "clean-up"))
    return found


@functools.cache
def addresses(variant: Variant) -> list[int]:
    """Of the variant's units, with 0 for None."""
    with _compiling:
        return [_load(unit) if unit else 0 for unit in units(variant)]


def _load(unit: Unit) -> int:
    if unit.name not in _engines:
        code = cache.read(unit.name) or _wait_for(unit)
        # llvmlite's memory manager keeps code and constants together, as the small model needs.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(), use_lmm=True)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines[unit.name] = engine
    return int(_engines[unit.name].get_function_address(SYMBOL))


def _wait_for(unit: Unit) -> bytes:
    global waited
    before, start = waited, time.monotonic()
    collects = gc.isenabled()
    gc.disable()  # Translating would start full collections, which walk all of a framework.
    try:
        code = store(unit)
    finally:
        if collects:
            gc.enable()
    waited += time.monotonic() - start
    if before <= _NOTICE_AFTER < waited:
        _log.warning(
            "normkit is compiling kernels for this processor. That happens once: they are kept in "
            "%s. `normkit warm` builds them ahead of time.",
            cache.folder(),
        )
    return code


def store(unit: Unit) -> bytes:
    return cache.fill(unit.name, lambda: machine().emit_object(optimized(unit)))


def optimized(unit: Unit) -> llvm.ModuleRef:
    module, processor = unit.emit(), machine()
    module.triple, module.data_layout = target.TRIPLE, str(processor.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_interleaving = False  # The sweeps do their own.
    options.loop_vectorization = unit.passes == "loops"
    passes = llvm.create_pass_builder(processor, options)
    passes.getModulePassManager().run(module, passes)
    # A later process loads this code without Numba's runtime, which exceptions need.
    assert all(f.name != entry.RAISES for f in module.functions), f"{unit.name} can raise"
    module.link_in(llvm.parse_assembly(_SLACK))
    return module


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # In the JIT's own code model, every constant costs a register or a 64-bit address load.
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU, target.FEATURES, opt=3, reloc="pic", codemodel="small", jit=True
    )
