"""Each activation is a primitive, whose value and gradient are expressions of the others.

`value(xp, z)` runs in any namespace. `gradient(g, z)` builds the gradient of z from that of the
result. Both take the activation's number last, if it has one.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from normkit._core.arrays import Elementwise, ValueT
from normkit._core.expression import SYMBOLIC, Expression

Choice = str | tuple[str, float] | None
"""Users choose an activation by its name, with a number if it takes one."""

where = SYMBOLIC.where


class Activation(NamedTuple):
    value: Callable[..., Any]
    gradient: Callable[..., Expression]
    function: str  # Both frameworks' `nn.functional` has it under this name.
    module: str  # Both frameworks' `nn` has it under this name.
    keywords: tuple[tuple[str, str], ...] = ()  # These settings select it in the frameworks.
    parameter: str | None = None  # The frameworks take its number by this keyword.
    # Given a positive number, `gradient` may get the result in the place of z.
    keeps_sign: bool = False
    # This names the row for frameworks that take the right slope at the kink.
    from_right: str | None = None


def normal_density(z: Expression) -> Expression:
    """Returns the standard normal density.

    The CPU's `normal_cdf` has the same exponential, so a kernel computes it once for both.
    """
    return SYMBOLIC.exp2(z * z * (-0.5 / math.log(2))) * (1 / math.sqrt(2 * math.pi))


def _relu6(xp: Elementwise[ValueT], z: ValueT) -> ValueT:
    return xp.at_most(xp.at_least(z, 0.0), 6.0)


def _silu_gradient(g: Expression, z: Expression) -> Expression:
    gate = SYMBOLIC.sigmoid(z)
    return g * (gate * (1 + z * (1 - gate)))


_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _gelu_tanh_gate(xp: Elementwise[ValueT], z: ValueT) -> tuple[ValueT, ValueT]:
    """Returns the gate (1 + tanh(u)) / 2, which is the sigmoid of 2u, and the clipped z².

    The gate is 0 or 1 long before the square is clipped.
    """
    square = xp.at_most(z * z, 1e4)
    return xp.sigmoid(z * (_LINEAR + _CUBIC * square)), square


def _gelu_tanh_gradient(g: Expression, z: Expression) -> Expression:
    gate, square = _gelu_tanh_gate(SYMBOLIC, z)
    return g * (gate + z * gate * (1 - gate) * (_LINEAR + 3 * _CUBIC * square))


def _mish_parts(xp: Elementwise[ValueT], z: ValueT) -> tuple[ValueT, ValueT, ValueT]:
    """Returns the gate tanh(softplus(z)), e^z and 1 / (n + 2), where n = e^z (e^z + 2).

    The gate is n / (n + 2), which rounds to 1 before z is 21.
    """
    growth = xp.exp2(xp.at_most(z, 21.0) * (1 / math.log(2)))
    n = growth * (growth + 2)
    inverse = 1 / (n + 2)
    return n * inverse, growth, inverse


def _mish_gradient(g: Expression, z: Expression) -> Expression:
    gate, growth, inverse = _mish_parts(SYMBOLIC, z)
    clipped = SYMBOLIC.at_most(z, 21.0)
    return g * (gate + clipped * growth * (4 * (growth + 1) * inverse * inverse))


def _hardswish_gradient(g: Expression, z: Expression) -> Expression:
    """The flat part selects a constant, so that no infinity makes a second derivative NaN there."""
    rising = where(z <= -3, 0.0, z) * (1 / 3) + 0.5
    return where(z <= -3, 0.0, g * where(z >= 3, 1.0, rising))


def _elu(xp: Elementwise[ValueT], z: ValueT, alpha: ValueT | float) -> ValueT:
    """Takes e^z − 1 as 2t / (1 − t), where t = tanh(z / 2). Nothing cancels for a negative z."""
    t = xp.tanh(xp.at_most(z, 0.0) * 0.5)
    return xp.where(z < 0, (t + t) / (1 - t) * alpha, z)


def _elu_gradient(g: Expression, z: Expression, alpha: Expression) -> Expression:
    """The exponent is a constant from zero on, where PyTorch's second derivative is zero."""
    return where(z > 0, g, g * (alpha * SYMBOLIC.exp(where(z >= 0, 0.0, z))))


_LEAKY = Activation(
    lambda xp, z, leak: xp.where(z > 0, z, z * leak),
    lambda g, z, leak: where(z > 0, g, g * leak),
    function="leaky_relu",
    module="LeakyReLU",
    parameter="negative_slope",
    keeps_sign=True,
)

ACTIVATIONS = {
    "silu": Activation(lambda xp, z: z * xp.sigmoid(z), _silu_gradient, "silu", "SiLU"),
    "relu": Activation(
        lambda xp, z: xp.at_least(z, 0.0),
        lambda g, z: where(z <= 0, 0.0, g),
        function="relu",
        module="ReLU",
        keeps_sign=True,
    ),
    "gelu": Activation(
        lambda xp, z: z * xp.normal_cdf(z),
        lambda g, z: g * (SYMBOLIC.normal_cdf(z) + z * normal_density(z)),
        function="gelu",
        module="GELU",
        keywords=(("approximate", "none"),),
    ),
    "gelu_tanh": Activation(
        lambda xp, z: z * _gelu_tanh_gate(xp, z)[0],
        _gelu_tanh_gradient,
        function="gelu",
        module="GELU",
        keywords=(("approximate", "tanh"),),
    ),
    "mish": Activation(lambda xp, z: z * _mish_parts(xp, z)[0], _mish_gradient, "mish", "Mish"),
    "relu6": Activation(
        _relu6, lambda g, z: where(where(z < 6, z, 0.0) <= 0, 0.0, g), "relu6", "ReLU6"
    ),
    "hardswish": Activation(
        lambda xp, z: z * (_relu6(xp, z + 3) * (1 / 6)),
        _hardswish_gradient,
        function="hardswish",
        module="Hardswish",
    ),
    "elu": Activation(_elu, _elu_gradient, "elu", "ELU", parameter="alpha"),
    "leaky_relu": _LEAKY._replace(from_right="_leaky_relu_from_right"),
    "_leaky_relu_from_right": _LEAKY._replace(
        gradient=lambda g, z, leak: where(z < 0, g * leak, g)
    ),
}

OFFERED = [name for name in ACTIVATIONS if not name.startswith("_")]


def by_formula(xp: Elementwise[ValueT], name: str, z: ValueT, *parameter: ValueT | float) -> ValueT:
    """Implements `activate` for a namespace that has no activations of its own."""
    return ACTIVATIONS[name].value(xp, z, *parameter)


def by_function(functions: ModuleType, name: str, z: ValueT, *parameter: ValueT | float) -> ValueT:
    """Implements `activate` for a namespace, given its framework's `nn.functional`."""
    row = ACTIVATIONS[name]
    return getattr(functions, row.function)(z, *parameter, **dict(row.keywords))


def recognized(name: str, setting: Callable[[str], Any]) -> Choice:
    """Returns the activation that a framework's function or module computes, or None."""
    for choice in OFFERED:
        row = ACTIVATIONS[choice]
        if name in (row.function, row.module) and all(setting(k) == v for k, v in row.keywords):
            return choice if row.parameter is None else (choice, setting(row.parameter))
    return None
