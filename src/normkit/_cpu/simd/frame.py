"""Starts the function that a sweep becomes, and reads its arguments."""

import copy
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from llvmlite import ir

from normkit._cpu.layout import WORKSPACE, Field, Variant
from normkit._cpu.simd import instructions
from normkit._cpu.simd.storage import STORED_AS
from normkit._cpu.simd.vector import F64, I32, I64

SYMBOL = "normkit_unit"
RAISES = "normkit_raises"  # Control code calls this where it would raise an exception.
WORDS = I64.as_pointer()
SWEEP = ir.FunctionType(ir.VoidType(), [WORDS, I64, WORDS])
"""A sweep takes the job's arguments, the thread, and the integers of a tile and a site."""


class Tile(NamedTuple):
    """A tile is `rows` runs of `width` adjacent elements, `stride` apart, from `offset` on."""

    rows: int
    width: int
    offset: int
    stride: int


def _read_word(builder: ir.IRBuilder, words: Any, index: ir.Value | int) -> ir.Value:
    """Reads a word that no store changes, so that LLVM may move the load out of any loop."""
    value = builder.load(builder.gep(words, [_word(index)]))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


def read_field(builder: ir.IRBuilder, arguments: Any, thread: Any, field: Field) -> ir.Value:
    word = functools.partial(_read_word, builder, arguments)
    if field.kind == "flag":
        return builder.bitcast(builder.gep(arguments, [I64(field.word)]), F64.as_pointer())
    value = word(field.word)
    if field.kind in ("int", "sweep", "float"):
        return builder.bitcast(value, F64 if field.kind == "float" else I64)
    if field.kind == "table":
        own = builder.mul(thread, word(field.word + 1))
        value = builder.add(builder.add(value, word(WORKSPACE)), own)
    return builder.inttoptr(value, STORED_AS[field.dtype].as_pointer())


class Frame:
    """A sweep takes a tile and the kernel's site, unless it has a `record` of its own."""

    def __init__(
        self, variant: Variant, fields: Mapping[str, Field], record: type[NamedTuple] | None = None
    ) -> None:
        self.variant, self.fields, self.module = variant, fields, ir.Module()
        function = ir.Function(self.module, SWEEP, SYMBOL)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block())
        *self._job, self._site = function.args
        self.names = record._fields if record else (*Tile._fields, *variant.kernel.site._fields)
        self.known: Mapping[str, ir.Value] = {}
        """A pipeline computes these integers, which stand in for the site's."""
        self.next = self
        """A pipeline's sweep reads the next block's operands through this frame."""
        self.flags: Mapping[str, ir.Value] = {}
        """A pipeline keeps these flags itself, in the place of the job's."""

    @property
    def tile(self) -> Tile:
        return Tile(*map(self.value, Tile._fields))

    def word(self, index: ir.Value | int) -> ir.Value:
        """Reads one of the integers that the sweep was called with."""
        return _read_word(self.builder, self._site, index)

    def knowing(self, **known: ir.Value) -> "Frame":
        twin = copy.copy(self)
        twin.known = {**self.known, **known}
        return twin

    def value(self, name: str | None) -> Any:
        """Reads a member of the tile or the site, or a field of the job. None reads as zero."""
        if name is None:
            return I64(0)
        if name in self.known:
            return self.known[name]
        return self.word(self.names.index(name)) if name in self.names else self.field(name)

    def field(self, name: str) -> Any:
        # LLVM would leave the read in a pipeline's branches, and so repeat it for each block.
        with self.builder.goto_entry_block() if self.known else nullcontext():
            return read_field(self.builder, self._job[0], self._job[1], self.fields[name])

    def set_flag(self, name: str, condition: ir.Value) -> None:
        with self.builder.if_then(condition, likely=False):
            self.builder.store(F64(1.0), self.flags.get(name) or self.field(name))

    def call(self, sweep: str, site: ir.Value) -> None:
        """Calls another of the kernel's sweeps, unless it is idle."""
        builder, address = self.builder, self.field(sweep)
        with builder.if_then(instructions.is_nonzero(builder, address)):
            builder.call(builder.inttoptr(address, SWEEP.as_pointer()), [*self._job, site])


def _word(number: ir.Value | int) -> ir.Value:
    return I64(number) if isinstance(number, int) else number


@contextmanager
def loop(
    builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: ir.Value | int = 1
) -> Iterator[Any]:
    """Emits a loop that LLVM leaves as it is, since unrolling would only cost compile time."""
    before = builder.block
    test, body, end = (builder.append_basic_block(name) for name in ("test", "body", "end"))
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    builder.cbranch(builder.icmp_signed("<", index, stop), body, end)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, _word(step)), builder.block)
    back = builder.branch(test)
    builder.position_at_end(end)
    module = builder.module
    hints = module.add_metadata(["llvm.loop.disable_nonforced"])
    identity = ir.MDValue(module, [], name=str(len(module.metadata)))
    identity.operands = identity, hints
    back.set_metadata("llvm.loop", identity)


def end_of(
    builder: ir.IRBuilder, start: ir.Value, length: ir.Value | int, limit: ir.Value
) -> ir.Value:
    end = builder.add(start, _word(length))
    return builder.select(builder.icmp_signed("<", end, limit), end, limit)


def prefetch(builder: ir.IRBuilder, address: ir.Value, level: int = 1) -> None:
    """Asks for the cache line at an address, which may be anywhere: a prefetch never faults."""
    address = builder.bitcast(address, instructions.BYTES)
    hints = I32(0), I32(4 - level), I32(1)  # The hints ask to read data into that level of cache.
    instructions.call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *hints)
