"""Emits what llvmlite's builder lacks.

Numba has the like, but loading a kernel must not import Numba.
"""

from llvmlite import ir

BYTES = ir.IntType(8).as_pointer()
FALSE = ir.IntType(1)(0)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Calls an intrinsic or a function of the process, and declares it at its first call."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, operands)


def reserve(builder: ir.IRBuilder, kind: ir.Type, count: int | None = None) -> ir.Value:
    """Reserves room on the stack, at the function's entry so that it does not grow in a loop."""
    with builder.goto_entry_block():
        return builder.alloca(kind, count)


def is_nonzero(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.icmp_unsigned("!=", value, value.type(0))


def zero(builder: ir.IRBuilder, start: ir.Value, size: ir.Value) -> None:
    """`size` is in bytes, here and in `copy`."""
    start = builder.bitcast(start, BYTES)
    call(builder, "llvm.memset.p0.i64", ir.VoidType(), start, ir.IntType(8)(0), size, FALSE)


def copy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    places = builder.bitcast(target, BYTES), builder.bitcast(source, BYTES)
    call(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *places, size, FALSE)


def larger(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed(">", first, second), first, second)
