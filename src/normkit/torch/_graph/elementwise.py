"""The one table from canonical operations to expressions. Norms, sums and maps all read it."""

import functools
import inspect
from collections.abc import Callable

import torch
from torch.fx import Node

from normkit._core.activations import OFFERED
from normkit._core.expression import SYMBOLIC as xp
from normkit._core.expression import Expression, apply
from normkit.torch._graph import operations
from normkit.torch._graph.values import has_known_sizes, is_float, is_number, shape_of, value

Row = Callable[..., Expression]
"""Takes the operation's arguments by name, as expressions."""


def _unary(primitive: str) -> Row:
    return lambda input: apply(primitive, input)


def _binary(primitive: str) -> Row:
    return lambda input, other: apply(primitive, input, other)


def _times(term: Expression, factor: Expression | None) -> Expression:
    return term if factor is None else term * factor


def _strict_clamp(
    input: Expression, min: Expression | None = None, max: Expression | None = None
) -> Expression:
    """It passes no gradient at the limits, and none at a NaN."""
    raised = input if min is None else xp.where(input <= min, min, xp.at_least(input, min))
    return raised if max is None else xp.where(raised >= max, max, xp.at_most(raised, max))


def _inclusive_clamp(
    input: Expression, min: Expression | None = None, max: Expression | None = None
) -> Expression:
    raised = input if min is None else xp.at_least(input, min)
    return raised if max is None else xp.at_most(raised, max)


COMPARISONS: dict[str, Row] = {
    **{name: _binary(name) for name in ("lt", "le", "eq")},
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "ne": lambda input, other: xp.logical_not(xp.eq(input, other)),
}
LOGIC: dict[str, Row] = {
    **dict.fromkeys(("logical_and", "and_"), _binary("logical_and")),
    **dict.fromkeys(("logical_or", "or_"), _binary("logical_or")),
    **dict.fromkeys(("logical_not", "invert"), _unary("logical_not")),
}
ROWS: dict[str, Row] = {
    **{name: _unary(name) for name in ("neg", "abs", "sqrt", "rsqrt", "exp", "exp2", "log")},
    **{name: _unary(name) for name in ("sin", "cos", "tanh", "sigmoid", "erf", *OFFERED)},
    **{name: _binary(name) for name in ("mul", "div", "maximum", "minimum")},
    **dict.fromkeys(("to", "expand"), lambda input: input),
    "add": lambda input, other, alpha=None: input + _times(other, alpha),
    "sub": lambda input, other, alpha=None: input - _times(other, alpha),
    "rsub": lambda input, other, alpha=None: other - _times(input, alpha),
    "addcmul": lambda input, tensor1, tensor2, value=None: input + _times(tensor1, value) * tensor2,
    "square": lambda input: input * input,
    "cube": lambda input: input * input * input,
    "reciprocal": lambda input: 1 / input,
    "rsquare": lambda input: 1 / (input * input),
    "pow": lambda input, exponent: xp.pow(input, exponent),
    # Before 2.14, PyTorch passes the gradient on at the limits too.
    "clamp": _inclusive_clamp if torch.__version__ < "2.14" else _strict_clamp,
    "hardtanh": lambda input, min_val, max_val: _strict_clamp(input, min_val, max_val),
    "hardsigmoid": lambda input: xp.relu6(input + 3) / 6,
    "leaky_relu": lambda input, negative_slope: xp.leaky_relu(input, negative_slope),
    "where": lambda condition, input, other: xp.where(condition, input, other),
    "masked_fill": lambda input, mask, value: xp.where(mask, value, input),
    **COMPARISONS,
    **LOGIC,
}
CONDITIONS = "condition", "mask"
"""The parameters that are true or false, as all those of `LOGIC` are."""
_ONLY_NUMBERS = "min", "max", "min_val", "max_val", "negative_slope"


@functools.cache
def _fits(name: str, parameters: tuple[str, ...]) -> bool:
    try:
        inspect.signature(ROWS[name]).bind(**dict.fromkeys(parameters))
    except TypeError:
        return False
    return True


def is_elementwise(node: Node) -> bool:
    """Whether the table has a row for it, with these arguments."""
    name, arguments, _ = operations.read(node)
    if name not in ROWS or not _fits(name, tuple(arguments)) or not has_known_sizes(node):
        return False
    for parameter, argument in arguments.items():
        if not is_number(argument) and (parameter in _ONLY_NUMBERS or not _is_operand(argument)):
            return False
    if name in COMPARISONS:
        return value(node).dtype == torch.bool and any(map(is_float, arguments.values()))
    if name in LOGIC:
        return value(node).dtype == torch.bool
    if name == "expand":  # Otherwise it is a second name for a tensor, which may yet be changed.
        return is_float(node) and shape_of(arguments["input"]) != shape_of(node)
    return is_float(node)


def _is_operand(argument: object) -> bool:
    if not has_known_sizes(argument):
        return False
    dtype = value(argument).dtype
    return is_float(argument) or dtype in (torch.bool, torch.uint8, torch.int32, torch.int64)


def tensors_of(node: Node) -> list[Node]:
    """Those whose elements it reads, each once. The other tensor of `type_as` is not among them."""
    arguments = operations.read(node).arguments.values()
    return list(dict.fromkeys(a for a in arguments if isinstance(a, Node) and not is_number(a)))
