"""Evaluates and differentiates expressions, for all kernels and fallbacks."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from normkit._core.arrays import Elementwise, ValueT
from normkit._core.expression import CONSTANT, OPERAND, Expression, nodes
from normkit._core.primitives import PRIMITIVES

Read = Callable[[str], ValueT | float]
"""A reader gives an operand's values by its name. A number may be a Python float."""


def evaluate(
    xp: Elementwise[ValueT], results: Sequence[Expression], read: Read[ValueT]
) -> list[ValueT | float]:
    """Computes the results, and each shared part only once.

    A result is a float only if it is a number itself.
    """
    listed = nodes(*results)
    values = {node.key: read(node.name) for node in listed if node.primitive == OPERAND}
    models = [value for value in values.values() if not isinstance(value, float)]

    def lifted(value: ValueT | float) -> ValueT:
        return xp.number_like(models[0], value) if isinstance(value, float) else value

    for node in listed:
        if node.primitive == CONSTANT:
            values[node.key] = node.value
        elif node.primitive != OPERAND:
            row = PRIMITIVES[node.primitive]
            arguments = [values[each.key] for each in node.arguments]
            # The last two arguments are all of them, except for the condition of `where`.
            has_only_numbers = all(isinstance(each, float) for each in arguments[-2:])
            if has_only_numbers or not row.takes_numbers:
                arguments = [lifted(each) for each in arguments]
            values[node.key] = row.value(xp, *arguments)
    return [values[result.key] for result in results]


def evaluate_named(
    xp: Elementwise[ValueT], results: Mapping[str, Expression], read: Read[ValueT]
) -> dict[str, ValueT | float]:
    return dict(zip(results, evaluate(xp, list(results.values()), read), strict=True))


def gradients(seeds: Iterable[tuple[Expression, Expression]]) -> dict[str, Expression]:
    """Returns the gradient of each operand that the seeds reach.

    A seed is a result with its gradient. The gradients are terms for each element. An operand that
    is broadcast has their sum.
    """
    found: dict[Expression, Expression] = {}

    def add(node: Expression, term: Expression) -> None:
        found[node] = found[node] + term if node in found else term

    for result, gradient in seeds:
        add(result, gradient)
    for node in reversed(nodes(*found)):
        if node in found and node.arguments and (row := PRIMITIVES[node.primitive]).gradients:
            terms = row.gradients(found[node], node, *node.arguments)
            for argument, term in zip(node.arguments, terms, strict=True):
                if term is not None:
                    add(argument, term)
    return {node.name: term for node, term in found.items() if node.primitive == OPERAND}
