"""Describes the processor that kernels are compiled for.

NUMBA_CPU_NAME and NUMBA_CPU_FEATURES change it.
"""

import os

import llvmlite.binding as llvm

_system = llvm.get_process_triple()
IS_WINDOWS = "windows" in _system
# Windows' own object format is COFF, whose relocations overflow in LLVM's loader.
TRIPLE: str = f"{_system}-elf" if IS_WINDOWS else _system
# In the large model, every constant costs a register or a load of its address. But the loader makes
# no stubs in Apple's objects, so that a short call there cannot reach the C library.
CODE_MODEL = "large" if "apple" in _system else "small"

CPU: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
_is_baseline = os.environ.get("NUMBA_CPU_NAME") == "generic"
_detected = "" if _is_baseline else llvm.get_host_cpu_features().flatten()
FEATURES: str = os.environ.get("NUMBA_CPU_FEATURES", _detected)

_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
IS_X86 = TRIPLE.startswith("x86")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

CACHE_LINE = 64
VECTOR_BITS = 512 if "avx512f" in _enabled else 256 if "avx2" in _enabled else 128
INSTRUCTION_SET = {512: "AVX-512", 256: "AVX2", 128: "SSE2" if IS_X86 else "NEON"}[VECTOR_BITS]
CONVERTS_FLOAT16 = "f16c" in _enabled or not IS_X86
HAS_AVX512 = {"avx512f", "avx512dq", "avx512bw"} <= _enabled
CONVERTS_BFLOAT16 = HAS_AVX512 and "avx512bf16" in _enabled
HAS_BFLOAT16 = any("bf16" in feature for feature in _enabled)
PREFETCHES_STREAMS = CPU == "znver5"
"""This processor follows a long stream best by itself. Asking for its lines costs up to a tenth."""


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        CPU, FEATURES, opt=3, reloc="pic", codemodel=CODE_MODEL, jit=True
    )
