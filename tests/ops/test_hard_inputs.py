"""Inputs on which a framework has gone wrong."""

import math

import cases
import numpy as np
import pytest
from cases import assert_accurate, to_channels_last
from numpy.testing import assert_allclose, assert_array_equal
from numpy_cases import results
from onnx import helper
from onnx.reference import ReferenceEvaluator

import normkit.numpy as nk
from normkit import _cpu, _ops, _reference
from normkit._core import layout
from normkit._core.problem import Stage
from normkit._core.slots import ArraySpec
from normkit._cpu import program
from normkit._ops.lowering import lower

LAYOUTS = pytest.mark.parametrize("lay_out", [np.ascontiguousarray, to_channels_last])


def floats(values):
    return np.array(values, np.float32)


@LAYOUTS
@pytest.mark.parametrize("outlier", [0, 1e4])
def test_group_norm_with_a_mean_far_above_the_spread(lay_out, outlier):
    case = cases.group_norm((1, 8, 32, 32), 2)
    (x, weight, bias), dy = case.arrays()
    x = lay_out(100 + 0.01 * x)
    x[0, 0, 0, 0] += outlier
    assert_accurate(results(case, [x, weight, bias], dy), case.expected([x, weight, bias], dy))


@LAYOUTS
@pytest.mark.parametrize("shape", [(2, 6, 7, 9), (1, 6, 200, 201), (3, 66)])
@pytest.mark.parametrize("value", [100.1, 1e30])
def test_group_norm_of_a_constant_is_exactly_the_bias(lay_out, shape, value):
    (x, weight, bias), _ = cases.group_norm(shape, 2).arrays()
    y = nk.group_norm(lay_out(np.full_like(x, value)), 2, weight, bias)
    assert (np.moveaxis(y, 1, -1) == bias).all()


def test_group_norm_of_one_value_per_group_is_exactly_the_bias():
    (x, weight, bias), _ = cases.group_norm((3, 5), 5).arrays()
    assert (nk.group_norm(x, 5, weight, bias) == bias).all()


@pytest.mark.parametrize("value", [0, 1e-7])
def test_group_norm_gradients_with_a_vanishing_weight(value):
    case = cases.group_norm((2, 4, 11), 2, "silu")
    (x, weight, bias), dy = case.arrays()
    arrays = [x, np.full_like(weight, value), bias]
    assert_accurate(results(case, arrays, dy), case.expected(arrays, dy))


@pytest.mark.parametrize("activation", ["silu", "relu", "gelu", "gelu_tanh", "mish"])
@pytest.mark.parametrize("gain", [3, 1e3])
def test_activations_far_from_zero(activation, gain):
    case = cases.group_norm((2, 4, 500), 2, activation)
    (x, weight, bias), dy = case.arrays()
    arrays = [x, np.full_like(weight, gain), bias]
    found, true = results(case, arrays, dy), case.expected(arrays, dy)
    assert_accurate(found[:2], true[:2])


