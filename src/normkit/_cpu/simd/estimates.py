"""Computes a power of float32 values from x86's estimate of an inverse square root.

The estimate has 11 bits with AVX2 and 14 with AVX-512. It costs as much as a product, where an
exact root costs nine times that.
"""

from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.simd import avx512, instructions
from normkit._cpu.simd.vector import F32, Vector

_AVX2_LANES = 8


def serve(x: Vector) -> bool:
    """Older x86 processors lack the fused multiply-add that keeps the correction accurate."""
    return target.VECTOR_BITS >= 256 and x.element == F32


def _rsqrt(x: Vector) -> Vector:
    if avx512.serves(x):
        return avx512.estimated_rsqrt(x)
    count, kind = max(x.lanes // _AVX2_LANES, 1), ir.VectorType(F32, _AVX2_LANES)
    filled = x.pick([lane % x.lanes for lane in range(count * _AVX2_LANES)])
    results = [
        x.wrap(instructions.call(x.builder, "llvm.x86.avx.rsqrt.ps.256", kind, register.value))
        for register in filled.unstack(count)
    ]
    return Vector.stack(results).pick(list(range(x.lanes)))


def inverse_three_quarters(base: Vector) -> Vector:
    """Returns base^−3/4, for a base that is positive and normal, or NaN.

    With q near base^−1/4 and e = 1 − base · q⁴, the result is q³ (1 − e)^−3/4. Since |e| is under
    2^−8, the series may end at e².
    """
    root = _rsqrt(base)
    q = root * _rsqrt(root)
    cube = q * q * q
    e = 1 - (base * q) * cube
    return cube + cube * (e * (3 / 4 + e * (21 / 32)))
