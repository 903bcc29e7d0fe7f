"""Makes a sweep of a function that emits its own loops, where no formula over a tile serves."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llvmlite import ir

from normkit._cpu import target
from normkit._cpu.layout import Field, Variant
from normkit._cpu.simd import instructions, storage
from normkit._cpu.simd.frame import Frame
from normkit._cpu.simd.vector import F32, F64, I32, I64, Vector

LANES = target.VECTOR_BITS // 32
"""A register holds this many float32 values."""
LINE = target.CACHE_LINE // 4
"""A cache line holds this many."""


def odd_lines(count: int) -> int:
    """Rounds up to an odd number of cache lines, whose multiples fall into all the cache's sets."""
    return (-(-count // LINE) | 1) * LINE


class Generated(NamedTuple):
    """Control code calls this sweep as `name(job, record)`.

    `emit` takes the frame, and then the variant's constants that its parameters name.
    """

    emit: Callable[..., None]
    record: type[NamedTuple]
    arrays: tuple[str, ...]  # The sweep reads or writes these, beside tables.

    @property
    def name(self) -> str:
        return self.emit.__name__

    def prepare(
        self, variant: Variant, fields: Mapping[str, Field]
    ) -> tuple[object, Callable[[], ir.Module]]:
        _, *names = inspect.signature(self.emit).parameters
        constants = [dict(variant.constants)[name] for name in names]
        places = [
            field
            for name, field in fields.items()
            if field.kind in ("int", "table") or name in self.arrays
        ]

        def define() -> ir.Module:
            frame = Frame(variant, fields, self.record)
            self.emit(frame, *constants)
            frame.builder.ret_void()
            return frame.module

        return (constants, places), define


class Place(NamedTuple):
    """An address in an array or a table."""

    builder: ir.IRBuilder
    address: Any

    @classmethod
    def of(cls, frame: Frame, name: str) -> "Place":
        return cls(frame.builder, frame.field(name))

    def plus(self, *factors: ir.Value | int) -> "Place":
        """Moves on by as many elements as the product of the factors."""
        values = [I64(each) if isinstance(each, int) else each for each in factors]
        distance = functools.reduce(self.builder.mul, values)
        return Place(self.builder, self.builder.gep(self.address, [distance]))

    def load(self, lanes: int = LANES) -> Vector:
        return storage.load(self.builder, [self.address], self._dtype, lanes)

    def load_first(self, count: ir.Value) -> Vector:
        """Reads up to `count` float32 values into a register, and touches no others."""
        builder, rest = self.builder, zeros(self.builder, F32).value
        lanes = Vector(builder, ir.Constant(ir.VectorType(I32, LANES), list(range(LANES))))
        is_read = lanes < Vector.broadcast(builder, builder.trunc(count, I32), LANES)
        name, given = (
            f"llvm.masked.load.v{LANES}f32.p0",
            (self.address, I32(1), is_read.value, rest),
        )
        return Vector(builder, instructions.call(builder, name, rest.type, *given))

    def store(self, vector: Vector) -> None:
        storage.store([self.address], self._dtype, vector)

    @property
    def _dtype(self) -> str:
        return "float64" if self.address.type.pointee == F64 else "float32"


def zeros(builder: ir.IRBuilder, element: ir.Type, lanes: int = LANES) -> Vector:
    return Vector(builder, ir.Constant(ir.VectorType(element, lanes), None))
