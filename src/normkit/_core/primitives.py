"""This table defines the primitives of expressions, for both devices and the fallbacks.

A row has two formulas:

- `value(xp, *arguments)` runs in any namespace: on tensors, SIMD vectors or Triton's symbols.
- `gradients(g, y, *arguments)` gives each argument's gradient, or None, from the gradient g of
  the result y. It runs on expressions, so a backward pass is made of primitives too.

At kinks, ties and NaN the gradients are PyTorch's. Where one is zero, `where` selects that zero,
since a product with zero would let an infinite or NaN gradient pass.

Each primitive rounds its result, as the framework's operator does. Only the `inner_` ones are parts
of a larger step, which a device may contract with a sum, or estimate.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from normkit._core import expression
from normkit._core.activations import ACTIVATIONS, normal_density
from normkit._core.expression import SYMBOLIC as xp
from normkit._core.expression import Expression

Gradients = Sequence[Expression | None]


class Primitive(NamedTuple):
    arity: int
    value: Callable[..., Any]
    gradients: Callable[..., Gradients] | None = None
    """A condition, `detach` and `barrier` have no gradients."""
    takes_numbers: bool = False
    """If this is true, `value` accepts a Python number beside a value of its namespace."""
    is_condition: bool = False
    """A condition's result is true or false. Only `where` and the logical primitives take one."""
    ends_in_product: bool = False
    """A device may compute such a primitive with an inexact last product. See `contraction.py`."""


def _operator(function: Callable[..., Any], gradients: Callable[..., Gradients]) -> Primitive:
    return Primitive(2, lambda xp, a, b: function(a, b), gradients, takes_numbers=True)


def _condition(arity: int, value: Callable[..., Any]) -> Primitive:
    return Primitive(arity, value, takes_numbers=True, is_condition=True)


def _function(
    name: str,
    gradient: Callable[[Expression, Expression, Expression], Expression],
    ends_in_product: bool = True,
) -> Primitive:
    """Returns the row of a function that each namespace provides. `gradient` takes g, y and x."""
    return Primitive(
        1,
        lambda xp, x: getattr(xp, name)(x),
        lambda g, y, x: [gradient(g, y, x)],
        ends_in_product=ends_in_product,
    )


def _rounding(dtype: str) -> Primitive:
    return Primitive(1, lambda xp, x: xp.rounded(x, dtype), lambda g, y, x: [g])


def _activation(name: str) -> Primitive:
    """A fallback calls the framework's own function, and a kernel evaluates the row's formula."""
    row = ACTIVATIONS[name]

    def gradients(g: Expression, y: Expression, z: Expression, *number: Expression) -> Gradients:
        return [_as_one_step(row.gradient(g, z, *number), g, z), *(None for _ in number)]

    return Primitive(
        arity=1 if row.parameter is None else 2,
        value=lambda xp, *arguments: xp.activate(name, *arguments),
        gradients=gradients,
        takes_numbers=True,
        ends_in_product=name not in ("relu", "relu6"),
    )


def _as_one_step(gradient: Expression, g: Expression, z: Expression) -> Expression:
    """Turns the products and quotients within an activation's slope into `inner_` ones."""
    built = {node: node for node in expression.nodes(g, z)}
    for node in expression.nodes(gradient):
        if node not in built and node.arguments:
            is_inner = node.primitive in ("mul", "div") and g not in node.arguments
            primitive = f"inner_{node.primitive}" if is_inner else node.primitive
            built[node] = expression.apply(primitive, *(built.get(a, a) for a in node.arguments))
    return built[gradient]


def _sign(y: Expression, x: Expression) -> Expression:
    return xp.where(x > 0, 1.0, xp.where(x < 0, -1.0, 0.0))


def _share_of_larger(g: Expression, own: Expression, other: Expression) -> Expression:
    """Returns the gradient that `own` gets from max(own, other). A tie halves it."""
    return xp.where(own < other, 0.0, xp.where(xp.eq(own, other), g * 0.5, g))


def _clamp(bound: str, passes: Callable[[Any, Any], Any]) -> Primitive:
    """Returns a row like `bound`, whose limit is a number that may be NaN, and then is the result.

    `passes(x, limit)` says where the gradient passes.
    """

    def value(xp: Any, x: Any, limit: Any) -> Any:
        clamped = xp.where(limit <= limit, getattr(xp, bound)(x, limit), limit)
        # A kernel drops this choice.
        return xp.where(passes(x, limit), clamped, xp.constant(clamped))

    return Primitive(2, value, lambda g, y, x, limit: [xp.where(passes(x, limit), g, 0.0), None])


def _pow_gradients(g: Expression, y: Expression, base: Expression, power: Expression) -> Gradients:
    is_flat_in_power = xp.logical_and(xp.eq(base, 0.0), power >= 0)
    return [
        xp.where(xp.eq(power, 0.0), 0.0, g * (power * xp.pow(base, power - 1))),
        g * xp.where(is_flat_in_power, 0.0, y * xp.log(base)),
    ]


