"""The primitives of expressions. Kernels on both devices, and the fallbacks, read this table.

A row has two formulas:

- `value(xp, *arguments)` runs in any namespace: on tensors, SIMD vectors or Triton's symbols.
- `gradients(g, y, *arguments)` gives each argument's gradient, or None, from the gradient g of
  the result y. It runs on expressions, so a backward pass is made of primitives too.

At kinks, ties and NaN the gradients are PyTorch's. Where one is zero, `where` selects that zero,
since a product with zero would let an infinite or NaN gradient pass.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from normkit._core.activations import ACTIVATIONS, normal_density
from normkit._core.expression import SYMBOLIC as xp
from normkit._core.expression import Expression

Gradients = Sequence[Expression | None]


class Primitive(NamedTuple):
    arity: int
    value: Callable[..., Any]
    gradients: Callable[..., Gradients] | None = None
    """None for a condition, and for `detach`."""
    takes_numbers: bool = False
    """Whether `value` accepts a Python number beside a value of its namespace."""
    is_condition: bool = False
    """Whether its result is true or false. Only `where` and the logical primitives take those."""


def _operator(function: Callable[..., Any], gradients: Callable[..., Gradients]) -> Primitive:
    return Primitive(2, lambda xp, a, b: function(a, b), gradients, takes_numbers=True)


def _condition(arity: int, value: Callable[..., Any]) -> Primitive:
    return Primitive(arity, value, takes_numbers=True, is_condition=True)


def _function(name: str, slope: Callable[[Expression, Expression], Expression]) -> Primitive:
    """One that each namespace provides. `slope(y, x)` is its derivative."""
    return Primitive(1, lambda xp, x: getattr(xp, name)(x), lambda g, y, x: [g * slope(y, x)])


def _rounding(dtype: str) -> Primitive:
    return Primitive(1, lambda xp, x: xp.rounded(x, dtype), lambda g, y, x: [g])


def _activation(name: str) -> Primitive:
    """A fallback calls the framework's own function, and a kernel evaluates the row's formula."""
    row = ACTIVATIONS[name]
    return Primitive(
        arity=1 if row.parameter is None else 2,
        value=lambda xp, *arguments: xp.activate(name, *arguments),
        gradients=lambda g, y, z, *slope: [row.gradient(g, z, *slope), *(None for _ in slope)],
        takes_numbers=True,
    )


def _sign(y: Expression, x: Expression) -> Expression:
    return xp.where(x > 0, 1.0, xp.where(x < 0, -1.0, 0.0))


def _share_of_larger(g: Expression, own: Expression, other: Expression) -> Expression:
    """The gradient that `own` gets from max(own, other). A tie halves it."""
    return xp.where(own < other, 0.0, xp.where(xp.eq(own, other), g * 0.5, g))


def _pow_gradients(g: Expression, y: Expression, base: Expression, power: Expression) -> Gradients:
    is_flat_in_power = xp.logical_and(xp.eq(base, 0.0), power >= 0)
    return [
        xp.where(xp.eq(power, 0.0), 0.0, g * (power * xp.pow(base, power - 1))),
        g * xp.where(is_flat_in_power, 0.0, y * xp.log(base)),
    ]


PRIMITIVES: dict[str, Primitive] = {
    "add": _operator(operator.add, lambda g, y, a, b: [g, g]),
    "sub": _operator(operator.sub, lambda g, y, a, b: [g, -g]),
    "mul": _operator(operator.mul, lambda g, y, a, b: [g * b, g * a]),
    "div": _operator(operator.truediv, lambda g, y, a, b: [g / b, -g * (y / b)]),
    "neg": Primitive(1, lambda xp, x: -x, lambda g, y, x: [-g]),
    "abs": Primitive(1, lambda xp, x: abs(x), lambda g, y, x: [g * _sign(y, x)]),
    "detach": Primitive(1, lambda xp, x: xp.constant(x)),
    "lt": _condition(2, lambda xp, a, b: a < b),
    "le": _condition(2, lambda xp, a, b: a <= b),
    "eq": _condition(2, lambda xp, a, b: (a <= b) & (a >= b)),
    "logical_and": _condition(2, lambda xp, a, b: a & b),
    "logical_or": _condition(2, lambda xp, a, b: a | b),
    "logical_not": _condition(1, lambda xp, a: ~a),
    "where": Primitive(
        3,
        lambda xp, condition, a, b: xp.where(condition, a, b),
        lambda g, y, condition, a, b: [
            None,
            xp.where(condition, g, 0.0),
            xp.where(condition, 0.0, g),
        ],
        takes_numbers=True,
    ),
    # Where neither is the larger, one is NaN, and so is their sum.
    "maximum": Primitive(
        2,
        lambda xp, a, b: xp.where(a >= b, a, xp.where(a < b, b, a + b)),
        lambda g, y, a, b: [_share_of_larger(g, a, b), _share_of_larger(g, b, a)],
    ),
    "minimum": Primitive(
        2,
        lambda xp, a, b: xp.where(a <= b, a, xp.where(a > b, b, a + b)),
        lambda g, y, a, b: [_share_of_larger(g, b, a), _share_of_larger(g, a, b)],
    ),
    # `clamp_min` and `clamp_max`, for a limit that is not NaN. The gradient passes at the limit.
    "at_least": Primitive(
        2,
        lambda xp, x, limit: xp.at_least(x, limit),
        lambda g, y, x, limit: [xp.where(x >= limit, g, 0.0), xp.where(x < limit, g, 0.0)],
    ),
    "at_most": Primitive(
        2,
        lambda xp, x, limit: xp.at_most(x, limit),
        lambda g, y, x, limit: [xp.where(x <= limit, g, 0.0), xp.where(x > limit, g, 0.0)],
    ),
    "pow": Primitive(2, lambda xp, base, power: xp.pow(base, power), _pow_gradients),
    "sqrt": _function("sqrt", lambda y, x: 0.5 / y),
    "rsqrt": _function("rsqrt", lambda y, x: -0.5 * (y * y * y)),
    "exp": _function("exp", lambda y, x: y),
    "exp2": _function("exp2", lambda y, x: y * math.log(2)),
    "log": _function("log", lambda y, x: 1 / x),
    "sin": _function("sin", lambda y, x: xp.cos(x)),
    "cos": _function("cos", lambda y, x: -xp.sin(x)),
    "tanh": _function("tanh", lambda y, x: 1 - y * y),
    "sigmoid": _function("sigmoid", lambda y, x: y * (1 - y)),
    "erf": _function("erf", lambda y, x: xp.exp(-(x * x)) * (2 / math.sqrt(math.pi))),
    "normal_cdf": _function("normal_cdf", lambda y, x: normal_density(x)),
    **{f"round_to_{dtype}": _rounding(dtype) for dtype in ("float16", "bfloat16", "float32")},
    **{name: _activation(name) for name in ACTIVATIONS},
}
