"""Emits loads and stores. 16-bit floats travel as integers, widen in registers and round once."""

from collections.abc import Sequence

from llvmlite import ir

from normkit._core.slots import INTEGER_DTYPES, ITEM_BYTES, WIDE_DTYPES
from normkit._cpu import target
from normkit._cpu.simd import avx512, neon
from normkit._cpu.simd.vector import F32, F64, I32, Vector, unless, where

I16 = ir.IntType(16)
STORED_AS = {"float64": F64, "float32": F32, "float16": I16, "bfloat16": I16}
STORED_AS |= {name: ir.IntType(8 * ITEM_BYTES[name]) for name in INTEGER_DTYPES}

_FLOAT16_REBIAS = (127 - 15) << 23


def load(builder: ir.IRBuilder, addresses: Sequence[ir.Value], dtype: str, lanes: int) -> Vector:
    """Reads `lanes` values at each address, as float32 if that holds them and else as float64."""
    return _widen(_stored(builder, addresses, dtype, lanes), dtype)


def _stored(builder: ir.IRBuilder, addresses: Sequence[ir.Value], dtype: str, lanes: int) -> Vector:
    pointer = ir.VectorType(STORED_AS[dtype], lanes).as_pointer()
    parts = [builder.load(builder.bitcast(address, pointer), align=1) for address in addresses]
    return Vector.stack([Vector(builder, part) for part in parts])


def store(
    addresses: Sequence[ir.Value], dtype: str, vector: Vector, keep: Vector | None = None
) -> None:
    """Writes an equal share of the lanes at each address.

    Where `keep` is true, memory stays as it is.
    """
    builder, stored = vector.builder, _narrow(vector, dtype)
    if keep is not None:
        stored = where(
            keep, _stored(builder, addresses, dtype, vector.lanes // len(addresses)), stored
        )
    for address, part in zip(addresses, stored.unstack(len(addresses)), strict=True):
        value = builder.extract_element(part.value, I32(0)) if part.lanes == 1 else part.value
        builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def rounded(vector: Vector, dtype: str) -> Vector:
    """Returns what a store in this dtype and a load would leave."""
    return _widen(_narrow(vector, dtype), dtype).to_float(vector.element)


def _widen(vector: Vector, dtype: str) -> Vector:
    if dtype in INTEGER_DTYPES:
        conversion = "uitofp" if dtype.startswith("u") else "sitofp"
        return vector.cast(conversion, F64 if dtype in WIDE_DTYPES else F32)
    if dtype == "bfloat16" and target.IS_ARM:
        return neon.widen_bfloat16(vector)
    if dtype == "bfloat16":
        return (vector.cast("zext", I32) << 16).from_bits()
    return _widen_float16(vector) if dtype == "float16" else vector


def _narrow(vector: Vector, dtype: str) -> Vector:
    vector = vector.to_float(F64 if dtype == "float64" else F32)
    if dtype == "bfloat16":
        return _round_to_bfloat16(vector)
    return _round_to_float16(vector) if dtype == "float16" else vector


def _round_off(bits: Vector, dropped: int) -> Vector:
    """Shifts right, and rounds to nearest with ties to even."""
    return (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


def _round_to_bfloat16(vector: Vector) -> Vector:
    if neon.converts_bfloat16():
        return neon.to_bfloat16(vector)
    if not target.CONVERTS_BFLOAT16 or vector.lanes < 16:
        return _round_bits_to_bfloat16(vector)
    converted = avx512.to_bfloat16(vector)
    return unless(avx512.has_subnormal(vector), converted, lambda: _round_bits_to_bfloat16(vector))


def _round_bits_to_bfloat16(vector: Vector) -> Vector:
    bits = vector.bits()
    if target.HAS_AVX512 and bits.lanes >= 16:  # Masks and one permutation save the shifts.
        increment = where((bits & 1 << 16).equals(0), 0x7FFF, bits.like(0x8000))
        bits = where(vector.is_nan(), bits, bits + increment)
        halves = bits.wrap(bits.builder.bitcast(bits.value, ir.VectorType(I16, 2 * bits.lanes)))
        return halves.pick(list(range(1, halves.lanes, 2)))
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
