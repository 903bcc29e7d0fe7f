"""Drawn combinations of the chain's steps, for every front end and device."""

import cases
import numpy as np
from hypothesis import strategies as st

ACTIVATIONS = [None, "silu", "relu", "gelu", "gelu_tanh", "mish", "relu6", "hardswish"]
ACTIVATIONS += [("leaky_relu", 0.2), ("leaky_relu", -0.5), ("elu", 1.0), ("elu", -0.5)]
OPERATORS = (
    *("group_norm", "instance_norm", "batch_norm", "layer_norm", "rms_norm", "normalize"),
    *("add_layer_norm", "add_rms_norm"),
)


@st.composite
def cases_of_chains(draw, running=True):
    def some(*names):
        return tuple(name for name in names if draw(st.booleans()))

    def pick(*options):
        return draw(st.sampled_from(options))

    operator, shape = pick(*OPERATORS), (pick(1, 2, 3), pick(4, 6, 38), pick(5, 7, 45))
    activation = pick(*ACTIVATIONS)
    options = {
        "channels_last": pick(False, True),
        "present": (pick(True, False), pick(True, False)),
    }
    if operator == "normalize":
        return cases.normalize(shape, 2, pick(1, -1), activation, **options)
    if "layer" in operator or "rms" in operator:
        options |= {"channel_axis": pick(None, 1), "modulated": pick(False, True, "elements")}
        if "add" not in operator:
            gate = some("gate")
            options |= dict(
                activation=activation, extras=gate, gate_first=bool(gate) and pick(False, True)
            )
        return cases.rows(operator, shape, **options)
    options |= {"activation": activation, "extras": some("shortcut")}
    if operator == "batch_norm":
        return cases.batch_norm(shape, pick(True, False), **options)
    options |= {"modulated": pick(False, True), "extras": options["extras"] + some("offset")}
    if pick(False, True):
        options["lengths"] = [pick(3, shape[2] - 1, shape[2]) for _ in range(shape[0])]
    if operator == "group_norm":
        return cases.group_norm(shape, pick(1, 2), **options)
    return cases.instance_norm(shape, pick(True, not running), **options)


def assert_accurate(case, found, true, dtype, roundings=1):
    """An offset's gradient is a sum of the input's that cancels, wholly in instance norm."""
    found, true = list(found), list(true)
    if "offset" in case.extras:
        place, terms = 1 + case.names.index("offset"), np.abs(true[1]).sum(2).max()
        own, expected = found.pop(place).astype("d"), true.pop(place)
        rounding = roundings * cases.ROUNDING.get(dtype, 0)
        np.testing.assert_allclose(own, expected, rounding, cases.BOUNDS[dtype] * terms)
    cases.assert_accurate(found, true, dtype, roundings)
