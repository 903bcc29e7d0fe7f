"""The one table from canonical operations to expressions. Norms, sums and maps all read it."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from normkit._core.activations import OFFERED
from normkit._core.expression import SYMBOLIC as xp
from normkit._core.expression import Expression, apply, rounded
from normkit.torch._graph import operations
from normkit.torch._graph.values import (
    dtype_of,
    has_known_sizes,
    is_float,
    is_number,
    shape_of,
    value,
)
from normkit.torch._operators.arguments import dtype_name

Row = Callable[..., Expression]
"""A row takes the operation's arguments by name, as expressions."""


def _unary(primitive: str) -> Row:
    return lambda input: apply(primitive, input)


def _binary(primitive: str) -> Row:
    return lambda input, other: apply(primitive, input, other)


def _add(input: Expression, other: Expression, alpha: Expression | None = None) -> Expression:
    """Adds with a single rounding after `alpha`, as PyTorch does here and in `addcmul`."""
    return input + other if alpha is None else xp.multiply_add(other, alpha, input)


def _sub(input: Expression, other: Expression, alpha: Expression | None = None) -> Expression:
    return input - other if alpha is None else _add(input, other, -alpha)


def _addcmul(
    input: Expression, tensor1: Expression, tensor2: Expression, value: Expression | None = None
) -> Expression:
    return xp.multiply_add(tensor1 if value is None else tensor1 * value, tensor2, input)


def _clamp(lower: str, upper: str) -> Row:
    def row(
        input: Expression, min: Expression | None = None, max: Expression | None = None
    ) -> Expression:
        raised = input if min is None else apply(lower, input, min)
        return raised if max is None else apply(upper, raised, max)

    return row


_inclusive_clamp = _clamp("clamp_min", "clamp_max")
_strict_clamp = _clamp("strict_clamp_min", "strict_clamp_max")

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
    **{name: _unary(name) for name in ("neg", "abs", "sqrt", "rsqrt", "exp", "log")},
    **{name: _unary(name) for name in ("sin", "cos", "tanh", "sigmoid", "erf", *OFFERED)},
    **{name: _binary(name) for name in ("mul", "div", "maximum", "minimum")},
    **dict.fromkeys(("to", "expand"), lambda input: input),
    "add": _add,
    "sub": _sub,
    "rsub": lambda input, other, alpha=None: _sub(other, input, alpha),
    "addcmul": _addcmul,
    "exp2": _unary("full_exp2"),
    "square": lambda input: input * input,
    "cube": lambda input: input * input * input,
    "reciprocal": lambda input: 1 / input,
    "rsquare": lambda input: xp.fixed_power(input, -2),
    "pow": lambda input, exponent: xp.pow(input, exponent),
    # Before 2.14, PyTorch passes the gradient on at the limits too.
    "clamp": _inclusive_clamp if torch.__version__ < "2.14" else _strict_clamp,
    "hardtanh": lambda input, min_val, max_val: _strict_clamp(input, min_val, max_val),
    "hardsigmoid": lambda input: (_strict_clamp(input, -3, 3) + 3) / 6,
    "leaky_relu": lambda input, negative_slope: xp.leaky_relu(input, negative_slope),
    "elu": lambda input, alpha: xp.elu(input, alpha),
    "where": lambda condition, input, other: xp.where(condition, input, other),
    "masked_fill": lambda input, mask, value: xp.where(mask, value, input),
    **COMPARISONS,
    **LOGIC,
}
CONDITIONS = "condition", "mask"
"""These parameters are true or false, as all those of `LOGIC` are."""
_ONLY_NUMBERS = "clamp", "hardtanh", "leaky_relu", "elu"
"""After its input, each of these rows takes only numbers."""
_ROOTS = {"sqrt": 0.5, "rsqrt": -0.5}


def _is_spelled_as_a_power(node: Node) -> bool:
    return "pow" in operations.spelled_name(node)


def _is_reflected(node: Node) -> bool:
    """Returns whether the node is `*` or `/` with a number on its left, such as `2 / x`."""
    operators = operator.mul, operator.imul, operator.truediv, operator.itruediv
    return node.target in operators and is_number(node.args[0])


