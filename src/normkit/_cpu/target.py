"""The processor that kernels are compiled for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES change it."""

import llvmlite.binding as llvm
from numba.core import config
from numba.core.codegen import get_host_cpu_features

TRIPLE: str = llvm.get_process_triple()
CPU: str = config.CPU_NAME or llvm.get_host_cpu_name()  # type: ignore[attr-defined]
FEATURES: str = config.CPU_FEATURES  # type: ignore[attr-defined]
if FEATURES is None:
    FEATURES = get_host_cpu_features()

_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
_is_x86 = TRIPLE.startswith("x86")

CACHE_LINE = 64
VECTOR_BITS = 512 if "avx512f" in _enabled else 256 if "avx2" in _enabled else 128
INSTRUCTION_SET = {512: "AVX-512", 256: "AVX2", 128: "SSE2" if _is_x86 else "NEON"}[VECTOR_BITS]
CONVERTS_FLOAT16 = "f16c" in _enabled or not _is_x86
HAS_AVX512 = {"avx512f", "avx512dq", "avx512bw"} <= _enabled
CONVERTS_BFLOAT16 = HAS_AVX512 and "avx512bf16" in _enabled
HAS_BFLOAT16 = any("bf16" in feature for feature in _enabled)
