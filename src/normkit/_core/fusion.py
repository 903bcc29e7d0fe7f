"""Describes what a call computes around its norm, and derives the backward pass from that.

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
"""This is the gradient of h through the norm, plus that of the second result if h is one."""

_H = operand("h")

MOST_TENSORS, MOST_NUMBERS, MOST_OPERATIONS = 8, 8, 32
"""These limit one call's expressions, beside x. Larger ones would spill registers, and take long
to compile."""
TENSORS = tuple(f"t{index}" for index in range(MOST_TENSORS))
NUMBERS = tuple(f"n{index}" for index in range(MOST_NUMBERS))


class Fusion(NamedTuple):
    before: Expression = X
    after: Expression = NORMALIZED
    stores: bool = False  # If this is true, h is a second result, which is called "total".

    @property
    def operands(self) -> list[str]:
        """The names of the arrays and numbers that the fusion reads, x among them."""
        found = expression.operands(self.before, self.after)
        return [name for name in found if name != NORMALIZED.name]

    def given_h(self) -> "Fusion":
        """Returns the fusion that remains once h is known, with h under the name x."""
        return Fusion(after=replace(self.after, self.before, X))

    @property
    def reads_x_after_norm(self) -> bool:
        """This says whether `after` reads x other than through h."""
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
    g: Expression  # This is the gradient of `normalized`, and does not read dh.
    terms: Mapping[str, Expression]  # Each operand's term is its gradient before it is summed.

    @property
    def operands(self) -> list[str]:
        return expression.operands(self.h, self.g, *self.terms.values())


def ends_in_sign_keeping_activation(fusion: Fusion, numbers: Mapping[str, float]) -> bool:
    """Returns whether the last step is an activation whose slope can be read off the result."""
    row = ACTIVATIONS.get(fusion.after.primitive)
    if row is None or not row.keeps_sign:
        return False
    return all(numbers.get(slope.name, 0) > 0 for slope in fusion.after.arguments[1:])


@functools.lru_cache(maxsize=1024)
def differentiate(
    fusion: Fusion, trained: tuple[str, ...], keeps_h: bool, keeps_y: bool
) -> Derivative:
    """Derives the backward pass, with a term for x and for each `trained` operand.

    With `keeps_h` the backward pass gets the second result, h, under the name x. That is right
    only if `needs_x` is false.
    """
    found = _in_terms_of_h(fusion, trained, keeps_y)
    h = X if keeps_h else fusion.before
    return Derivative(h, replace(found.g, _H, h), replace_in_all(found.terms, _H, h))


def needs_x(fusion: Fusion, trained: tuple[str, ...], keeps_y: bool) -> bool:
    """Returns whether the backward pass reads x itself, beside h."""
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
