"""Float32 instructions of AVX-512 that LLVM does not find by itself. Any lane count works."""

from llvmlite import ir
from numba.core import cgutils

from normkit._cpu import target
from normkit._cpu.simd.vector import F32, I32, Vector

_LANES = 16
_EVERY_LANE = ir.IntType(_LANES)(-1)
_UNDEFINED = ir.Constant(ir.VectorType(F32, _LANES), ir.Undefined)
_CURRENT_ROUNDING = I32(4)


def serves(x: Vector) -> bool:
    return target.HAS_AVX512 and x.element == F32


def _by_register(name: str, vectors: list[Vector], *rest: ir.Value) -> Vector:
    first, count = vectors[0], max(vectors[0].lanes // _LANES, 1)
    kinds = [_UNDEFINED.type] * len(vectors) + [value.type for value in rest]
    signature = ir.FunctionType(_UNDEFINED.type, kinds)
    function = cgutils.get_or_insert_function(first.builder.module, signature, f"llvm.x86.{name}")
    filled = [lane % first.lanes for lane in range(count * _LANES)]
    registers = zip(*(vector.pick(filled).unstack(count) for vector in vectors), strict=True)
    results = [
        first.builder.call(function, [*(v.value for v in each), *rest]) for each in registers
    ]
    return Vector.stack([*map(first.wrap, results)]).pick(list(range(first.lanes)))


def fraction(x: Vector) -> Vector:
    """x less the nearest integer, and zero for an infinity."""
    rest = I32(8), _UNDEFINED, _EVERY_LANE, _CURRENT_ROUNDING
    return _by_register("avx512.mask.reduce.ps.512", [x], *rest)


def scaled(x: Vector, exponent: Vector) -> Vector:
    """x * 2 ** floor(exponent), with overflow and underflow."""
    rest = _UNDEFINED, _EVERY_LANE, _CURRENT_ROUNDING
    return _by_register("avx512.mask.scalef.ps.512", [x, exponent], *rest)
