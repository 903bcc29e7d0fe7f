"""Generates one loop over many blocks, which sums the next block while it writes this one.

Reads and writes then overlap as in a copy, and a small block is read again from L1. The formulas
that turn its sums into coefficients are in the same function, since control code and a call for
each would take half as long as the block itself.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from llvmlite import ir

from normkit._cpu.layout import Field, Variant
from normkit._cpu.simd import instructions
from normkit._cpu.simd.formulas import At, Formula, Outputs, Sweep, Traced
from normkit._cpu.simd.frame import Frame, Tile, loop
from normkit._cpu.simd.sweeps import PIPELINED_CHUNK, PIPELINED_STEP
from normkit._cpu.simd.vector import F64, I64

MOST_PASSES = 3
"""A center goes from zero to within rounding of the mean, and then to a constant row's value."""
_FIRST_SAMPLE = I64(0)


class Constants(NamedTuple):
    pipelined: bool = False
    is_pooled: bool = False  # A block has a tile in each of `job.pool` samples.
    has_plain_rows: bool = False  # Rows are whole steps of the inner loop, and at most one chunk.


class TableFormula(NamedTuple):
    """A formula on tables, with the member of the site that says how many values it takes."""

    formula: Formula
    length: str


class Stretch(NamedTuple):
    """The blocks that one call of a pipeline takes. Its first block has the number 0."""

    is_summed: int  # This is 1 if an earlier call has summed the first block.
    written: int  # This many blocks are written.
    last_summed: int  # This number is `written`, or one less where nothing follows.


@dataclass(frozen=True)
class Pipeline:
    """Control code calls this as `pipeline(job, first, second, other_sample, stretch)`.

    The first three are pairs of a tile and a site: of the first block, of the second, and of the
    first in the pool's next sample. Further blocks and samples follow at the same distances.

    The sweeps are among the kernel's own, and are called where a block is summed or written alone.
    A block that is out of float32's range is not written, so that a call in place keeps its input.
    """

    name: ClassVar[str] = "pipeline"
    summing: Sweep
    settling: Sequence[TableFormula]  # These turn the sums into what `writing` reads.
    writing: Sweep
    preparing: Sequence[TableFormula] = ()  # These find what `summing` reads.
    summing_again: Sweep | None = None
    """A settling formula asks for this with `at.sum_again_if`."""
    closing: Sequence[TableFormula] = ()
    """These run after each `job.closing_period` blocks, and at the end."""

    def prepare(
        self, variant: Variant, fields: Mapping[str, Field]
    ) -> tuple[Any, Callable[[], ir.Module]]:
        constants = Constants(*(bool(dict(variant.constants)[name]) for name in Constants._fields))
        formulas = *self.preparing, *self.settling, *self.closing

        def define() -> ir.Module:
            frame = Frame(variant, fields)
            _BlockLoop(
                frame, self, constants, dict(zip(formulas, traced, strict=True)), both
            ).emit()
            frame.builder.ret_void()
            return frame.module

        if not constants.pipelined:
            return None, define
        traced = [Sweep(each.formula, combine=None).trace(variant, fields) for each in formulas]
        both = Sweep(self._write_and_sum_next).trace(variant, fields)
        return (constants, both.key, [each.key for each in traced]), define

    def _write_and_sum_next(self, job: Any, at: At) -> Outputs:
        written = self.writing.formula(job, at)
        sums = self.summing.formula(job, at.of_next_block())
        return {**written, **{at.view(key)._replace(is_next=True): sums[key] for key in sums}}


