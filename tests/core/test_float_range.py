"""The right result at the ends of float32's range, and beyond them."""

import math

import cases
import extremes
import numpy as np
import pytest
import torch
import torch_cases
from numpy.testing import assert_allclose

import normkit.numpy as nk
import normkit.torch
from normkit import _reference
from normkit._ops import BatchNorm, formulas
from normkit.numpy import _primitives as numpy_primitives
from normkit.torch._operators import primitives

SCALES = pytest.mark.parametrize("scale", extremes.SCALES)


def results(case, arrays, dy):
    return case.differentiate(getattr(nk, f"{case.operator}_vjp"), arrays, dy)


@SCALES
@pytest.mark.parametrize("case", extremes.SMALL + extremes.SPLIT, ids=str)
def test_kernels(case, scale):
    arrays, dy = extremes.arrays_of(case, scale)
    extremes.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy))


@pytest.mark.parametrize("case", [extremes.SMALL[0], extremes.SMALL[-3]], ids=str)
@pytest.mark.parametrize("scale", [1e-25, 3e25])
def test_bfloat16(case, scale):
    arrays, dy = extremes.arrays_of(case, scale, "bfloat16")
    extremes.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy), "bfloat16")


@SCALES
@pytest.mark.parametrize("case", extremes.SMALL, ids=str)
def test_formulas(case, scale):
    check_formulas(case, *extremes.arrays_of(case, scale))


def check_formulas(case, arrays, dy):
    """Under torch.func autograd walks the formula. With a graph, its gradient has one too."""
    function, upstream = torch_cases.function_of(case), torch.from_numpy(dy)
    tensors, true = torch_cases.leaves(arrays), torch_cases.expected(case, arrays, dy)
    y, pullback = torch.func.vjp(function, *tensors)
    extremes.assert_accurate([*map(torch_cases.to_array, (y, *pullback(upstream)))], true)
    gradients = torch.autograd.grad(function(*tensors), tensors, upstream, create_graph=True)
    extremes.assert_accurate([*map(torch_cases.to_array, gradients)], true[1:])


@pytest.mark.parametrize("upstream", [1e31, 1e-25])
@pytest.mark.parametrize("index", [1, 4, 5, -3], ids=lambda index: str(extremes.SMALL[index]))
def test_an_extreme_upstream_gradient(index, upstream):
    case = extremes.SMALL[index]
    arrays, dy = extremes.arrays_of(case, 1e8)
    dy = dy * np.float32(upstream)
    extremes.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy))


def test_a_scale_beyond_float32():
    v = np.random.default_rng(0).standard_normal((4, 19), "f")
    unit = v / np.linalg.norm(v.astype("d"), axis=1, keepdims=True)
    assert_allclose(
        nk.weight_norm(v * np.float32(3e-10), np.full((4, 1), 1e30, "f")), unit * 1e30, 1e-6
    )
    assert_allclose(nk.renorm(v * np.float32(1e8), 2, 0, 1e-35), unit * 1e-35, 1e-6, 1e-44)


def test_formulas_with_a_scale_beyond_float32():
    case = cases.weight_norm((4, 19), 0)
    (v, g), dy = case.arrays()
    check_formulas(case, [v * 1e-5, g * 1e35], dy * 1e-9)
    case = cases.Case("renorm", (4, 19), dict(p=2, axis=0, max_norm=1e-35))
    check_formulas(case, [v * 1e5], dy * 1e20)


PADDED = [
    cases.group_norm((3, 4, 10), 2, lengths=[10, 3, 0]),
    cases.instance_norm((3, 4, 10), lengths=[10, 3, 7], channels_last=True),
]


@pytest.mark.parametrize("mean", [3e6, -3e6])
@pytest.mark.parametrize("case", PADDED, ids=str)
def test_padding_is_no_part_of_a_formulas_spread(case, mean):
    check_formulas(case, *case._replace(mean=mean).arrays())


@pytest.mark.parametrize("case", PADDED, ids=str)
def test_formulas_of_a_huge_constant_with_padding(case):
    arrays, dy = case.arrays()
    arrays[0][...] = 2.0**100
    check_formulas(case, arrays, dy)


@pytest.mark.parametrize("poison", [0.0, math.nan])
def test_only_extreme_input_takes_float64(poison, launches):
    x = np.random.default_rng(0).standard_normal((4, 6, 50), "f")
    x[0] = poison
    nk.group_norm(x, 2)
    nk.group_norm(x * 3e25, 2)
    assert [p.run.compute_dtype for p in launches] == ["float32", "float32", "float64"]


@pytest.mark.parametrize("shape", [(40, 8, 999), (2, 4, 70001)], ids=str)
@pytest.mark.parametrize("operator", ["group_norm", "batch_norm", "layer_norm"])
def test_in_place_with_one_extreme_part(operator, shape):
    x = np.random.default_rng(0).standard_normal(shape, "f")
    x[1, :2] *= 3e25
    function = getattr(nk, operator)
    arguments = {"group_norm": [2], "batch_norm": [], "layer_norm": [shape[2]]}[operator]
    size = shape[2] if operator == "layer_norm" else shape[1]
    arguments += [np.full(size, 3, "f"), np.full(size, 5, "f")]
    true = getattr(_reference, operator)(x, *arguments)[0]
    cases.assert_accurate([function(x, *arguments, out=x)], [true])