def _fixed_power_gradients(
    g: Expression, y: Expression, x: Expression, power: Expression
) -> Gradients:
    return [g * (power * xp.fixed_power(x, power.value - 1)), None]


def power_by_formula(xp: Any, x: Any, power: float) -> Any:
    """Computes a device's `fixed_power`, for the back end's powers and those in their slopes."""
    if power == 0.5:
        return xp.sqrt(x)
    if power == -0.5:
        return xp.rsqrt(x)
    if power == -2:
        return xp.divide(1.0, x * x)
    if power == -3:
        return xp.divide(xp.divide(1.0, x * x), x)
    assert power == -1.5, power
    root = xp.rsqrt(xp.where(x > -math.inf, x + 0.0, -x))  # C's `pow` takes −0 and −∞ as positive.
    return root * root * root


def _full_exp2(xp: Any, x: Any) -> Any:
    """A device's own `exp2` may flush subnormal results, and overflow half an octave early."""
    is_low, is_high = x < -64, x > 64
    y = xp.exp2(xp.where(is_low, x + 64, xp.where(is_high, x - 64, x)))
    return xp.where(is_low, y * 2.0**-64, xp.where(is_high, y * 2.0**64, y))


_PRODUCT = _operator(operator.mul, lambda g, y, a, b: [g * b, g * a])
_QUOTIENT = _operator(operator.truediv, lambda g, y, a, b: [g / b, -g * (y / b)])
_EXP2 = _function("exp2", lambda g, y, x: g * y * math.log(2), ends_in_product=False)

PRIMITIVES: dict[str, Primitive] = {
    "add": _operator(operator.add, lambda g, y, a, b: [g, g]),
    "sub": _operator(operator.sub, lambda g, y, a, b: [g, -g]),
    "mul": _PRODUCT._replace(ends_in_product=True),
    "div": _QUOTIENT._replace(value=lambda xp, a, b: xp.divide(a, b)),
    # This is a · b + c, rounded only once where the processor can do that.
    "multiply_add": Primitive(
        3, lambda xp, a, b, c: xp.multiply_add(a, b, c), lambda g, y, a, b, c: [g * b, g * a, g]
    ),
    "inner_mul": _PRODUCT,
    "inner_div": _QUOTIENT,
    # A barrier changes no value. Only kernels get one, so that no sum takes in a product.
    "barrier": Primitive(1, lambda xp, x: xp.barrier(x)),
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
    "maximum": Primitive(
        2,
        lambda xp, a, b: xp.maximum(a, b),
        lambda g, y, a, b: [_share_of_larger(g, a, b), _share_of_larger(g, b, a)],
    ),
    "minimum": Primitive(
        2,
        lambda xp, a, b: xp.minimum(a, b),
        lambda g, y, a, b: [_share_of_larger(g, b, a), _share_of_larger(g, a, b)],
    ),
    # `at_least` and `at_most` take a limit that is not NaN. The gradient passes at the limit.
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
    "clamp_min": _clamp("at_least", operator.ge),
    "clamp_max": _clamp("at_most", operator.le),
    "strict_clamp_min": _clamp("at_least", operator.gt),
    "strict_clamp_max": _clamp("at_most", operator.lt),
    "pow": Primitive(
        2, lambda xp, base, power: xp.pow(base, power), _pow_gradients, ends_in_product=True
    ),
    # This is PyTorch's `x ** power`, for a constant power of −2, −1/2 or 1/2.
    "fixed_power": Primitive(
        2,
        lambda xp, x, power: xp.fixed_power(x, power),
        _fixed_power_gradients,
        takes_numbers=True,
        ends_in_product=True,
    ),
    "sqrt": _function("sqrt", lambda g, y, x: g / (2 * y), ends_in_product=False),
    "rsqrt": _function("rsqrt", lambda g, y, x: -0.5 * g * (y * y * y), ends_in_product=False),
    "exp": _function("exp", lambda g, y, x: g * y),
    "exp2": _EXP2,
    "full_exp2": _EXP2._replace(value=_full_exp2, ends_in_product=True),
    "log": _function("log", lambda g, y, x: g / x),
    "sin": _function("sin", lambda g, y, x: g * xp.cos(x)),
    "cos": _function("cos", lambda g, y, x: g * -xp.sin(x)),
    "tanh": _function("tanh", lambda g, y, x: g * xp.multiply_add(-y, y, 1.0)),
    "sigmoid": _function("sigmoid", lambda g, y, x: g * (1 - y) * y, ends_in_product=False),
    "erf": _function("erf", lambda g, y, x: xp.exp(-(x * x)) * (2 / math.sqrt(math.pi)) * g),
    "normal_cdf": _function(
        "normal_cdf", lambda g, y, x: g * normal_density(x), ends_in_product=False
    ),
    **{f"round_to_{dtype}": _rounding(dtype) for dtype in ("float16", "bfloat16", "float32")},
    **{name: _activation(name) for name in ACTIVATIONS},
}