class _BlockLoop:
    def __init__(
        self,
        frame: Frame,
        pipeline: Pipeline,
        constants: Constants,
        formulas: Mapping[TableFormula, Traced],
        both: Traced,
    ) -> None:
        self.frame, self.builder, self.pipeline = frame, frame.builder, pipeline
        self.constants, self.formulas, self.both = constants, formulas, both
        self.size = len(frame.names)
        self.words = [frame.word(index) for index in range(3 * self.size + len(Stretch._fields))]
        self.stretch = Stretch(*self.words[3 * self.size :])
        self.width = self._bounded(frame.value("width"))
        flags = "is_inexact", "out_of_range"
        frame.flags = {name: instructions.reserve(self.builder, F64) for name in flags}

    def _bounded(self, width: ir.Value) -> ir.Value:
        """Returns the rows' width in a form that lets LLVM drop the code for other rows."""
        builder = self.builder
        if self.constants.has_plain_rows:
            steps = builder.and_(builder.sub(width, I64(1)), I64(PIPELINED_CHUNK - PIPELINED_STEP))
            return builder.add(steps, I64(PIPELINED_STEP))
        if dict(self.frame.variant.constants)["tiny"]:
            return width
        return instructions.larger(builder, width, I64(PIPELINED_STEP // 2))

    def emit(self) -> None:
        builder, stretch = self.builder, self.stretch
        may_write = instructions.reserve(builder, instructions.FALSE.type)
        closed = instructions.reserve(builder, I64)
        builder.store(I64(0), closed)
        # The turn of block -1 writes nothing, and only sums the first block.
        with loop(builder, builder.sub(stretch.is_summed, I64(1)), stretch.written) as block:
            following = builder.add(block, I64(1))
            builder.store(instructions.FALSE, may_write)
            with builder.if_then(builder.icmp_signed(">=", block, I64(0)), likely=True):
                self._settle(block)
                builder.store(self._check_range(), may_write)
            sums = builder.icmp_signed("<=", following, stretch.last_summed)
            with builder.if_then(sums, likely=True):
                self._run(self.pipeline.preparing, self._at(following))
                self._check_range()
            self._sweep(block, following, builder.load(may_write), sums)
            if self.pipeline.closing:
                waiting = builder.sub(following, builder.load(closed))
                is_due = builder.icmp_signed("==", waiting, self.frame.field("closing_period"))
                is_last = builder.icmp_signed("==", following, stretch.written)
                with builder.if_then(builder.or_(is_due, is_last), likely=False):
                    self._run(self.pipeline.closing, self._at(block))
                    builder.store(following, closed)

    def _settle(self, block: ir.Value) -> None:
        builder, pipeline = self.builder, self.pipeline
        if pipeline.summing_again is None:
            self._run(pipeline.settling, self._at(block))
            return
        again, settled = builder.append_basic_block(), builder.append_basic_block()
        with loop(builder, I64(0), I64(MOST_PASSES)) as passes:
            self._run(pipeline.settling, self._at(block).knowing(earlier_passes=passes))
            may_go_on = builder.icmp_signed("<", passes, I64(MOST_PASSES - 1))
            goes_on = builder.and_(self._is_set("is_inexact"), may_go_on)
            builder.cbranch(goes_on, again, settled).set_weights([1, 99])
            builder.position_at_end(again)
            with self._each_sample() as sample:
                self._call(pipeline.summing_again, block, sample)
        builder.branch(settled)
        builder.position_at_end(settled)

    def _sweep(
        self, block: ir.Value, following: ir.Value, writes: ir.Value, sums: ir.Value
    ) -> None:
        builder, rows = self.builder, self.frame.value("rows")
        are_alike = builder.icmp_signed("==", rows, self._at(I64(1)).value("rows"))
        does_both = builder.and_(builder.and_(writes, sums), are_alike)
        with self._each_sample() as sample, builder.if_else(does_both, True) as (together, apart):
            with together:
                frame = self._at(block, sample).knowing(rows=rows)
                frame.next = self._at(following, sample)
                self.both.emit(frame, frame.tile)
            with apart:
                with builder.if_then(writes):
                    self._call(self.pipeline.writing, block, sample)
                with builder.if_then(sums):
                    self._call(self.pipeline.summing, following, sample)

    def _run(self, formulas: Sequence[TableFormula], frame: Frame) -> None:
        for flag in frame.flags.values():
            self.builder.store(F64(0), flag)
        for each in formulas:
            if (traced := self.formulas[each]).key is not None:
                traced.emit(frame, Tile(I64(1), frame.value(each.length), I64(0), I64(0)))

    def _is_set(self, flag: str) -> ir.Value:
        return self.builder.fcmp_ordered("!=", self.builder.load(self.frame.flags[flag]), F64(0))

    def _check_range(self) -> ir.Value:
        """Returns whether the last formulas were in range, and sets the job's flag if not."""
        is_out = self._is_set("out_of_range")
        with self.builder.if_then(is_out, likely=False):
            self.builder.store(F64(1), self.frame.field("out_of_range"))
        return self.builder.not_(is_out)

    @contextmanager
    def _each_sample(self) -> Iterator[ir.Value]:
        if not self.constants.is_pooled:
            yield _FIRST_SAMPLE
            return
        with loop(self.builder, I64(0), self.frame.field("pool")) as sample:
            yield sample

    def _at(self, block: ir.Value, sample: ir.Value = _FIRST_SAMPLE) -> Frame:
        """Returns the frame of a block in one sample of its pool."""
        known = {
            name: self._moved(I64(index), self.words[index :: self.size][:3], block, sample)
            for index, name in enumerate(self.frame.names)
        }
        return self.frame.knowing(**known | {"width": self.width, "stride": self.frame.tile.stride})

    def _call(self, sweep: Sweep, block: ir.Value, sample: ir.Value) -> None:
        """Builds the site in a loop. LLVM would compute separate words for every block."""
        builder = self.builder
        site = instructions.reserve(builder, I64, self.size)
        with loop(builder, I64(0), I64(self.size)) as index:
            given = [self.frame.word(builder.add(index, I64(i * self.size))) for i in range(3)]
            builder.store(self._moved(index, given, block, sample), builder.gep(site, [index]))
        self.frame.call(sweep.name, site)

    def _moved(
        self, index: ir.Value, given: Sequence[ir.Value], block: ir.Value, sample: ir.Value
    ) -> ir.Value:
        """Returns one word of a block's tile or site, given that word of the call's three."""
        builder, (first, second, other_sample) = self.builder, given
        takes_turns = builder.icmp_signed("==", index, I64(self.frame.names.index("turn_index")))
        steps = builder.select(takes_turns, builder.and_(block, I64(1)), block)
        word = builder.add(first, builder.mul(steps, builder.sub(second, first)))
        return builder.add(word, builder.mul(sample, builder.sub(other_sample, first)))
