"""Shares out the gradients of a norm over positions among the sweeps of its backward pass.

The first sweep sums dz, the gradient of the normalized value. The second knows the means of those
sums, and so dh. Gradients for each position take a third, since they are summed the other way.
"""

from collections.abc import Mapping
from typing import NamedTuple

from normkit._core import expression
from normkit._core.expression import ZERO, Expression, operand
from normkit._core.formulas import Formulas, reads_dh
from normkit._core.fusion import DY
from normkit._core.problem import Operand
from normkit._core.slots import ELEMENTS, POSITIONS
from normkit._cpu.kernels.moments import backward
from normkit._cpu.kernels.totals import Terms
from normkit._cpu.schedules.totals import with_roles
from normkit._cpu.steps import APPLY, REDUCE

BUFFERED = operand("buffered")
"""This table can keep dz for a block."""

# Up to this many operations for dz are quicker to do twice than to store and load it.
_MOST_REPEATED_OPERATIONS = 3


class GradientSweeps(NamedTuple):
    formulas: Formulas
    arrays: Mapping[str, Operand]
    steps: int
    compute_dtype: str

    def constants(self, frozen: bool, transposes: bool, can_buffer: bool) -> backward.Constants:
        dz, outputs = self.formulas.g, self.formulas.outputs
        by_position = with_roles(outputs, self.arrays, [POSITIONS])
        first, second = {}, {}
        for name, term in outputs.items():
            if name in by_position:
                continue
            if name != "dx" and not reads_dh(term):
                first[name] = term
            elif self.steps & APPLY:
                second[name] = term

        dz_again = self._stored_dz(first, can_buffer) or dz
        if dz_again == BUFFERED:
            first[BUFFERED.name] = dz
        dy = operand("dx") if transposes else DY  # A transposed dy waits in the place of dx.

        def prepared(terms: Mapping[str, Expression], own_dz: Expression) -> Terms:
            with_dz = expression.replace_in_all(terms, dz, own_dz)
            return tuple(expression.replace_in_all(with_dz, DY, dy).items())

        return backward.Constants(
            frozen=frozen,
            dz=expression.replace(dz, DY, dy),
            dz_again=expression.replace(dz_again, DY, dy),
            first_terms=prepared(first, dz),
            coefficient_terms=tuple(self.formulas.coefficient_gradients.items()),
            second_terms=prepared(second, dz_again),
            position_terms=prepared(by_position, dz_again),
        )

    def _stored_dz(self, first: Mapping[str, Expression], can_buffer: bool) -> Expression | None:
        """Returns the array in which dz can wait between the two sweeps, if that saves work."""
        dz = self.formulas.g
        if dz == DY or not self.steps & APPLY or not self.steps & REDUCE:
            return None
        only_masks_dy = dz.primitive == "where" and set(dz.arguments[1:]) == {ZERO, DY}
        for name, term in with_roles(first, self.arrays, [ELEMENTS]).items():
            dtype = self.arrays[name].dtype
            holds_dy = only_masks_dy and dtype == self.arrays["dy"].dtype
            if term == dz and (dtype == self.compute_dtype or holds_dy):
                return operand(name)  # This output is dz itself, stored without rounding.
        barriers = [node for node in expression.nodes(dz) if node.primitive == "barrier"]
        is_costly = expression.operation_count(dz) - len(barriers) > _MOST_REPEATED_OPERATIONS
        return BUFFERED if is_costly and can_buffer else None
