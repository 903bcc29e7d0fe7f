"""Loads and stores. 16-bit floats travel as integers, widen in registers and round once."""

from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.simd.vector import F32, F64, I32, Vector, where

I16 = ir.IntType(16)
ABSENT = "absent"
STORED_AS = {"float64": F64, "float32": F32, "float16": I16, "bfloat16": I16, ABSENT: I16}

_FLOAT16_REBIAS = (127 - 15) << 23


def load(builder: ir.IRBuilder, address: ir.Value, dtype: str, lanes: int) -> Vector:
    """Read `lanes` values as float32, or as float64 if that is what they are."""
    if lanes == 1:  # LLVM would not vectorize a loop over vectors of one.
        return _widen(Vector.broadcast(builder, builder.load(address, align=1), 1), dtype)
    vector_type = ir.VectorType(STORED_AS[dtype], lanes)
    stored = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1)
    return _widen(Vector(builder, stored), dtype)


def store(address: ir.Value, dtype: str, vector: Vector) -> None:
    builder, value = vector.builder, _narrow(vector, dtype).value
    if vector.lanes == 1:
        value = builder.extract_element(value, I32(0))
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def rounded(vector: Vector, dtype: str) -> Vector:
    """What a store and a load would leave."""
    return _widen(_narrow(vector, dtype), dtype).to_float(vector.element)


def _widen(vector: Vector, dtype: str) -> Vector:
    if dtype == "bfloat16":
        return (vector.cast("zext", I32) << 16).from_bits()
    return _widen_float16(vector) if dtype == "float16" else vector


def _narrow(vector: Vector, dtype: str) -> Vector:
    vector = vector.to_float(F64 if dtype == "float64" else F32)
    if dtype == "bfloat16":
        return _round_to_bfloat16(vector)
    return _round_to_float16(vector) if dtype == "float16" else vector


def _round_off(bits: Vector, dropped: int) -> Vector:
    """Shift right, to nearest with ties to even."""
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def _round_to_bfloat16(vector: Vector) -> Vector:
    bits = vector.bits()
    # Rounding could carry a NaN's payload into its sign.
    increment = where(vector.is_nan(), 0, ((bits >> 16) & 1) + 0x7FFF)
    return ((bits + increment) >> 16).cast("trunc", I16)


def _widen_float16(stored: Vector) -> Vector:
    if target.CONVERTS_FLOAT16:
        return stored.cast("bitcast", ir.HalfType()).cast("fpext", F32)
    bits = stored.cast("zext", I32)
    magnitude = (bits & 0x7FFF) << 13
    finite = (magnitude.from_bits() * 2.0**112).bits()
    widened = where(magnitude >= 0x7C00 << 13, magnitude | 0x7F800000, finite)
    return (widened | (bits & 0x8000) << 16).from_bits()


def _round_to_float16(vector: Vector) -> Vector:
    if target.CONVERTS_FLOAT16:
        return vector.to_float(ir.HalfType()).cast("bitcast", I16)
    magnitude = abs(vector)
    normal = _round_off(magnitude.bits() - _FLOAT16_REBIAS, 13)
    # Next to 0.5, float32 has the spacing of float16's subnormals, so the addition rounds.
    subnormal = (magnitude + 0.5).bits() - vector.like(0.5).bits()
    rounded = where(magnitude < 2.0**-14, subnormal, normal)
    rounded = where(vector.is_nan(), 0x7E00, where(magnitude >= 65536.0, 0x7C00, rounded))
    return (rounded | (vector.bits() >> 16) & 0x8000).cast("trunc", I16)
