"""What a call computes around its norm, and the backward pass that follows from that.

    h = before(x, operands)      y = after(normalized, x, operands)

`normalized` is the norm of h. A map and a sum have no norm, and only `after`.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple, Self

from normkit._core import expression
from normkit._core.activations import ACTIVATIONS
from normkit._core.evaluation import gradients
from normkit._core.expression import ZERO, Expression, operand, replace, replace_in_all

X, NORMALIZED = operand("x"), operand("normalized")
Y, DY = operand("y"), operand("dy")
DH = operand("dh")
"""The gradient of h through the norm, plus that of the second result if h is one."""

_H = operand("h")

MOST_TENSORS, MOST_NUMBERS, MOST_OPERATIONS = 8, 8, 32
"""The size of one call's expressions, beside x. Larger ones would spill registers, and take long
to compile."""
TENSORS = tuple(f"t{index}" for index in range(MOST_TENSORS))
NUMBERS = tuple(f"n{index}" for index in range(MOST_NUMBERS))


class Fusion(NamedTuple):
    before: Expression = X
    after: Expression = NORMALIZED
    stores: bool = False  # whether h is a second result, which is called "total"

    @property
    def operands(self) -> list[str]:
        """The arrays and numbers that it reads, x among them."""
        found = expression.operands(self.before, self.after)
        return [name for name in found if name != NORMALIZED.name]

    def given_h(self) -> "Fusion":
        """The rest of the work, where h stands in the place of x."""
        return Fusion(after=replace(self.after, self.before, X))

    @property
    def reads_x_after_norm(self) -> bool:
        """Other than through h."""
        return X.name in expression.operands(replace(self.after, self.before, _H))

    def to_text(self) -> str:
        return f"{expression.to_text([self.before, self.after])}|{self.stores}"

    @classmethod
    def from_text(cls, text: str) -> Self:
        both, stores = text.split("|")
        before, after = expression.from_text(both)
        return cls(before, after, stores == "True")


class Derivative(NamedTuple):
    """A backward pass. Its expressions read what was kept, and `normalized`, dy and dh."""

    h: Expression
    g: Expression  # the gradient of `normalized`, which does not read dh
    terms: Mapping[str, Expression]  # by operand: its gradient, before it is summed

    @property
    def operands(self) -> list[str]:
        return expression.operands(self.h, self.g, *self.terms.values())


def ends_in_sign_keeping_activation(fusion: Fusion, numbers: Mapping[str, float]) -> bool:
    """Whether the last step's slope can be read off the result."""
    row = ACTIVATIONS.get(fusion.after.primitive)
    if row is None or not row.keeps_sign:
        return False
    return all(numbers.get(slope.name, 0) > 0 for slope in fusion.after.arguments[1:])


@functools.lru_cache(maxsize=1024)
def differentiate(
    fusion: Fusion, trained: tuple[str, ...], keeps_h: bool, keeps_y: bool
) -> Derivative:
    """The terms of x and of the `trained` operands.

    With `keeps_h` the backward pass gets the second result, h, under the name x. That is right
    only if `needs_x` is false.
    """
    found = _in_terms_of_h(fusion, trained, keeps_y)
    h = X if keeps_h else fusion.before
    return Derivative(h, replace(found.g, _H, h), replace_in_all(found.terms, _H, h))


def needs_x(fusion: Fusion, trained: tuple[str, ...], keeps_y: bool) -> bool:
    """Whether the backward pass reads x itself, beside h."""
    return X.name in _in_terms_of_h(fusion, trained, keeps_y).operands


def _in_terms_of_h(fusion: Fusion, trained: tuple[str, ...], keeps_y: bool) -> Derivative:
    after, upstream = replace(fusion.after, fusion.before, _H), DY
    if keeps_y:
        activation = ACTIVATIONS[after.primitive]
        after, *slope = after.arguments
        upstream = activation.gradient(DY, Y, *slope)
    later = gradients([(after, upstream)])
    g = later.pop(NORMALIZED.name, None)

    # h may be read by the norm, by the caller, and by the steps after the norm.
    seeds = [(operand(name), term) for name, term in later.items() if name != _H.name]
    if g is not None or fusion.stores:
        seeds.append((fusion.before, DH))
    if _H.name in later:
        seeds.append((fusion.before, later[_H.name]))
    found = replace_in_all(gradients(seeds), fusion.before, _H)
    terms = {name: found.get(name, ZERO) for name in (X.name, *trained)}
    return Derivative(_H, ZERO if g is None else g, terms)
