"""Finds the parts of a fusion that a norm over positions need not compute for each element.

Such a kernel has coefficients for each sample and channel. What is added to x before the norm
only moves the center, and affine steps after it only change the factor and the addend:

    h = early + offset      normalized = norm(h) · factor + addend      y = late(normalized)
"""

from collections.abc import Collection
from typing import NamedTuple

from normkit._core import expression
from normkit._core.expression import ONE, ZERO, Expression
from normkit._core.fusion import NORMALIZED, Fusion, X


class Hoisted(NamedTuple):
    offset: Expression = ZERO
    factor: Expression = ONE
    addend: Expression = ZERO


def hoist(
    fusion: Fusion, offsets: Collection[str], coefficients: Collection[str], summed: Collection[str]
) -> tuple[Hoisted, Fusion]:
    """Returns the hoisted parts, and the fusion with `late` in the place of `after`.

    The first two collections have the operands that may go into each part. `summed` has those
    whose gradient is summed over positions. Either the coefficients give all such gradients after
    the norm, or none: two kinds of partial sums would cost more code than a few products cost time.
    """
    offset = _offset(fusion, offsets)
    part, factor, addend = _affine_part(fusion.after, coefficients)
    late = expression.replace(fusion.after, part, NORMALIZED)
    hoisted = set(expression.operands(factor, addend))
    before = [] if offset != ZERO else [fusion.before]
    left = set(expression.operands(late, *before))
    if left & set(summed) or hoisted & set(expression.operands(offset)):
        return Hoisted(offset), fusion
    return Hoisted(offset, factor, addend), fusion._replace(after=late)


def _offset(fusion: Fusion, allowed: Collection[str]) -> Expression:
    before = fusion.before
    if before.primitive != "add" or X not in before.arguments or fusion.stores:
        return ZERO
    first, second = before.arguments
    other = second if first == X else first
    return other if set(expression.operands(other)) <= set(allowed) else ZERO


def _affine_part(
    after: Expression, allowed: Collection[str]
) -> tuple[Expression, Expression, Expression]:
    """Returns the last affine node that reads the norm's result, with its factor and addend."""
    listed = expression.nodes(after)
    part, factor, addend = NORMALIZED, ONE, ZERO
    while True:
        readers = [node for node in listed if part in node.arguments]
        if len(readers) != 1 or readers[0].primitive not in ("add", "mul"):
            return part, factor, addend
        first, second = readers[0].arguments
        other = second if first == part else first
        if not set(expression.operands(other)) <= set(allowed):
            return part, factor, addend
        part = readers[0]
        if part.primitive == "add":
            addend = other if addend == ZERO else addend + other
        else:
            factor = other if factor == ONE else factor * other
            addend = ZERO if addend == ZERO else addend * other
