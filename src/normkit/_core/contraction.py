"""Keeps a device's compiler from contracting two steps of an expression into one operation.

A fused multiply-add does not round its product. So `x * x - square` would leave that rounding
error where the framework's separate operators leave zero, and its root could be NaN.
"""

from collections.abc import Collection

from normkit._core import expression
from normkit._core.expression import SYMBOLIC as xp
from normkit._core.expression import Expression
from normkit._core.fusion import NORMALIZED
from normkit._core.primitives import PRIMITIVES


def round_each_step(
    whole: Expression, parameters: Collection[str], normalized_is_a_product: bool
) -> Expression:
    """Puts a barrier after each step that may end in a product.

    Only `normalized * weight + bias` stays one operation, if both read nothing but `parameters`.
    """

    def is_parameter(node: Expression) -> bool:
        return set(expression.operands(node)) <= set(parameters)

    def applies_weight(node: Expression) -> bool:
        factors = [each for each in node.arguments if each != NORMALIZED]
        return node.primitive == "mul" and len(factors) == 1 and is_parameter(factors[0])

    def as_read_by(reader: Expression, argument: Expression) -> Expression:
        if argument == NORMALIZED and normalized_is_a_product and reader.primitive != "mul":
            return xp.barrier(argument)
        adds_bias = reader.primitive == "add" and any(map(is_parameter, reader.arguments))
        if adds_bias and applies_weight(argument):
            return without_last_barrier(built[argument])
        return built[argument]

    built: dict[Expression, Expression] = {}
    for node in expression.nodes(whole):
        built[node] = node
        if node.arguments:
            step = expression.apply(node.primitive, *(as_read_by(node, a) for a in node.arguments))
            built[node] = xp.barrier(step) if PRIMITIVES[node.primitive].ends_in_product else step
    return built[whole]


def without_last_barrier(whole: Expression) -> Expression:
    return whole.arguments[0] if whole.primitive == "barrier" else whole
