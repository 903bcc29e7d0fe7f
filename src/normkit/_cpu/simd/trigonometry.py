"""Computes the sine and the cosine on vectors, for any argument.

x = n · π + r, so that sin(x) = ±sin(r) with r between −π/2 and π/2. π is split into parts whose
products with n are exact, so the subtraction loses nothing even without a fused multiply-add.
Where n is too large for that, the C library's function takes the vector's lanes one by one.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

from llvmlite import ir

from normkit._cpu.simd import instructions
from normkit._cpu.simd.fitting import odd_fit
from normkit._cpu.simd.frame import loop
from normkit._cpu.simd.vector import F64, I64, Vector, polynomial, unless, where

_PI = Fraction(314159265358979323846264338327950288419716939937510, 10**50)


class _Precision(NamedTuple):
    mantissa: int
    part_bits: int  # Each part of π but the last has this many bits.
    largest: float  # Up to here, n and a half fits in the bits that a part leaves.
    degree: int  # The polynomial in r² has this degree.
    peak: float  # Within this distance d of π/2, the sine rounds as 1 − d² / 2 does.


_FLOAT32 = _Precision(mantissa=23, part_bits=8, largest=1e5, degree=4, peak=2**-6)
_FLOAT64 = _Precision(mantissa=52, part_bits=24, largest=8e8, degree=8, peak=2**-14)


@functools.cache
def _parts_of_pi(bits: int) -> list[float]:
    parts, rest = [], _PI
    for _ in range(3):
        unit = Fraction(2) ** (math.frexp(rest)[1] - bits)
        parts.append(rest // unit * unit)
        rest -= parts[-1]
    return [float(part) for part in (*parts, rest)]


def sin(x: Vector) -> Vector:
    return _shifted_sine(x, "sin", half_turns=0.0)


def cos(x: Vector) -> Vector:
    return _shifted_sine(x, "cos", half_turns=0.5)


def _shifted_sine(x: Vector, name: str, half_turns: float) -> Vector:
    """Returns sin(x + half_turns · π)."""
    precision = _FLOAT64 if x.is_double else _FLOAT32
    rounder = 1.5 * 2.0**precision.mantissa  # Adding it leaves the nearest integer in the low bits.
    turns = x * (1 / math.pi)
    whole = (turns + half_turns if half_turns else turns) + rounder
    n = whole - rounder
    if half_turns:
        n = n - half_turns
    r = x
    for part in _parts_of_pi(precision.part_bits):
        r = r - n * part
    size, is_odd = abs(r), whole.bits() << (63 if x.is_double else 31)
    sign = r.bits() ^ size.bits() ^ is_odd
    magnitude = size * polynomial(r * r, odd_fit(math.sin, math.pi / 2, precision.degree))
    # The polynomial's rounding errors would miss 1 at a peak, or pass it.
    scale = math.sqrt(0.5)
    distance = size * -scale + math.pi / 2 * scale
    magnitude = where(distance < precision.peak * scale, 1 - distance * distance, magnitude)
    found = (magnitude.bits() ^ sign).from_bits()
    is_large = abs(x) > precision.largest
    return unless(is_large.any(), found, lambda: where(is_large, _by_lane(x, name), found))


def _by_lane(x: Vector, name: str) -> Vector:
    """Calls the C library on each lane, in a function of its own so that a sweep stays small."""
    module, kind = x.builder.module, x.value.type
    symbol = f"{name}_of_{x.lanes}_{x.element.intrinsic_name}"
    if symbol not in module.globals:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [kind.as_pointer()]), symbol)
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        lanes = builder.bitcast(function.args[0], x.element.as_pointer())
        scalar = module.declare_intrinsic(f"llvm.{name}", [F64])
        with loop(builder, I64(0), I64(x.lanes)) as lane:
            place = builder.gep(lanes, [lane])
            value = builder.call(scalar, [builder.fpext(builder.load(place), F64)])
            builder.store(builder.fptrunc(value, x.element), place)
        builder.ret_void()
    values = instructions.reserve(x.builder, kind)
    x.builder.store(x.value, values)
    x.builder.call(module.globals[symbol], [values])
    return x.wrap(x.builder.load(values))
