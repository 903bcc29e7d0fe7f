"""Gives a kernel its formulas, and each sum among their outputs a table of partial sums."""

from collections.abc import Collection, Mapping

from triton import cdiv

from normkit._core import expression
from normkit._core.activations import ACTIVATIONS
from normkit._core.expression import CONSTANT, OPERAND, ZERO, Expression
from normkit._core.formulas import formulas_for, reads_dh
from normkit._core.fusion import DY
from normkit._core.problem import NoNorm, Problem, Stage
from normkit._core.slots import CHANNELS, ELEMENTS, FLOAT_DTYPES, POSITIONS, SAMPLE_CHANNELS
from normkit._gpu.formulas import H, Output, TileFormulas, number_arguments
from normkit._gpu.launch import Launch, Names, Table
from normkit._gpu.schedules import totals
from normkit._gpu.schedules.totals import Partials

# These steps have finite slopes. Outside a tile dy is zero, and so is each term that comes from it.
_SMOOTH = {OPERAND, CONSTANT, "add", "sub", "mul", "multiply_add", *ACTIVATIONS}
_SMOOTH |= {f"round_to_{dtype}" for dtype in FLOAT_DTYPES}


class Outputs:
    """The outputs of kernels that see `samples` samples, and cut the channels into `bands`."""

    def __init__(self, problem: Problem, stage: Stage, samples: int, bands: int) -> None:
        self._problem, self._samples, self._bands = problem, samples, bands
        self._formulas = found = formulas_for(problem, stage)
        self._has_norm = not isinstance(problem.reduction, NoNorm)
        self._partials: dict[Partials, dict[str, str]] = {}
        self.arrays = problem.arrays(stage)
        self.tables: dict[str, Table] = {}
        self.terms = expression.replace_in_all(found.outputs, found.h, H)
        # A norm's kernel stores these itself.
        others = {n: term for n, term in self.terms.items() if n not in ("y", "total", "dx")}
        self.early_terms = {name: term for name, term in others.items() if not reads_dh(term)}
        self.late_terms = {name: term for name, term in others.items() if reads_dh(term)}
        self.coefficient_terms = found.coefficient_gradients

    def routed(
        self,
        terms: Mapping[str, Expression],
        rows: int,
        whole: Collection[str] = (),
        dtype: str | None = None,
        depth: int = 1,
    ) -> tuple[Output, ...]:
        """Returns the terms as outputs, with a table of partial sums for each that needs one.

        Every `depth` samples have `rows` partial sums of a channel. The `whole` roles need no
        table.
        """
        channels, samples = self._problem.collapsed.channels, self._samples
        layouts = {
            CHANNELS: Partials(1, cdiv(samples, depth) * rows, channels),
            SAMPLE_CHANNELS: Partials(samples, rows, channels),
            POSITIONS: Partials(samples, self._bands, self._problem.size // channels // samples),
        }
        whole = [*whole, ELEMENTS, *([POSITIONS] if self._bands == 1 else [])]
        outputs = []
        for name, term in terms.items():
            target, role = name, self.arrays[name].role
            if role not in whole:
                target, layout = f"{name}_partials", layouts[role]
                self.tables[target] = Table(dtype or self._problem.compute_dtype, layout.size)
                self._partials.setdefault(layout, {})[target] = name
            outputs.append(Output(target, role, term))
        return tuple(outputs)

    def adding_up(self) -> list[Launch]:
        """Returns the launches that add up the tables of all the outputs that have been routed."""
        return [totals.adding_up(sums, layout) for layout, sums in self._partials.items()]

    def formulas(
        self,
        early: tuple[Output, ...] = (),
        late: tuple[Output, ...] = (),
        of_coefficients: tuple[Output, ...] = (),
    ) -> TileFormulas:
        problem, found = self._problem, self._formulas
        own = self.terms if self._has_norm else {}
        y, dx, g = own.get("y", ZERO), own.get("dx", ZERO), expression.replace(found.g, found.h, H)
        outputs = *early, *late, *of_coefficients

        # A kernel loads x for h, and with a norm it loads dy.
        read = [name for name in expression.operands(found.h) if name != "x"]
        read += expression.operands(*found.hoisted, y, g, dx, *(each.term for each in outputs))
        roles = {name: self.arrays[name].role for name in read if name in self.arrays}
        if self._has_norm:
            roles.pop(DY.name, None)
        roles |= {output.target: output.role for output in outputs}

        steps = expression.nodes(problem.fusion.before, problem.fusion.after)
        is_smooth = all(step.primitive in _SMOOTH for step in steps)
        return TileFormulas(
            dtype=problem.compute_dtype,
            arrays=tuple(roles.items()),
            numbers=tuple(problem.numbers),
            is_padded="lengths" in self.arrays,
            needs_masks=not is_smooth or not self._has_norm,
            h=found.h,
            hoisted=found.hoisted,
            y=y,
            g=g,
            dx=dx,
            early=early,
            late=late,
            of_coefficients=of_coefficients,
        )

    def settings(self, formulas: TileFormulas) -> dict[str, object]:
        return {
            "FORMULAS": formulas,
            "arrays": Names(dict(formulas.arrays) or ["x"]),  # Triton takes no empty tuple.
            "numbers": number_arguments(self._problem.numbers.values(), formulas.dtype),
        }