@pytest.mark.parametrize("case", cases.SMALL, ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_nan_or_an_infinity_stays_local(case, poison):
    arrays, dy = case.arrays()
    clean = results(case, arrays, dy)
    arrays[0][(0,) * dy.ndim] = math.nan
    # The reference shows how far the first element reaches.
    with np.errstate(all="ignore"):
        true = case.expected(arrays, dy)
    reached = [
        ~np.isclose(t, c, rtol=1e-3, atol=1e-4) for t, c in zip(true[:2], clean, strict=False)
    ]
    if case.operator == "renorm":
        np.moveaxis(reached[0], case.attributes["axis"], 0)[0] = True
        reached[1] = reached[0]
    arrays[0][(0,) * dy.ndim] = poison
    for found, before, mask in zip(results(case, arrays, dy), clean, reached, strict=False):
        assert_allclose(found[~mask], before[~mask], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("function", [nk.local_response_norm_vjp, _reference.local_response_norm])
def test_windows_by_hand(function):
    def lrn(values, size, **options):
        return function(floats(values).reshape(1, -1, 1), size, size, 1, 1, **options)[0].ravel()

    assert_allclose(lrn([1] * 5, 3), [1 / 3, 1 / 4, 1 / 4, 1 / 4, 1 / 3], 1e-6)
    assert_allclose(lrn([1, 2, 3], 2), [1 / 2, 1 / 3, 3 / 14], 1e-6)
    assert_allclose(lrn([1, 2, 3], 2, convention="onnx"), [1 / 6, 1 / 7, 3 / 10], 1e-6)
    assert_allclose(lrn([1, 2, 3], 2, convention="alexnet"), [1 / 11, 2 / 27, 3 / 19], 1e-6)
    assert_allclose(lrn([1, 2, 3], 10**9), [1 / 15, 2 / 15, 3 / 15], 1e-6)


def test_onnx_convention_matches_onnx():
    (x,), _ = cases.lrn((6, 6, 3, 3), 4).arrays()
    node = helper.make_node("LRN", ["x"], ["y"], size=4, alpha=0.5, beta=0.75, bias=2.0)
    (true,) = ReferenceEvaluator(node).run(None, {"x": x})
    assert_accurate([nk.local_response_norm(x, 4, 0.5, 0.75, 2, convention="onnx")], [true])


@LAYOUTS
def test_small_values_survive_a_large_neighbour(lay_out):
    x = np.full((1, 20, 9), 1e-3, np.float32)
    x[:, 2] = 1e6
    true = _reference.local_response_norm(x, 3, 1e6, 0.75, 1e-3)[0]
    assert_allclose(nk.local_response_norm(lay_out(x), 3, 1e6, 0.75, 1e-3), true, 1e-6)


@pytest.mark.parametrize("function", [nk.renorm_vjp, _reference.renorm])
def test_renorm_by_hand(function):
    assert_allclose(
        function(floats([[3, 4]]), 2, 0, 1)[1](floats([[1, 1]]))[0], [[0.032, -0.024]], 1e-5
    )
    (shared,) = function(floats([[2, -2, 1]]), math.inf, 0, 1)[1](floats([[0, 0, 1]]))
    assert_allclose(shared, [[-0.125, 0.125, 0.5]])
    for p in 0.5, 1:
        assert function(floats([[0, 4]]), p, 0, 1)[1](floats([[1, 1]]))[0][0, 0] == 0.25
    assert_allclose(function(floats([0.5, -3, 2]), 2, 0, 1)[0], [0.5, -1, 1], 1e-6)


@pytest.mark.parametrize("p", [2, 2.5, math.inf])
def test_renorm_passes_other_slices_bit_for_bit(p):
    x = floats([[0.1, -0.0, 1e-42], [9, math.nan, 1], [0, 0, 0], [3, 4, 0]])
    y, pullback = nk.renorm_vjp(x, p, 0, 1)
    assert y[:3].tobytes() == x[:3].tobytes()
    assert_array_equal(pullback(np.ones_like(x))[0][:3], 1)


@pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)
def test_float16_values_whose_squares_overflow(case):
    arrays, dy = case._replace(mean=300).arrays("float16")
    assert_accurate(results(case, arrays, dy)[:1], case.expected(arrays, dy)[:1], "float16")


@pytest.mark.parametrize("p", [4, 7.5, 100, 1e4])
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_renorm_with_a_large_p(p, scale):
    case = cases.Case("renorm", (5, 40), {"p": p, "axis": 0, "max_norm": scale})
    (x,), dy = case.arrays()
    assert_accurate(results(case, [x * scale], dy), case.expected([x * scale], dy))


def test_weight_norm_of_a_zero_slice():
    v = floats([[0, 0], [3, 4]])
    w, pullback = nk.weight_norm_vjp(v, floats([0, 5]))
    assert_array_equal(w, v)
    assert all(np.isfinite(gradient).all() for gradient in pullback(np.ones_like(v)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@np.errstate(all="ignore")
def test_every_16_bit_value_survives_and_rounds_to_nearest_even(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(cases.DTYPES[dtype]).reshape(1, -1, 1)
    wide = values.astype(np.float32)
    assert_array_equal(nk.renorm(values, 2, 0, math.inf).astype(np.float32), wide)
    gains = np.concatenate([wide.ravel() * floats(1 + 2.0**-n) for n in (8, 9, 11, 12)])
    rounded = nk.weight_norm(np.ones((len(gains), 1), values.dtype), gains)
    assert_array_equal(rounded.ravel().astype("f"), gains.astype(values.dtype).astype("f"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("width", [7, 24, 83, 256])
@np.errstate(all="ignore")
def test_every_16_bit_value_rounds_alike_in_any_lane_beside_any_other(dtype, width):
    """Processors that round to bfloat16 in one instruction take subnormals for zero."""
    narrow = cases.DTYPES[dtype]
    bits = np.arange(1 << 16, dtype=np.uint16).view(narrow).astype("f").view(np.uint32)
    tie = 1 << (15 if dtype == "bfloat16" else 12)
    near = np.concatenate([bits + step for step in (0, tie - 1, tie, tie + 1)]).view("f")
    x = np.resize(np.random.default_rng(0).permutation(near), (len(near) // width + 1, 1, width))
    identity = {"running_mean": np.zeros(1, "f"), "running_var": np.ones(1, "f"), "eps": 1e-30}
    y = nk.batch_norm(x, **identity, training=False, out_dtype=narrow)
    assert_array_equal(y.astype("f"), x.astype(narrow).astype("f"))


OTHERS = pytest.mark.parametrize(
    "case",
    [
        cases.instance_norm((2, 6, 7, 9)),
        cases.batch_norm((2, 6, 7, 9)),
        cases.batch_norm((70, 6, 3)),
        cases.batch_norm((3, 6, 200, 201)),
        cases.rows("layer_norm", (2, 66, 7, 9), channel_axis=1),
    ],
    ids=str,
)


@LAYOUTS
@OTHERS
def test_other_norms_of_a_constant_are_exactly_the_bias(lay_out, case):
    (x, weight, bias), dy = case.arrays()
    y = results(case, [lay_out(np.full_like(x, 100.1)), weight, bias], dy)[0]
    assert (np.moveaxis(y, 1, -1) == bias).all()


@LAYOUTS
@OTHERS
@pytest.mark.parametrize("gain", [0, 1e-7, 1])
def test_other_norms_with_a_mean_far_above_the_spread_and_any_weight(lay_out, case, gain):
    (x, weight, bias), dy = case.arrays()
    arrays = [lay_out(100 + 0.01 * x), gain * weight, bias]
    assert_accurate(results(case, arrays, dy), case.expected(arrays, dy))


@pytest.mark.parametrize("mean", [-0.3, 0, 0.2, 1, 10])
@pytest.mark.parametrize("operator", ["instance_norm", "layer_norm"])
def test_data_of_one_sign_is_as_accurate_as_any(operator, mean):
    x = np.random.default_rng(0).random((64, 8, 1024), "f") + np.float32(mean)
    shape = [1024] if operator == "layer_norm" else []
    found, true = (getattr(nk, operator)(a, *shape) for a in (x, x.astype("d")))
    assert (abs(found - true).max(-1) / abs(true).max(-1)).max() < 3e-7


def test_the_gradient_of_mish_far_to_the_left_is_zero():
    x, bias = np.zeros((1, 1, 4), "f"), np.array([-3e38], "f")
    y, pullback = nk.group_norm_vjp(x, 1, bias=bias, activation="mish")
    assert not y.any() and pullback(x + 1)[2] == 0


def test_a_masked_array_is_refused_and_a_wider_weight_is_not():
    x = np.random.default_rng(0).random((2, 4, 9), "f")
    with pytest.raises(TypeError, match="x is a masked array"):
        nk.group_norm(np.ma.masked_less(x, 0.5), 2)
    y, pullback = nk.group_norm_vjp(x, 2, np.full(4, 2.0))
    np.testing.assert_array_equal(y, nk.group_norm(x, 2, np.full(4, 2, "f")))
    assert pullback(y)[1].dtype == np.float64


@pytest.mark.parametrize("shape", [(2, 12_800_000), (2, 6_400_000, 2), (1, 6_400_000, 4)], ids=str)
@pytest.mark.parametrize("stage", [Stage.FORWARD, Stage.BACKWARD])
def test_millions_of_channels_need_little_workspace(shape, stage):
    specs = {"x": ArraySpec(shape, "float32", "cpu")}
    specs |= dict.fromkeys(("weight", "bias"), ArraySpec(shape[1:2], "float32", "cpu"))
    op = _ops.BatchNorm.check(specs, training=True, momentum=0.1, eps=1e-5)
    order = tuple(range(len(shape)))
    problem = lower(op, op.in_slots(specs), layout.dense_strides(shape, order), order, "float32")
    (run,) = _cpu.schedule(problem, stage)
    assert sum(program.table_bytes(run).values()) < problem.size
