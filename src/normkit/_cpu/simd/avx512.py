"""Emits the float32 instructions of AVX-512 that LLVM does not find by itself."""

import functools
import operator

from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.simd import instructions
from normkit._cpu.simd.vector import BFLOAT16, F32, I32, Vector

_LANES = 16
_EVERY_LANE = ir.IntType(_LANES)(-1)
_UNDEFINED = ir.Constant(ir.VectorType(F32, _LANES), ir.Undefined)
_CURRENT_ROUNDING = I32(4)
_SUBNORMAL_CLASS = I32(1 << 5)


def serves(x: Vector) -> bool:
    return target.HAS_AVX512 and x.element == F32


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> Vector:
    return Vector(builder, instructions.call(builder, f"llvm.x86.{name}", result, *operands))


def _by_register(name: str, vectors: list[Vector], *rest: ir.Value) -> Vector:
    first, count = vectors[0], max(vectors[0].lanes // _LANES, 1)
    filled = [lane % first.lanes for lane in range(count * _LANES)]
    registers = zip(*(vector.pick(filled).unstack(count) for vector in vectors), strict=True)
    results = [
        _call(first.builder, name, _UNDEFINED.type, *(v.value for v in each), *rest)
        for each in registers
    ]
    return Vector.stack(results).pick(list(range(first.lanes)))


def fraction(x: Vector) -> Vector:
    """Returns x less the nearest integer, and zero for an infinity."""
    rest = I32(8), _UNDEFINED, _EVERY_LANE, _CURRENT_ROUNDING
    return _by_register("avx512.mask.reduce.ps.512", [x], *rest)


def scaled(x: Vector, exponent: Vector) -> Vector:
    """Returns x * 2 ** floor(exponent), with overflow and underflow."""
    rest = _UNDEFINED, _EVERY_LANE, _CURRENT_ROUNDING
    return _by_register("avx512.mask.scalef.ps.512", [x, exponent], *rest)


def estimated_rsqrt(x: Vector) -> Vector:
    """Estimates 1 / sqrt(x) to 14 bits, in a tenth of the time of a root."""
    return _by_register("avx512.rsqrt14.ps.512", [x], _UNDEFINED, _EVERY_LANE)


def has_subnormal(x: Vector) -> ir.Value:
    """Returns whether any lane is subnormal. x must fill whole registers."""
    builder, mask = x.builder, ir.VectorType(ir.IntType(1), _LANES)
    found = [
        _call(builder, "avx512.fpclass.ps.512", mask, register.value, _SUBNORMAL_CLASS)
        for register in x.unstack(x.lanes // _LANES)
    ]
    either = functools.reduce(operator.or_, found).value
    return instructions.is_nonzero(builder, builder.bitcast(either, _EVERY_LANE.type))


def to_bfloat16(x: Vector) -> Vector:
    """Rounds whole registers to nearest with ties to even, but takes subnormals for zero."""
    name, lanes = ("cvtneps2bf16", _LANES) if x.lanes == _LANES else ("cvtne2ps2bf16", 2 * _LANES)
    result, parts = ir.VectorType(BFLOAT16, lanes), []
    for part in x.unstack(x.lanes // lanes):
        high_first = [register.value for register in part.unstack(lanes // _LANES)[::-1]]
        rounded = _call(x.builder, f"avx512bf16.{name}.512", result, *high_first)
        parts.append(rounded.cast("bitcast", ir.IntType(16)))
    return Vector.stack(parts)
