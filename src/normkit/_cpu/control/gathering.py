"""An `ENTRY` that does the launches of several runs, so that the threads are called only once.

The runs must be independent, and each must be a single launch whose tasks share no table. A thread
then goes from one run to the next without waiting, and reuses its own workspace for all of them.
"""

from typing import NamedTuple

from llvmlite import ir

from normkit._cpu.control.threads import ENTRY, at, call, read
from normkit._cpu.layout import HEADER_WORDS, OUT_OF_RANGE, PRIVATE_BYTES, WORKSPACE
from normkit._cpu.simd.frame import SYMBOL, WORDS, loop
from normkit._cpu.simd.vector import I64


class Member(NamedTuple):
    """After the header, each run has these words and then its own arguments."""

    entry: int
    steps: int
    tasks: int
    argument_words: int  # padded to whole cache lines, since the tables follow them


def define() -> ir.Module:
    """Its `tasks` are the runs."""
    module = ir.Module()
    function = ir.Function(module, ENTRY, SYMBOL)
    builder = ir.IRBuilder(function.append_basic_block())
    share, shares, _, count, arguments = function.args
    memcpy = module.declare_intrinsic("llvm.memcpy", [WORDS, WORDS, I64])

    header = read(builder, arguments, HEADER_WORDS)
    start = builder.add(header[WORKSPACE], builder.mul(share, header[PRIVATE_BYTES]))
    own = builder.inttoptr(start, WORDS)
    cursor = builder.alloca(WORDS)
    builder.store(at(builder, arguments, HEADER_WORDS), cursor)
    with loop(builder, I64(0), count) as index:
        member = Member(*read(builder, builder.load(cursor), len(Member._fields)))
        source = at(builder, builder.load(cursor), len(member))
        builder.store(builder.gep(source, [member.argument_words]), cursor)
        size = builder.mul(member.argument_words, I64(8))
        builder.call(memcpy, [own, source, size, ir.IntType(1)(False)])
        builder.store(builder.add(start, size), at(builder, own, WORKSPACE))
        # Shares take turns, so that runs with fewer tasks than threads do not all fall to one.
        turn = builder.urem(builder.add(share, index), shares)
        call(builder, member.entry, ir.VoidType(), turn, shares, member.steps, member.tasks, own)
        flag = builder.load(at(builder, own, OUT_OF_RANGE))
        with builder.if_then(builder.icmp_signed("!=", flag, I64(0)), likely=False):
            builder.store(flag, at(builder, arguments, OUT_OF_RANGE))
    builder.ret_void()
    return module