def test_formula_with_a_distant_running_mean():
    def by_formula(x, mean, variance, eps):
        op = BatchNorm(False, 0.1, eps, channel_axis=1, unbiased=True)
        arrays = {"x": x, "running_mean": mean, "running_var": variance}
        return formulas.results(primitives, op, arrays, "float32")["y"]

    extremes.check_distant_running_mean(by_formula)


def test_kernel_with_a_distant_running_mean():
    extremes.check_distant_running_mean(normkit.torch.functional.batch_norm)


@pytest.mark.parametrize("activation", ["silu", None])
def test_input_far_from_the_running_statistics(activation):
    extremes.check_input_far_from_running_statistics(activation)


@pytest.mark.parametrize(("spread", "weight"), extremes.SPREADS_AND_WEIGHTS)
@pytest.mark.parametrize("case", extremes.WITH_COEFFICIENTS, ids=str)
def test_an_extreme_weight(case, spread, weight):
    extremes.check_extreme_weight(case, spread, weight, "cpu")


@pytest.mark.parametrize("shape", [(40, 8, 999), (2, 8, 70001)], ids=str)
@pytest.mark.parametrize("operator", ["group_norm", "batch_norm"])
def test_in_place_with_one_extreme_weight(operator, shape):
    x = np.random.default_rng(0).standard_normal(shape, "f") / 100
    arguments = [2] if operator == "group_norm" else []
    weight = np.float32([3, 3, 3, 3, 3, 1e37, 3, 3])
    true = getattr(_reference, operator)(x, *arguments, weight)[0]
    getattr(nk, operator)(x, *arguments, weight, out=x)
    assert_allclose(x / weight[:, None], true / weight[:, None], atol=2e-6)


@pytest.mark.parametrize("spread", [1.0, 7.0, 1e3, 1e9])
@pytest.mark.parametrize("weight", [2e-38, 1e-37, 2e-36])
def test_the_smallest_normal_weights(weight, spread):
    x = np.random.default_rng(0).standard_normal((2, 4, 50), "f") * np.float32(spread)
    arguments = x, 2, np.full(4, weight, "f")
    cases.assert_accurate([nk.group_norm(*arguments)], [_reference.group_norm(*arguments)[0]])


def test_a_dead_channel_does_not_take_float64(launches):
    x = np.random.default_rng(0).standard_normal((4, 4, 50), "f")
    nk.batch_norm(x, np.float32([1, 0, 1e-37, 1e-42]))
    assert [p.run.compute_dtype for p in launches] == ["float32"]


def test_running_statistics_move_once():
    x = np.random.default_rng(0).standard_normal((4, 2, 50), "f") * np.float32([[1], [1e15]])
    running = {"running_mean": np.zeros(2, "f"), "running_var": np.zeros(2, "f")}
    nk.batch_norm(x, momentum=0.5, **running)
    assert_allclose(running["running_var"], x.astype("d").var((0, 2), ddof=1) / 2, 1e-6)


@pytest.mark.parametrize("scale", [1e-25, 3e25])
def test_a_new_weight_norm_keeps_the_weight(scale):
    layer = torch.nn.Linear(5, 3)
    weight = layer.weight.detach().mul_(scale).clone()
    normkit.torch.parametrizations.weight_norm(layer)
    torch.testing.assert_close(layer.weight, weight, rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("features", [(0, 3), (3, 0)])
def test_an_empty_weight_has_the_norm_zero(features, dim):
    layer = torch.nn.Linear(*features)
    normkit.torch.parametrizations.weight_norm(layer, dim=dim)
    gain = layer.parametrizations.weight.original0
    assert gain.numel() == (1 if dim is None else layer.weight.shape[dim]) and not gain.any()
    assert torch.equal(layer(torch.ones(2, features[0])), layer.bias.expand(2, -1))


@pytest.mark.parametrize("peak", [1e-36, 1e-25, 3e25, 3e38])
def test_power_iteration(peak):
    weight = np.random.default_rng(0).random((6, 9), "f")
    y = nk.spectral_norm(weight * np.float32(peak), np.ones(6, "f"), np.ones(9, "f"), 30, eps=0)
    assert_allclose(y, weight / np.linalg.norm(weight, 2), 2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_power_iteration_of_a_tiny_weight_is_that_of_an_ordinary_one(dtype):
    def vectors(scale):
        torch.manual_seed(0)
        layer = torch.nn.Linear(9, 6, dtype=dtype)
        layer.weight.detach().uniform_(0.5, 1).mul_(scale)
        normkit.torch.parametrizations.spectral_norm(layer, eps=0)
        return dict(layer.named_buffers())

    torch.testing.assert_close(vectors(2.0**-122), vectors(1.0), rtol=0, atol=0)


@pytest.mark.parametrize("activation", ["relu", "relu6", "hardswish", ("leaky_relu", 0.1)])
def test_activations_treat_nan_as_pytorch_does(activation):
    extremes.check_nan_gradients(activation, "cpu")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("alpha", [1.0, -0.3])
def test_elu_keeps_its_digits_near_zero(alpha, dtype):
    extremes.check_elu(alpha, dtype, "cpu")
    z = extremes.elu_inputs(dtype)
    extremes.assert_is_elu(numpy_primitives.activate("elu", z, alpha), z, alpha)
    extremes.assert_is_elu(primitives.activate("elu", torch.tensor(z), alpha).numpy(), z, alpha)


@pytest.mark.parametrize("case", extremes.WEIGHTED, ids=str)
def test_an_infinite_weight_gives_infinities(case):
    extremes.check_infinite_weight(case, "cpu")
