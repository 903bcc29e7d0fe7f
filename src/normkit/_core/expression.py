"""An expression is a small graph of elementwise primitives over named operands, as plain data.

Python's operators build one, and so does any function of `SYMBOLIC`. `primitives.py` says what
each primitive means, and `evaluation.py` computes values and gradients.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence

OPERAND, CONSTANT = "operand", "constant"

# A key writes out a shared part each time that it is used, so it could grow exponentially.
_LONGEST_KEY = 1000


class Expression:
    """An expression never changes once it is made. Two that are built alike are equal."""

    def __init__(
        self,
        primitive: str,
        arguments: tuple[Expression, ...] = (),
        name: str = "",
        value: float = 0.0,
    ) -> None:
        self.primitive, self.arguments = primitive, arguments
        self.name, self.value = name, value  # An operand has a name, and a constant a value.
        if primitive == OPERAND:
            key = name
        elif primitive == CONSTANT:
            key = f"{value}"
        else:
            key = primitive + "(" + ", ".join([each.key for each in arguments]) + ")"
        if len(key) > _LONGEST_KEY:
            key = f"{primitive}#{hashlib.sha256(key.encode()).hexdigest()}"
        self.key: str = key

    def __repr__(self) -> str:
        return self.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Expression | float) -> Expression:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expression:
        return apply("add", other, self)

    def __sub__(self, other: Expression | float) -> Expression:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expression:
        return apply("sub", other, self)

    def __mul__(self, other: Expression | float) -> Expression:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expression:
        return apply("mul", other, self)

    def __truediv__(self, other: Expression | float) -> Expression:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expression:
        return apply("div", other, self)

    def __neg__(self) -> Expression:
        return apply("neg", self)

    def __lt__(self, other: Expression | float) -> Expression:
        return apply("lt", self, other)

    def __le__(self, other: Expression | float) -> Expression:
        return apply("le", self, other)

    def __gt__(self, other: Expression | float) -> Expression:
        return apply("lt", other, self)

    def __ge__(self, other: Expression | float) -> Expression:
        return apply("le", other, self)


def operand(name: str) -> Expression:
    """Names an array, or a number that is a kernel's argument and so compiles nothing new."""
    return Expression(OPERAND, name=name)


def constant(value: float) -> Expression:
    """Returns the node for a number that is compiled into the kernel."""
    return Expression(CONSTANT, value=float(value))


def apply(primitive: str, *arguments: Expression | float) -> Expression:
    given = [each if isinstance(each, Expression) else constant(each) for each in arguments]
    return Expression(primitive, tuple(given))


ZERO, ONE = constant(0), constant(1)


class _Symbolic:
    """A namespace, as a framework's or a device's is. `SYMBOLIC.sin(x)` builds a node."""

    def __getattr__(self, primitive: str) -> Callable[..., Expression]:
        return lambda *arguments: apply(primitive, *arguments)


SYMBOLIC = _Symbolic()


def rounded(value: Expression, dtype: str) -> Expression:
    """Rounds the value as a cast to `dtype` and back would. No arithmetic is wider than float64."""
    return value if dtype == "float64" else apply(f"round_to_{dtype}", value)


def nodes(*results: Expression) -> list[Expression]:
    """Lists each distinct node once, after its arguments."""
    found: dict[str, Expression] = {}

    def visit(node: Expression) -> None:
        if node.key not in found:
            for argument in node.arguments:
                visit(argument)
            found[node.key] = node

    for result in results:
        visit(result)
    return list(found.values())


def operands(*results: Expression) -> list[str]:
    return [node.name for node in nodes(*results) if node.primitive == OPERAND]


def operation_count(*results: Expression) -> int:
    return len([node for node in nodes(*results) if node.arguments])


def contains(whole: Expression, part: Expression) -> bool:
    return part.key in [node.key for node in nodes(whole)]


def replace(whole: Expression, part: Expression, new: Expression) -> Expression:
    """Returns `whole` with `new` in the place of every `part`."""
    rebuilt = {part.key: new}
    for node in nodes(whole):
        if node.key not in rebuilt:
            arguments = tuple([rebuilt[each.key] for each in node.arguments])
            rebuilt[node.key] = Expression(node.primitive, arguments, node.name, node.value)
    return rebuilt[whole.key]


def substitute(whole: Expression, new: Mapping[str, Expression]) -> Expression:
    """Returns the expression with all these operands replaced at once."""
    built: dict[Expression, Expression] = {}
    for node in nodes(whole):
        if node.arguments:
            built[node] = Expression(node.primitive, tuple(built[each] for each in node.arguments))
        else:
            built[node] = new.get(node.name, node)
    return built[whole]


def replace_in_all(
    wholes: Mapping[str, Expression], part: Expression, new: Expression
) -> dict[str, Expression]:
    return {name: replace(whole, part, new) for name, whole in wholes.items()}


def to_text(results: Sequence[Expression]) -> str:
    """Writes a row for each node, and a last one for the results. Nodes are named by their rows.

    `torch.compile` traces this function, and it could not trace `json`.
    """
    listed = nodes(*results)
    places = {node.key: str(place) for place, node in enumerate(listed)}
    rows = [
        [node.primitive, *([places[each.key] for each in node.arguments] or [node.key])]
        for node in listed
    ]
    rows.append([places[result.key] for result in results])
    return ";".join([" ".join(row) for row in rows])


def from_text(text: str) -> list[Expression]:
    *rows, results = [row.split() for row in text.split(";")]
    built: list[Expression] = []
    for primitive, *rest in rows:
        if primitive == OPERAND:
            built.append(operand(rest[0]))
        elif primitive == CONSTANT:
            built.append(constant(float(rest[0])))
        else:
            built.append(apply(primitive, *(built[int(place)] for place in rest)))
    return [built[int(place)] for place in results]
