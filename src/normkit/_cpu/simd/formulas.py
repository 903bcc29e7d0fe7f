"""Turns a formula into a sweep, which is a loop over a tile.

A formula takes `(job, at)`. `job` has the variant's constants, and `at.name` or `at[view]` is an
operand's values. It returns its outputs by name or by view, or nothing if it has nothing to do.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from llvmlite import ir

from normkit._core.evaluation import evaluate_named
from normkit._core.expression import Expression, operand, operands, operation_count
from normkit._core.slots import CHANNELS, POSITIONS
from normkit._cpu.layout import Field, Variant
from normkit._cpu.simd import functions, instructions, joining
from normkit._cpu.simd.frame import Frame, Tile
from normkit._cpu.simd.operands import EARLIER_PASSES, Operand, View, view_of
from normkit._cpu.simd.storage import STORED_AS
from normkit._cpu.simd.sweeps import PIPELINED_UNROLL, UNROLL, Combine, Loops
from normkit._cpu.simd.vector import F64, I64, Vector

Outputs = Mapping[Any, Vector | float]
Formula = Callable[[Any, "At"], Outputs]


class At:
    """The operands at one place of a tile."""

    def __init__(self, frame: Frame, load: Callable[[View], Any]) -> None:
        self._frame, self._load = frame, load
        self._loaded: dict[View, Any] = {}

    def view(self, key: str | View) -> View:
        return key if isinstance(key, View) else view_of(self._frame, key)

    def __getitem__(self, key: str | View) -> Any:
        if (view := self.view(key)) not in self._loaded:
            self._loaded[view] = self._load(view)
        return self._loaded[view]

    def __getattr__(self, name: str) -> Any:
        return self[name]

    def __contains__(self, name: str) -> bool:
        return name in self._frame.fields

    def given(self, **values: Vector) -> "At":
        """Returns these operands, with the given values in the place of the named ones."""
        replaced = {self.view(name): value for name, value in values.items()}
        return At(self._frame, lambda view: replaced[view] if view in replaced else self[view])

    def of_next_block(self) -> "At":
        return At(self._frame, lambda view: self[view._replace(is_next=True)])

    def out_of_range_if(self, condition: Vector) -> None:
        """Has a float32 run repeated in float64 if the condition holds in any lane."""
        if self._frame.variant.compute_dtype == "float32":
            self._frame.set_flag("out_of_range", condition.any())

    def sum_again_if(self, condition: Vector) -> None:
        """Has a pipeline sum its block again if the condition holds in any lane."""
        self._frame.set_flag("is_inexact", condition.any())

    def evaluate(self, expression: Expression, **derived: Callable[[], Vector | float]) -> Any:
        return self.evaluate_all([("", expression)], **derived)[""]

    def evaluate_all(
        self, named: Iterable[tuple[str, Expression]], **derived: Callable[[], Vector | float]
    ) -> dict[str, Vector | float]:
        """Evaluates the named expressions.

        `derived` computes the operands that are no arrays, and only if they are read.
        """

        def read(name: str) -> Vector | float:
            return derived[name]() if name in derived else self[name]

        wanted = dict(named)
        if operation_count(*wanted.values()) > 0 and not operands(*wanted.values()):
            # Constants become vectors like some operand, and every job has this argument.
            found = evaluate_named(functions, wanted | {"attempt": operand("attempt")}, read)
            return {name: found[name] for name in wanted}
        return evaluate_named(functions, wanted, read)


class Traced(NamedTuple):
    """A formula that has run on one lane. Its code shows all that it took from the variant."""

    key: Any  # This is None if the formula has nothing to do.
    emit: Callable[[Frame, Tile], None]


class Sweep(NamedTuple):
    """A formula's loop. It stores the outputs for each element, and combines others in float64."""

    formula: Formula
    # With None, the sweep only stores one row of a float64 table.
    combine: Combine | None = operator.add
    afresh: bool = True  # Otherwise the sums add to what the tables hold.
    tiny: str = "tiny"  # The constant of this name says whether rows are under two registers.
    rereads: bool = False  # The inputs are in cache, if the job's `lookahead` is not zero.

    @property
    def name(self) -> str:
        return self.formula.__name__

    def prepare(
        self, variant: Variant, fields: Mapping[str, Field]
    ) -> tuple[Any, Callable[[], ir.Module]]:
        """Returns the sweep's key in the cache, or None if it is idle, and its generator."""
        key, emit = self.trace(variant, fields)

        def define() -> ir.Module:
            frame = Frame(variant, fields)
            emit(frame, frame.tile)
            frame.builder.ret_void()
            return frame.module

        return key, define

    def trace(self, variant: Variant, fields: Mapping[str, Field]) -> Traced:
        job = SimpleNamespace(**dict(variant.constants), compute=variant.compute_dtype)
        is_table = self.combine is None
        rows_are = None if is_table else CHANNELS if job.planar else POSITIONS
        compute = STORED_AS["float64" if is_table else variant.compute_dtype]
        trial = Frame(variant, fields)
        trial.flags = {"is_inexact": instructions.reserve(trial.builder, F64)}
        trial.known = {EARLIER_PASSES: I64(0)}
        at = At(trial, lambda v: Operand(trial, v, rows_are, compute).reader([I64(0)])(I64(0), 1))
        results = {at.view(key): value for key, value in self.formula(job, at).items()}
        outputs, inputs = list(results), list(at._loaded)
        joins = (
            not is_table
            and getattr(job, "joins_rows", False)
            and joining.can_join([*inputs, *outputs])
        )
        is_tiny = not is_table and not joins and getattr(job, self.tiny)

        unroll = PIPELINED_UNROLL if not is_table and getattr(job, "pipelined", False) else UNROLL

        prefetches = is_table or getattr(job, "prefetches", True)

        def emit(frame: Frame, whole: Tile) -> None:
            def evaluate(load: Callable[[View], Any]) -> list[Vector | float]:
                return list(self.formula(job, At(frame, load)).values())

            read, written = (
                [Operand(frame, v, rows_are, compute) for v in s] for s in (inputs, outputs)
            )
            for each in read if self.rereads else ():
                each.look_ahead(frame.field("lookahead"))
            for each in *read, *written:  # What a pipeline has summed is in cache.
                was_summed = not each.view.is_next and each.view._replace(is_next=True) in inputs
                each.prefetches = prefetches and not was_summed

            def sweep(tile: Tile, own_inputs: list[Operand], own_outputs: list[Operand]) -> None:
                loops = Loops(tile, evaluate, own_inputs, own_outputs, is_tiny, unroll)
                loops.generate(self.combine, self.afresh and not joins)

            if joins and self.combine is not None:
                joining.sweep_joined(whole, read, written, sweep, self.combine, self.afresh)
            else:
                sweep(whole, read, written)

        values = [str(getattr(value, "value", value)) for value in results.values()]
        places = [(view, fields.get(view.name)) for view in (*inputs, *outputs)]
        places += [fields["lookahead"]] if self.rereads else []  # type: ignore[list-item]
        form = rows_are, is_tiny, joins, unroll, prefetches, variant.compute_dtype
        key = str(trial.module), values, places, form
        return Traced(key if outputs else None, emit)


def larger(first: Vector, second: Vector) -> Vector:
    """Returns the larger of two values whose sign bits are clear. NaN wins."""
    return first.bits().call("smax", second.bits()).from_bits()
