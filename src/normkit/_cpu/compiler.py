"""Builds a variant from units that many variants share, and loads their machine code.

A kernel's control code knows neither the dtypes nor the layout nor the fusion, so Numba translates
it once. Each sweep is emitted as LLVM IR, and control code calls it through a pointer. The driver
shares out the tasks, and is the same for all kernels.
"""

import functools
import gc
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from normkit._cpu import cache, target
from normkit._cpu.control import comparing, driver
from normkit._cpu.layout import Field, Variant
from normkit._cpu.run import Kernel
from normkit._cpu.simd.frame import RAISES, SYMBOL

_NOTICE_AFTER = 2.0  # After these seconds of compiling, the user is told why.
# llvmlite's memory manager ends the process if it has reserved too little: it leaves out each
# section's padding and a table of imports. Widely aligned sections make it reserve more.
_SLACK = "@constants = constant i8 1, align 512\n@data = global i8 1, align 512"
_log = logging.getLogger("normkit")
# An engine owns the memory of its code.
_engines: dict[str, llvm.ExecutionEngine] = {}
waited = 0.0
"""This process has spent these seconds on kernels that were not in the cache."""

# A child must not inherit a compilation halfway through, with its locks held for good.
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


class Unit(NamedTuple):
    """A unit is one function, and one object file in the cache."""

    name: str
    emit: Callable[[], llvm.ModuleRef]
    needs_vectorizing: bool  # Sweeps are vector code already.


def _unit(
    label: str, key: object, emit: Callable[[], llvm.ModuleRef], needs_vectorizing: bool = False
) -> Unit:
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    return Unit(f"{label}-{digest}", emit, needs_vectorizing)


def _parsed(define: Callable[[], ir.Module]) -> llvm.ModuleRef:
    return llvm.parse_assembly(str(define()))


def _translate(kernel: Kernel, fields: Mapping[str, Field]) -> llvm.ModuleRef:
    from normkit._cpu.control import entry  # Numba takes 70 MiB, and a warm cache needs none of it.

    return entry.translate_kernel(kernel, fields)


DRIVER = _unit("driver", (), functools.partial(_parsed, driver.define))
COMPARING = _unit("comparing", (), functools.partial(_parsed, comparing.define))


def units(variant: Variant) -> list[Unit | None]:
    """Returns the driver, the control code, and each sweep, or None for a sweep that is idle."""
    kernel, fields = variant.kernel, variant.fields()
    translate = functools.partial(_translate, kernel, fields.for_control)
    found: list[Unit | None] = [
        DRIVER,
        _unit(kernel.name, fields.for_control, translate, needs_vectorizing=True),
    ]
    for sweep in kernel.sweeps:
        key, define = sweep.prepare(variant, fields.for_sweeps)
        label = f"{kernel.name}.{sweep.name.strip('_')}"
        emit = functools.partial(_parsed, define)
        found.append(None if key is None else _unit(label, key, emit))
    return found


@functools.cache
def addresses(variant: Variant) -> list[int]:
    """Loads the variant's units and returns their addresses. An idle sweep has the address 0."""
    with _compiling:
        return [_load(unit) if unit else 0 for unit in units(variant)]


def address_of(unit: Unit) -> int:
    with _compiling:
        return _load(unit)


def _load(unit: Unit) -> int:
    if unit.name not in _engines:
        code = cache.read(unit.name) or _wait_for(unit)
        # llvmlite's memory manager keeps constants near the code, for LLVM's small code model.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine(), use_lmm=True)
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
    return cache.fill(unit.name, lambda: target.machine().emit_object(optimized(unit)))


def optimized(unit: Unit) -> llvm.ModuleRef:
    module, processor = unit.emit(), target.machine()
    module.triple, module.data_layout = target.TRIPLE, str(processor.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The sweeps unroll and interleave their own loops.
    options.loop_unrolling = options.loop_interleaving = False
    options.loop_vectorization = unit.needs_vectorizing
    passes = llvm.create_pass_builder(processor, options)
    passes.getModulePassManager().run(module, passes)
    # A later process loads this code without Numba's runtime, which exceptions need.
    assert all(f.name != RAISES for f in module.functions), f"{unit.name} can raise"
    module.link_in(llvm.parse_assembly(_SLACK))
    return module
