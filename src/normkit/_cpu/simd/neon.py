"""Emits the instructions of Arm's NEON that LLVM does not find by itself."""

import functools

import llvmlite.binding as llvm
from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.simd.vector import BFLOAT16, F32, Vector

_ROUNDING = """
define <4 x bfloat> @round(<4 x float> %x) {
  %rounded = fptrunc <4 x float> %x to <4 x bfloat>
  ret <4 x bfloat> %rounded
}
"""


@functools.cache
def converts_bfloat16() -> bool:
    """Asks LLVM whether the processor can round to bfloat16.

    On Arm the processor's name implies most features, and only LLVM knows which.
    """
    return target.IS_ARM and "bfcvtn" in target.machine().emit_assembly(
        llvm.parse_assembly(_ROUNDING)
    )


def to_bfloat16(x: Vector) -> Vector:
    """Rounds to nearest with ties to even, subnormals too."""
    return x.to_float(BFLOAT16).cast("bitcast", ir.IntType(16))


def widen_bfloat16(stored: Vector) -> Vector:
    """Interleaves zeros, in one instruction. Widening and shifting often become two."""
    lanes = stored.lanes
    order = [index for lane in range(lanes) for index in (lane, lanes + lane)]
    halves = Vector.stack([stored.like(0), stored]).pick(order)
    return halves.wrap(halves.builder.bitcast(halves.value, ir.VectorType(F32, lanes)))


def clamps_to(limit: Vector | float) -> bool:
    """Returns whether `fmin` and `fmax` equal a comparison and a choice, for this limit.

    They differ at NaN and at ±0.
    """
    return target.IS_ARM and not isinstance(limit, Vector) and abs(limit) > 0