def row_for(node: Node) -> Row:
    """Returns the operation's row, or another where PyTorch's steps depend on spelling or dtype."""
    name, dtype = operations.read(node).name, dtype_of(node)

    def in_between(step: Expression) -> Expression:
        return rounded(step, dtype_name(dtype)) if dtype.itemsize == 2 else step

    if name in _ROOTS and _is_spelled_as_a_power(node):
        return lambda input: xp.fixed_power(input, _ROOTS[name])
    if name == "div" and _is_reflected(node):
        return lambda input, other: in_between(1 / other) * input
    if name == "cube" and not _is_float16_on_a_cpu(node):
        return lambda input: in_between(input * input) * input
    return ROWS[name]


def _is_float16_on_a_cpu(node: Node) -> bool:
    """Returns whether PyTorch has no special powers for the node, and calls C's `pow` instead."""
    return dtype_of(node) == torch.float16 and value(node).device.type == "cpu"


def common_dtype(node: Node) -> torch.dtype:
    """Returns the dtype to which PyTorch converts a step's operands."""
    name, arguments, in_place = operations.read(node)
    if not in_place and name not in COMPARISONS and name not in LOGIC:
        return dtype_of(node)
    sides: list[Any] = [1.0 if is_number(each) else value(each) for each in arguments.values()]
    dtypes = [torch.result_type(sides[0], side) for side in sides[1:]]
    return functools.reduce(torch.promote_types, dtypes) if dtypes else sides[0].dtype


def stays_float32(node: Node, parameter: str) -> bool:
    """Returns whether PyTorch reads this argument of a 16-bit step without rounding it."""
    name, arguments, _ = operations.read(node)
    argument = arguments[parameter]
    if name in ("leaky_relu", "elu", "hardtanh") or (name, parameter) == ("addcmul", "value"):
        return True
    if value(node).device.type != "cpu":
        return is_number(argument) and name in ("add", "sub", "rsub", "mul", "div")
    is_second = parameter == ("input" if _is_reflected(node) else "other")
    is_scalar = is_number(argument) or math.prod(shape_of(argument)) == 1
    return name in ("mul", "div") and is_second and is_scalar


@functools.cache
def _fits(name: str, parameters: tuple[str, ...]) -> bool:
    try:
        inspect.signature(ROWS[name]).bind(**dict.fromkeys(parameters))
    except TypeError:
        return False
    return True


def is_elementwise(node: Node) -> bool:
    """Returns whether the table has a row for the node, with these arguments."""
    name, arguments, _ = operations.read(node)
    if name not in ROWS or not _fits(name, tuple(arguments)) or not has_known_sizes(node):
        return False
    for parameter, argument in arguments.items():
        takes_tensor = parameter == "input" or name not in _ONLY_NUMBERS
        if not is_number(argument) and not (takes_tensor and _is_operand(argument)):
            return False
    if name in COMPARISONS:
        return value(node).dtype == torch.bool and any(map(is_float, arguments.values()))
    if name in LOGIC:
        return value(node).dtype == torch.bool
    if name == "expand":  # One that adds nothing is a second name for a tensor that may change.
        return is_float(node) and shape_of(arguments["input"]) != shape_of(node)
    return is_float(node) and not _is_a_power_unlike_pytorchs(node)


def _is_a_power_unlike_pytorchs(node: Node) -> bool:
    name, arguments, _ = operations.read(node)
    if name == "pow":
        # PyTorch has special ways for 0 and other exponents, and a changing number may become one.
        exponent = arguments["exponent"]
        may_be_special = is_number(exponent) and (isinstance(exponent, Node) or exponent == 0)
        # Kernels have no type wider than float64 for the logarithm, so 2 ** 3 would not be 8.
        return may_be_special or dtype_of(node) == torch.float64
    if name in _ROOTS:
        return _is_spelled_as_a_power(node) and _is_float16_on_a_cpu(node)
    return name == "rsquare" and dtype_of(node).itemsize == 2  # PyTorch may round the square.


def _is_operand(argument: object) -> bool:
    if not has_known_sizes(argument):
        return False
    dtype = value(argument).dtype
    return is_float(argument) or dtype in (torch.bool, torch.uint8, torch.int32, torch.int64)


def tensors_of(node: Node) -> list[Node]:
    """Returns the tensors whose elements the node reads, and so not the other of `type_as`."""
    arguments = operations.read(node).arguments.values()
    return list(dict.fromkeys(a for a in arguments if isinstance(a, Node) and not is_number(a)))
