"""Generates a function that says whether any of many pieces of memory differs from its copy."""

from typing import NamedTuple

from llvmlite import ir

from normkit._cpu.control.threads import read
from normkit._cpu.simd import instructions
from normkit._cpu.simd.frame import SYMBOL, WORDS, loop
from normkit._cpu.simd.vector import I32, I64


class Piece(NamedTuple):
    """A row of the function's table."""

    address: ir.Value
    copy: ir.Value  # This is the address of the copy.
    length: ir.Value  # The length counts bytes.


def define() -> ir.Module:
    """The function takes the table and its number of rows, and returns 1 or 0."""
    module, width = ir.Module(), len(Piece._fields)
    function = ir.Function(module, ir.FunctionType(I64, [WORDS, I64]), SYMBOL)
    builder = ir.IRBuilder(function.append_basic_block())
    table, count = function.args
    with loop(builder, I64(0), builder.mul(count, I64(width)), width) as start:
        piece = Piece(*read(builder, builder.gep(table, [start]), width))
        places = (
            builder.inttoptr(each, instructions.BYTES) for each in (piece.address, piece.copy)
        )
        order = instructions.call(builder, "memcmp", I32, *places, piece.length)
        with builder.if_then(instructions.is_nonzero(builder, order), likely=False):
            builder.ret(I64(1))
    builder.ret(I64(0))
    return module
