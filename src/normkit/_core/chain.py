"""The steps before and after a norm, as data, and the two walks over them that all code shares.

Kernels and fallbacks call `forward` and `backward` on their own kind of value, and know no step
by name. `read(name)` gives an input's values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from normkit._core.activations import ACTIVATIONS, Choice
from normkit._core.slots import Array, Namespace

Read = Callable[[str], Array]

PARAMETER = "activation_parameter"
"""The input that holds an activation's number. It is an argument, so it selects no variant."""


class Step(NamedTuple):
    kind: str
    inputs: tuple[str, ...] = ()
    option: str | None = None


class Kind(NamedTuple):
    """Both functions take `(xp, option, value, *inputs)`."""

    value: Callable[..., Array]
    slopes: Callable[..., Sequence[Array]]  # in the value, then in each trained input
    is_affine: bool = False


def _gate_slopes(xp: Namespace, _: None, value: Array, gate: Array) -> tuple[Array, Array]:
    opening, slope = ACTIVATIONS["silu"].formula(xp, gate)
    return opening, value * slope


KINDS = {
    "add": Kind(lambda xp, _, v, term: v + term, lambda xp, _, v, term: (1, 1), True),
    "multiply": Kind(lambda xp, _, v, by: v * by, lambda xp, _, v, by: (by, v), True),
    "modulate": Kind(lambda xp, _, v, by: v * (1 + by), lambda xp, _, v, by: (1 + by, v), True),
    "gate": Kind(lambda xp, _, v, gate: v * xp.activate("silu", gate), _gate_slopes),
    "round": Kind(lambda xp, dtype, v: xp.rounded(v, dtype), lambda xp, dtype, v: (1,)),
    "activate": Kind(
        lambda xp, name, v, *number: xp.activate(name, v, *number),
        lambda xp, name, v, *number: ACTIVATIONS[name].formula(xp, v, *number)[1:],
    ),
    # In a backward pass that has kept the result, whose sign is that of the activation's input.
    "activated": Kind(
        lambda xp, name, v, y, *number: y,
        lambda xp, name, v, y, *number: ACTIVATIONS[name].formula(xp, y, *number)[1:],
    ),
}

# The step that each array brings, in order. The activation comes between the last two.
_BEFORE = {"offset": "add", "residual": "add"}
_AFTER = {
    "weight": "multiply",
    "bias": "add",
    "scale": "modulate",
    "shift": "add",
    "shortcut": "add",
}


def inputs_of(steps: Sequence[Step]) -> list[str]:
    return [name for step in steps for name in step.inputs]


class Chain(NamedTuple):
    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    stores: str | None = None  # the second result, if the norm's input is one

    @property
    def inputs(self) -> list[str]:
        return inputs_of((*self.before, *self.after))

    def coefficient_steps(self, varies: Collection[str]) -> int:
        """How many steps after the norm change only its coefficients, given what has elements."""
        for count, step in enumerate(self.after):
            if not KINDS[step.kind].is_affine or any(name in varies for name in step.inputs):
                return count
        return len(self.after)


def make_chain(
    names: Collection[str],
    dtype: str,
    activation: Choice = None,
    gate_first: bool = False,
    rounds_after: Collection[str] = (),
) -> Chain:
    """For a call with these arrays. `rounds_after` has "norm" or the names of arrays."""
    rounding = [Step("round", (), dtype)]
    before = [Step(kind, (name,)) for name, kind in _BEFORE.items() if name in names]
    after = rounding * ("norm" in rounds_after)
    for name, kind in _AFTER.items():
        if name in names:
            after += [Step(kind, (name,)), *rounding * (name in rounds_after)]
    if isinstance(activation, tuple):
        after.append(Step("activate", (PARAMETER,), activation[0]))
    elif activation is not None:
        after.append(Step("activate", (), activation))
    if "gate" in names:
        (before if gate_first else after).append(Step("gate", ("gate",)))
    if "residual" in names:  # The caller gets the sum, and the norm sees it as the caller does.
        return Chain((*before, *rounding), tuple(after), "total")
    return Chain(tuple(before), tuple(after))


def numbers_of(activation: Choice) -> dict[str, float]:
    return {PARAMETER: activation[1]} if isinstance(activation, tuple) else {}


def forward(xp: Namespace, steps: Sequence[Step], value: Array, read: Read) -> Array:
    for kind, inputs, option in steps:
        value = KINDS[kind].value(xp, option, value, *map(read, inputs))
    return value


def backward(
    xp: Namespace, steps: Sequence[Step], value: Array, read: Read, gradient: Array
) -> tuple[Array, dict[str, Array]]:
    """The gradient of the first value, and each input's, element by element."""
    values, terms = [value], {}
    for step in steps[:-1]:
        values.append(forward(xp, [step], values[-1], read))
    for (kind, inputs, option), value in reversed(list(zip(steps, values, strict=False))):
        slope, *others = KINDS[kind].slopes(xp, option, value, *map(read, inputs))
        for name, other in zip(inputs, others, strict=False):
            terms[name] = _times(gradient, other)
        gradient = _times(gradient, slope)
    return gradient, terms


def _times(first: Any, second: Any) -> Any:
    if isinstance(second, int) and second == 1:
        return first
    return second * first if isinstance(second, _Line) else first * second


class _Line:
    """`slope * s + level` for the standardized input s. Affine steps keep it one."""

    def __init__(self, slope: Any, level: Any) -> None:
        self.slope, self.level = slope, level

    def __add__(self, term: Any) -> _Line:
        return _Line(self.slope, term if self.level is None else self.level + term)

    def __mul__(self, factor: Any) -> _Line:
        return _Line(self.slope * factor, None if self.level is None else self.level * factor)


def coefficients(steps: Sequence[Step], read: Read) -> tuple[Any, Any]:
    """The factor and the addend that affine steps amount to. Each may be a plain number."""
    line = forward(None, steps, _Line(1.0, None), read)
    return line.slope, 0.0 if line.level is None else line.level


def coefficient_gradients(
    steps: Sequence[Step], read: Read, sums: Array, products: Array
) -> Mapping[str, Array]:
    """Of affine steps' inputs, from the sums of a gradient g and of g times the standardized."""
    found = {}
    for name, term in backward(None, steps, _Line(1.0, None), read, 1.0)[1].items():
        if not isinstance(term, _Line):
            found[name] = sums * term
        elif term.level is None:
            found[name] = products * term.slope
        else:
            found[name] = products * term.slope + sums * term.level
    return found
