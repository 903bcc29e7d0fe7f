"""Channels-last rows of a few channels, which the kernels join into wide ones."""

import breadth
import cases
import expressions
import numpy as np
import pytest
from numpy_cases import results

import normkit.numpy as nk

# No count of rows divides these positions, so each block ends in a shorter row.
POSITIONS = 1031
CHANNELS = pytest.mark.parametrize("channels", [2, 3, 8, 16, 17, 24, 48, 63])


def assert_joined(launches):
    assert launches and all(program.run.constants["joins_rows"] for program in launches)


@CHANNELS
@pytest.mark.parametrize(
    "dtype", breadth.slow_except(["float32"], ["float32", "bfloat16", "float64"])
)
def test_norms(channels, dtype, launches):
    shape = 2, channels, POSITIONS
    for case in (
        cases.group_norm(shape, 1, "silu", channels_last=True, modulated=True),
        cases.group_norm(shape, 1, channels_last=True, mean=1e3, lengths=[POSITIONS, 70]),
        cases.batch_norm(shape, activation="relu", channels_last=True, extras=("shortcut",)),
        cases.renorm((POSITIONS, channels), np.inf, 1),
    ):
        arrays, dy = case.arrays(dtype)
        cases.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy), dtype)
    assert_joined(launches)


@CHANNELS
@pytest.mark.parametrize("name", ["response sum", "response map", "masked shortcut"])
def test_expressions(name, channels, launches):
    case = expressions.MODELS[name]._replace(shape=(2, channels, POSITIONS), channels_last=True)
    expressions.check(case)
    assert_joined(launches)


@CHANNELS
def test_in_place(channels, launches):
    x = np.random.default_rng(0).standard_normal((2, POSITIONS, channels), "f").swapaxes(1, 2)
    true = nk.group_norm(x, 1)
    assert np.array_equal(nk.group_norm(x, 1, out=x), true)
    assert_joined(launches)
