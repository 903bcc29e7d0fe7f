"""The fusion that a norm's keyword arguments stand for."""

from collections.abc import Collection

from normkit._core.activations import Choice
from normkit._core.expression import Expression, apply, operand, rounded
from normkit._core.fusion import NORMALIZED, Fusion, X

_SLOPE = "activation_slope"


def fusion_of(
    names: Collection[str],
    dtype: str,
    activation: Choice = None,
    gate_first: bool = False,
    rounds_after: Collection[str] = (),
) -> Fusion:
    """For a call with these arrays. `rounds_after` has "norm" or the names of arrays."""
    h = X
    if "offset" in names:
        h = h + operand("offset")
    if "residual" in names:  # The caller gets the sum, and the norm sees it as the caller does.
        h = rounded(h + operand("residual"), dtype)
    if "gate" in names and gate_first:
        h = _gated(h)

    y = rounded(NORMALIZED, dtype) if "norm" in rounds_after else NORMALIZED
    for name, step in _STEPS.items():
        if name in names:
            y = step(y, operand(name))
            y = rounded(y, dtype) if name in rounds_after else y
    if isinstance(activation, tuple):
        y = apply(activation[0], y, operand(_SLOPE))
    elif activation is not None:
        y = apply(activation, y)
    if "gate" in names and not gate_first:
        y = _gated(y)
    return Fusion(before=h, after=y, stores="residual" in names)


def numbers_of(activation: Choice) -> dict[str, float]:
    return {_SLOPE: activation[1]} if isinstance(activation, tuple) else {}


def _gated(value: Expression) -> Expression:
    return value * apply("silu", operand("gate"))


_STEPS = {
    "weight": lambda y, weight: y * weight,
    "bias": lambda y, bias: y + bias,
    "scale": lambda y, scale: y * (1 + scale),
    "shift": lambda y, shift: y + shift,
    "shortcut": lambda y, shortcut: y + shortcut,
}
