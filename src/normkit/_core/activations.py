"""The activations. CPU kernels, GPU kernels, fallbacks and model tools all read this table.

A formula returns the value and the slope. It may use arithmetic, comparisons, and `xp`'s
`where`, `ones_like`, `at_least`, `at_most`, `exp`, `sigmoid` and `normal_distribution`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from normkit._core.slots import Array, Namespace

Choice = str | tuple[str, float] | None
"""As users give it: a name, with a number if the activation takes one."""


class Activation(NamedTuple):
    formula: Callable[..., tuple[Array, Array]]
    function: str  # in both frameworks' `nn.functional`
    module: str  # in both frameworks' `nn`
    keywords: tuple[tuple[str, Any], ...] = ()  # that select it there
    parameter: str | None = None  # the keyword of its number there
    keeps_sign: bool = False  # whether its slope can be read off its result, given a number > 0
    from_right: str | None = None  # the row for frameworks that take the right slope at its kink


def _relu(xp: Namespace, z: Array) -> tuple[Array, Array]:
    return xp.at_least(z, 0.0), xp.where(z > 0, xp.ones_like(z), 0.0)


def _relu6(xp: Namespace, z: Array) -> tuple[Array, Array]:
    value, slope = _relu(xp, z)
    return xp.at_most(value, 6.0), xp.where(z < 6, slope, 0.0)


def _hardswish(xp: Namespace, z: Array) -> tuple[Array, Array]:
    gate = _relu6(xp, z + 3)[0] * (1 / 6)
    return z * gate, xp.where(z > -3, xp.where(z < 3, z * (1 / 3) + 0.5, 1.0), 0.0)


def _leaky_relu(xp: Namespace, z: Array, leak: Array) -> tuple[Array, Array]:
    slope = xp.where(z > 0, 1.0, xp.ones_like(z) * leak)
    return z * slope, slope


def _leaky_relu_from_right(xp: Namespace, z: Array, leak: Array) -> tuple[Array, Array]:
    slope = xp.where(z < 0, xp.ones_like(z) * leak, 1.0)
    return z * slope, slope


def _silu(xp: Namespace, z: Array) -> tuple[Array, Array]:
    gate = xp.sigmoid(z)
    return z * gate, gate * (1 + z * (1 - gate))


def _gelu(xp: Namespace, z: Array) -> tuple[Array, Array]:
    gate, density = xp.normal_distribution(z)
    return z * gate, gate + z * density


def _gelu_tanh(xp: Namespace, z: Array) -> tuple[Array, Array]:
    # (1 + tanh(u)) / 2 is the sigmoid of 2u. It is 0 or 1 long before the square is clipped.
    linear, square = 2 * math.sqrt(2 / math.pi), xp.at_most(z * z, 1e4)
    cubic = linear * 0.044715
    gate = xp.sigmoid(z * (linear + cubic * square))
    return z * gate, gate + z * gate * (1 - gate) * (linear + 3 * cubic * square)


def _mish(xp: Namespace, z: Array) -> tuple[Array, Array]:
    # tanh(softplus(z)) is n / (n + 2) with n = e^z (e^z + 2). It rounds to 1 before z is 21.
    clipped = xp.at_most(z, 21.0)
    growth = xp.exp(clipped)
    n = growth * (growth + 2)
    inverse = 1 / (n + 2)
    gate = n * inverse
    return z * gate, gate + clipped * (growth * inverse) * (4 * (growth + 1) * inverse)


_LEAKY = Activation(_leaky_relu, "leaky_relu", "LeakyReLU", (), "negative_slope", keeps_sign=True)

ACTIVATIONS = {
    "silu": Activation(_silu, "silu", "SiLU"),
    "relu": Activation(_relu, "relu", "ReLU", keeps_sign=True),
    "gelu": Activation(_gelu, "gelu", "GELU", (("approximate", "none"),)),
    "gelu_tanh": Activation(_gelu_tanh, "gelu", "GELU", (("approximate", "tanh"),)),
    "mish": Activation(_mish, "mish", "Mish"),
    "relu6": Activation(_relu6, "relu6", "ReLU6"),
    "hardswish": Activation(_hardswish, "hardswish", "Hardswish"),
    "leaky_relu": _LEAKY._replace(from_right="_leaky_relu_from_right"),
    "_leaky_relu_from_right": _LEAKY._replace(formula=_leaky_relu_from_right),
}

OFFERED = [name for name in ACTIVATIONS if not name.startswith("_")]


def by_formula(xp: Namespace, name: str, z: Array, *parameter: Array) -> Array:
    """A namespace's `activate`, where it has no function of its own."""
    return ACTIVATIONS[name].formula(xp, z, *parameter)[0]


def by_function(functions: Any, name: str, z: Array, *parameter: float) -> Array:
    """A namespace's `activate`, given its framework's `nn.functional`."""
    row = ACTIVATIONS[name]
    return getattr(functions, row.function)(z, *parameter, **dict(row.keywords))


def recognized(name: str, setting: Callable[[str], Any]) -> Choice:
    """What a framework's function or module of this name computes, given its settings."""
    for choice in OFFERED:
        row = ACTIVATIONS[choice]
        if name in (row.function, row.module) and all(setting(k) == v for k, v in row.keywords):
            return choice if row.parameter is None else (choice, setting(row.parameter))
    return None
