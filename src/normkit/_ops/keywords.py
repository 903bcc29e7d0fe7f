"""The public edge of a fused norm: its keyword arguments, and the expressions that they stand for.

    h = x + offset + residual             with gate_first: h = x * silu(gate)
    m = (norm(h) * weight + bias) * (1 + scale) + shift
    y = activation(m + shortcut)          then, without gate_first: y * silu(gate)

Past an operator's check, only the expressions exist.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from normkit._core import expression
from normkit._core.activations import ACTIVATIONS, Choice
from normkit._core.arrays import ArrayT
from normkit._core.expression import Expression, apply, operand, rounded
from normkit._core.fusion import NORMALIZED, NUMBERS, TENSORS, Fusion, X
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS, Specs
from normkit._ops import checks
from normkit._ops.checks import ArgumentError

ROLES = {
    "weight": CHANNELS,
    "bias": CHANNELS,
    "offset": SAMPLE_CHANNELS,
    "scale": SAMPLE_CHANNELS,
    "shift": SAMPLE_CHANNELS,
    "residual": ELEMENTS,
    "shortcut": ELEMENTS,
    "gate": ELEMENTS,
}
"""These are the keywords that take an array."""
OPTIONS = "activation", "gate_first", "rounds_after", "slope_from_right"
"""These are the other keywords, which `translate` takes."""

_STEPS_AFTER_NORM = {
    "weight": lambda y, weight: y * weight,
    "bias": lambda y, bias: y + bias,
    "scale": lambda y, scale: y * (1 + scale),
    "shift": lambda y, shift: y + shift,
    "shortcut": lambda y, shortcut: y + shortcut,
}


class Translation(NamedTuple):
    expressions: Fusion
    tensor_names: tuple[str, ...]  # These keywords have become t0, t1 and so on.
    number_values: tuple[float, ...]


def translate(
    arrays: Specs,
    activation: object = None,
    gate_first: object = False,
    rounds_after: Collection[str] = (),
    slope_from_right: bool = False,
) -> Translation:
    """Returns the expressions for a call with these arrays and options.

    A hand-written norm rounds to the input's dtype after the steps in `rounds_after`, which has
    "norm" or the names of arrays. `slope_from_right` is explained in `activated`.
    """
    if checks.flag("gate_first", gate_first) and "gate" not in arrays:
        raise ArgumentError("gate_first", "is True", "False without a gate")
    dtype = arrays["x"].dtype
    names: list[str] = []

    def tensor(name: str) -> Expression:
        names.append(name)
        return operand(TENSORS[len(names) - 1])

    h = X
    for name in "offset", "residual":
        if name in arrays:
            h = h + tensor(name)
    if gate_first:
        h = h * apply("silu", tensor("gate"))

    y = rounded(NORMALIZED, dtype) if "norm" in rounds_after else NORMALIZED
    for name, step in _STEPS_AFTER_NORM.items():
        if name in arrays:
            y = step(y, tensor(name))
            y = rounded(y, dtype) if name in rounds_after else y
    y, numbers = activated(y, checks.activation(activation), slope_from_right)
    if "gate" in arrays and not gate_first:
        y = y * apply("silu", tensor("gate"))
    return Translation(Fusion(h, y, stores="residual" in arrays), tuple(names), numbers)


def activated(
    y: Expression, activation: Choice, slope_from_right: bool
) -> tuple[Expression, tuple[float, ...]]:
    """Applies the activation. Its number, if it has one, is the operand n0, and is returned too.

    At zero, Paddle's leaky ReLU has the slope of its right side, and PyTorch's of its left.
    """
    if not isinstance(activation, tuple):
        return (y if activation is None else apply(activation, y)), ()
    name, number = activation
    if slope_from_right:
        name = ACTIVATIONS[name].from_right or name
    return apply(name, y, operand(NUMBERS[0])), (number,)


def unpack_modulation(modulation: Sequence[ArrayT]) -> dict[str, ArrayT]:
    """Returns the pair's arrays by name. It is the user's argument, and may be no pair at all."""
    is_pair = isinstance(modulation, tuple | list) and len(modulation) == 2
    if not is_pair or modulation[0] is None or modulation[1] is None:
        found = f"is a {type(modulation).__name__}"
        raise ArgumentError(
            "modulation", found, "a pair of arrays, (scale, shift)", wrong_type=True
        )
    return {"scale": modulation[0], "shift": modulation[1]}


class Affine(NamedTuple):
    """The steps that a framework's own norm takes too."""

    slots: dict[str, str]  # This maps "weight" and "bias", where present, to their operands.
    result: Expression


def affine_part(after: Expression, parameters: Collection[str]) -> Affine:
    """Finds a weight and a bias among the `parameters`, as far as they follow the norm directly."""
    listed = expression.nodes(after)
    slots, part = {}, NORMALIZED
    for keyword, primitive in ("weight", "mul"), ("bias", "add"):
        readers = [node for node in listed if part.key in [each.key for each in node.arguments]]
        if len(readers) == 1 and readers[0].primitive == primitive:
            other = readers[0].arguments[1]
            if other.name in parameters:
                slots[keyword], part = other.name, readers[0]
    return Affine(slots, part)
