"""Gives an LLVM vector Python's operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from llvmlite import ir

from normkit._cpu.simd import instructions

I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
F64 = ir.DoubleType()

# This flag fuses a multiply and an add where the processor can. `llvm.fma` would call libm where it
# cannot.
_CONTRACT = ("contract",)


class _BFloat16(ir.Type):
    """LLVM has this type, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT16 = _BFloat16()


class _Splat(ir.FormattedConstant):
    """One number in every lane. llvmlite would format each lane on its own."""

    def __init__(self, vector: ir.VectorType, number: ir.Constant) -> None:
        self.type, self.constant = vector, f"splat ({number})"


@functools.cache
def _indices(*lanes: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))


def _arithmetic(on_floats: str, on_integers: str) -> Callable[[Vector, Vector | float], Vector]:
    def method(self: Vector, other: Vector | float) -> Vector:
        operands = self.value, self.like(other).value
        if self.is_float:
            return self.wrap(getattr(self.builder, on_floats)(*operands, flags=_CONTRACT))
        return self.wrap(getattr(self.builder, on_integers)(*operands))

    return method


def _comparison(symbol: str) -> Callable[[Vector, Vector | float], Vector]:
    def method(self: Vector, other: Vector | float) -> Vector:
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self.wrap(compare(symbol, self.value, self.like(other).value))

    return method


class Vector:
    """Lanes of floats, integers or booleans. Each operation emits its instruction."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.lanes: int = value.type.count
        self.element: ir.Type = value.type.element
        self.is_float = not isinstance(self.element, ir.IntType)
        self.is_double = self.element == F64

    @classmethod
    def broadcast(cls, builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> Vector:
        empty = ir.Constant(ir.VectorType(scalar.type, 1), None)
        return cls(builder, builder.insert_element(empty, scalar, I32(0))).pick([0] * lanes)

    @classmethod
    def stack(cls, parts: Sequence[Vector]) -> Vector:
        """Joins equal parts, one after another. Their count must be a power of two."""
        if len(parts) == 1:
            return parts[0]
        low, high = cls.stack(parts[: len(parts) // 2]), cls.stack(parts[len(parts) // 2 :])
        indices = _indices(*range(2 * low.lanes))
        return low.wrap(low.builder.shuffle_vector(low.value, high.value, indices))

    def unstack(self, count: int) -> list[Vector]:
        size = self.lanes // count
        return [self.pick(list(range(part * size, (part + 1) * size))) for part in range(count)]

    def wrap(self, value: ir.Value) -> Vector:
        return Vector(self.builder, value)

    def like(self, other: Vector | float) -> Vector:
        """Returns `other` as a vector of this type."""
        if isinstance(other, Vector):
            return other
        return self.wrap(_Splat(self.value.type, self.element(other)))

    def pick(self, lanes: list[int]) -> Vector:
        if lanes == list(range(self.lanes)):
            return self
        return self.wrap(self.builder.shuffle_vector(self.value, self.value, _indices(*lanes)))

    def cast(self, instruction: str, element: ir.Type) -> Vector:
        result = ir.VectorType(element, self.lanes)
        return self.wrap(getattr(self.builder, instruction)(self.value, result))

    def to_float(self, element: ir.Type) -> Vector:
        return self.cast("fpext" if element == F64 else "fptrunc", element)

    def bits(self) -> Vector:
        return self.cast("bitcast", I64 if self.is_double else I32)

    def from_bits(self) -> Vector:
        return self.cast("bitcast", F64 if self.element == I64 else F32)

    def call(self, name: str, *others: Vector) -> Vector:
        """Applies the LLVM intrinsic `name` lane by lane."""
        operands = [self.value, *(other.value for other in others)]
        full_name = f"llvm.{name}.v{self.lanes}{self.element.intrinsic_name}"
        return self.wrap(instructions.call(self.builder, full_name, self.value.type, *operands))

    def is_nan(self) -> Vector:
        return self.wrap(self.builder.fcmp_unordered("uno", self.value, self.value))

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__ = _arithmetic("fdiv", "sdiv")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "lshr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    __le__ = _comparison("<=")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __rsub__(self, other: float) -> Vector:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vector:
        return self.like(other) / self

    def __neg__(self) -> Vector:
        return self.wrap(self.builder.fneg(self.value))

    def __invert__(self) -> Vector:
        return self.wrap(self.builder.not_(self.value))

    def any(self) -> ir.Value:
        """Returns whether any of the boolean lanes is true."""
        lanes = self.builder.bitcast(self.value, ir.IntType(self.lanes))
        return instructions.is_nonzero(self.builder, lanes)

    def __abs__(self) -> Vector:
        return self.call("fabs")


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """Evaluates a polynomial whose coefficients run from the constant term up."""
    result = x.like(float(coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        result = result * x + float(coefficient)
    return result


def add_term(total: Vector, term: Vector) -> Vector:
    """Adds a term to a sum, with the same rounding wherever the code stands.

    LLVM fuses a product with its addition only if no branch lies between them. A pipeline's loop
    has other branches than its sweeps alone, and both must give the same bits.
    """
    if getattr(term.value, "opname", None) == "fmul":
        first, second = map(term.wrap, term.value.operands)
        return first.call("fmuladd", second, total)
    return total + term.call("arithmetic.fence")


def unless(is_rare: ir.Value, usual: Vector, rare: Callable[[], Vector]) -> Vector:
    """Returns `usual`, or else what `rare` computes on a branch that is seldom taken."""
    builder = usual.builder
    before = builder.block
    with builder.if_then(is_rare, likely=False):
        other, branch = rare().value, builder.block
    result = builder.phi(other.type)
    result.add_incoming(usual.value, before)
    result.add_incoming(other, branch)
    return usual.wrap(result)


def where(condition: Vector, chosen: Vector | float, otherwise: Vector | float) -> Vector:
    model = chosen if isinstance(chosen, Vector) else otherwise
    assert isinstance(model, Vector)
    branches = model.like(chosen).value, model.like(otherwise).value
    return model.wrap(model.builder.select(condition.value, *branches))
