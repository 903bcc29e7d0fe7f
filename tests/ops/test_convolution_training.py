"""The kernels that train a convolution, through NumPy's arrays."""

import ctypes

import breadth
import layer_cases
import numpy as np
import pytest
from layer_cases import SILU, assert_trains_accurately

import normkit
from normkit import _cpu, _ops
from normkit._command.check import layers, training
from normkit._core import expression
from normkit._core.convolution import AFTER
from normkit._core.fusion import MOST_TENSORS, NORMALIZED, TENSORS, Fusion
from normkit._core.interfaces import OutOfRange
from normkit._core.slots import CHANNELS, ArraySpec
from normkit._core.winograd import DIRECT
from normkit._cpu import program
from normkit._devices.layer_samples import (
    TRAINING_SAMPLES,
    LayerSample,
    batch_norm,
    group_norm,
    instance_norm,
    steps,
)
from normkit._devices.samples import RUNNING
from normkit._ops.checks import ArgumentError
from normkit._ops.convolution import Convolution, Depthwise, Side, Transposed
from normkit._ops.convolution_backward import CoefficientsCall, WeightGradientCall
from normkit._ops.convolution_call import ConvolutionCall, Measurer
from normkit._reference import CONVOLUTION_TOLERANCE
from normkit.numpy._memory import NumpyMemory

PLANE = LayerSample((2, 20, 13, 18), 24, (3, 3), SILU, trains=True)
VOLUME = PLANE._replace(shape=(1, 20, 7, 9, 10), filter_shape=(3, 3, 3))
SEQUENCE = PLANE._replace(shape=(2, 20, 150), filter_shape=(7,), dilation=3)
POINTWISE = PLANE._replace(filter_shape=(1, 1))
STRIDED = PLANE._replace(filter_shape=(4, 4), stride=2)
TRANSPOSED = STRIDED._replace(record=Transposed)
KINDS = pytest.mark.parametrize(
    "sample",
    [SEQUENCE, PLANE, VOLUME, POINTWISE, STRIDED, TRANSPOSED],
    ids=["1-D", "2-D", "3-D", "pointwise", "strided", "transposed"],
)
UPDATING = batch_norm(*RUNNING, training=True, activation="silu")


def assert_accurate(sample):
    assert_trains_accurately(sample, layer_cases.training_arrays(sample))


def weight_gradient(sample, arrays, tiling=None):
    """The sample must have no steps."""
    problem = sample.lower_training().weight_gradient
    return WeightGradientCall(problem, NumpyMemory(), _cpu, tiling).run(arrays)


def bits(results):
    return {name: array.tobytes() for name, array in results.items()}


@pytest.mark.parametrize("sample", TRAINING_SAMPLES, ids=layers.label)
def test_samples_match_the_reference(sample, launches):
    assert_accurate(sample)
    kernels = [program.run.kernel.name for program in launches]
    assert kernels.count("convolution.weight_gradient") == len(sample.tilings)


@KINDS
@pytest.mark.parametrize("reads_planar", [False, True])
def test_every_gradient_is_compared_and_a_large_mean_keeps_the_bound(sample, reads_planar):
    sample = sample._replace(mean=1e4, reads_planar=reads_planar)
    errors = training.errors(sample, training.make_arrays(sample))
    assert set(errors) == {"y", *sample.shapes}
    assert all(error <= CONVOLUTION_TOLERANCE for error in errors.values()), errors


@pytest.mark.parametrize("before", layer_cases.BEFORE_IN_TRAINING)
@pytest.mark.parametrize("second_channels", [0, breadth.slow(7)])
def test_each_kind_of_steps_gets_its_gradients(before, second_channels):
    sample = PLANE._replace(before=before, second_channels=second_channels)
    arrays = training.make_arrays(sample)
    assert set(training.run(sample, arrays)) == {"y", *sample.shapes} - {"x1"}
    assert_trains_accurately(sample, arrays)


@pytest.mark.parametrize("first", breadth.slow_after(1, range(0, 1200, 200)))
def test_drawn_layers_match_the_reference(first):
    for seed in range(first, first + 200):
        assert_accurate(layer_cases.drawn_training(seed, with_steps=first > 0))


@pytest.mark.parametrize("length", range(3, 17))
def test_every_length_of_a_filter(length):
    assert_accurate(SEQUENCE._replace(filter_shape=(length,)))


@pytest.mark.parametrize("depth", [1, 2, 3, 30])
@pytest.mark.parametrize("padding", [(1, 1), (2, 0), (0, 2), (16, 15)])
def test_volumes_skip_only_the_padding(depth, padding):
    shape, all_padding = (1, 20, depth, 6, 7), (padding, (1, 1), (1, 1))
    assert_accurate(VOLUME._replace(shape=shape, padding=all_padding))


LONG = [
    PLANE._replace(shape=shape, out_channels=16, filter_shape=filter_shape)
    for shape, filter_shape in [
        ((64, 16, 32, 32), (3, 3)),
        ((1, 16, 512, 512), (3, 3)),
        ((1, 16, 48, 48, 48), (3, 3, 3)),
        *(((2, 16, 100_000), (length,)) for length in (3, 5, 7)),
        ((2, 16, 512, 512), (1, 1)),
    ]
]


@pytest.mark.parametrize("sample", breadth.slow_after(1, LONG), ids=layers.label)
@pytest.mark.parametrize("kind", ["x with a mean", "dy with a mean", "sparse dy"])
def test_long_sums_keep_the_bound(sample, kind):
    sample = sample._replace(mean=1e4 if kind == "x with a mean" else 0)
    arrays = training.make_arrays(sample)
    if kind == "dy with a mean":
        arrays["dy"] += 3
    elif kind == "sparse dy":
        arrays["dy"] *= np.random.default_rng(2).random(arrays["dy"].shape) < 1e-4
    assert_trains_accurately(sample, arrays)


@pytest.mark.parametrize("sample", breadth.slow_after(1, layer_cases.LONGEST), ids=layers.label)
def test_partial_sums_in_float64_are_right_for_any_thread_count(sample, monkeypatch, launches):
    arrays = training.make_arrays(sample)
    true = training.expected(sample, arrays)
    for tiling in sample.lower().tilings:
        monkeypatch.setattr(normkit._threads, "_count", 1)
        found = weight_gradient(sample, arrays, tiling)
        assert launches[-1].run.lengths["wide_partials_length"]
        for name, gradient in found.items():
            assert layers.relative_error(gradient, true[name]) <= CONVOLUTION_TOLERANCE
        monkeypatch.setattr(normkit._threads, "_count", 3)
        assert bits(weight_gradient(sample, arrays, tiling)) == bits(found)


@pytest.mark.parametrize("length", [390_000, breadth.slow(780_000), breadth.slow(3_100_000)])
def test_the_longest_sums_of_equal_terms_keep_the_bound(length):
    """Equal terms round in the same direction, so their errors add up."""
    sample = LayerSample((1, 16, length), 16, (1,), trains=True)
    dy, x = np.random.default_rng(0).uniform(1, 2, (2, 16)).astype("f")
    arrays = {name: np.tile(row, (1, length, 1)).mT for name, row in [("dy", dy), ("x", x)]}
    found, totals = weight_gradient(sample, arrays), length * dy.astype("d")
    assert layers.relative_error(found["bias"], totals) <= CONVOLUTION_TOLERANCE
    error = layers.relative_error(found["weight"][..., 0], np.outer(totals, x))
    assert error <= CONVOLUTION_TOLERANCE


@pytest.mark.parametrize(
    "sample",
    [
        PLANE._replace(shape=(3, 72, 45, 50), out_channels=200),
        PLANE._replace(shape=(3, 200, 14, 14), out_channels=200, before=UPDATING),
        VOLUME._replace(shape=(1, 72, 19, 12, 12), out_channels=72),
        VOLUME._replace(shape=(2, 72, 3, 8, 8), out_channels=72, padding=((5, 4), (1, 1), (1, 1))),
        SEQUENCE._replace(shape=(2, 136, 1500), out_channels=136),
        POINTWISE._replace(shape=(3, 300, 24, 24), out_channels=300),
        STRIDED._replace(shape=(3, 72, 30, 30), out_channels=72),
        TRANSPOSED._replace(shape=(2, 136, 12, 12), out_channels=72),
        PLANE._replace(shape=(2, 90, 24, 24), out_channels=72, second_channels=37, upsampling=2),
    ],
    ids=layers.label,
)
def test_any_thread_count_gives_the_same_bits(sample, monkeypatch, launches):
    arrays = training.make_arrays(sample)
    for tiling in sample.tilings:
        results = []
        launches.clear()
        for count in 1, 2, 3, 8, 64:
            monkeypatch.setattr(normkit._threads, "_count", count)
            results.append(bits(training.run(sample, arrays, tiling)))
        assert all(found == results[0] for found in results)
        runs = [each.run for each in launches if "dweight" in each.run.arrays]
        assert len({run.launches[0].tasks for run in runs}) > 1


@KINDS
def test_a_workspace_full_of_nan_changes_no_bit(sample, monkeypatch):
    sample = sample._replace(before=UPDATING, out_channels=70)
    arrays, blocks = training.make_arrays(sample), []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def allocate(size):
        blocks.append(np.full(size, filling, np.uint8))
        return blocks[-1].ctypes.data

    functions = allocate, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda address: None)
    addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    monkeypatch.setattr(program, "allocation_functions", lambda: addresses)
    monkeypatch.setattr(program.Program, "_recover", lambda *_: pytest.fail("out of range"))
    for tiling in sample.tilings:
        filling = 0
        clean = bits(training.run(sample, arrays, tiling))
        filling = 0xFF
        assert bits(training.run(sample, arrays, tiling)) == clean
    assert blocks


@KINDS
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("name", ["x", "dy"])
@pytest.mark.parametrize("place", [0, -1])
def test_the_weights_gradient_refuses_a_value_that_is_not_finite(sample, value, name, place):
    plain = sample._replace(before=None)
    arrays = training.make_arrays(plain)
    arrays["x" if name == "dy" else "dy"] *= 1e3
    arrays[name][(place,) * arrays[name].ndim] = value
    for tiling in plain.lower().tilings:
        with pytest.raises(OutOfRange):
            weight_gradient(plain, arrays, tiling)


@pytest.mark.parametrize("sample", [SEQUENCE, PLANE, VOLUME], ids=["1-D", "2-D", "3-D"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["dy", "weight"])
def test_the_inputs_gradient_gives_no_result_where_a_transform_would_spread(sample, value, name):
    sample = sample._replace(before=steps(activation="relu"))
    arrays, problem = training.make_arrays(sample), sample.lower_training().sources[0].product
    given = {"x": arrays["dy"], "weight": arrays["weight"], AFTER + "x": arrays["x"]}
    calls = [
        ConvolutionCall(problem, NumpyMemory(), _cpu, tiling=tiling)
        for tiling in problem.tilings
        if tiling != DIRECT
    ]
    assert calls and all(call.run(given) is not None for call in calls)
    arrays[name][(-1,) * arrays[name].ndim] = value
    assert all(call.run(given) is None for call in calls)


def test_coefficients_that_are_out_of_range_leave_the_running_statistics():
    sample, memory = PLANE._replace(before=UPDATING), NumpyMemory()
    arrays, plan = training.make_arrays(sample), sample.lower_training()
    arrays["x"][:, -1] *= np.float32(1e30)
    named = {own: arrays[name] for own, name in sample.check().names.items()}
    named |= Measurer(plan.forward, memory, _cpu).moments_of(named, {})
    earlier = bits(arrays)
    with pytest.raises(OutOfRange):
        CoefficientsCall(plan.coefficients, memory, _cpu).forward(named)
    assert bits(arrays) == earlier


@KINDS
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_such_a_value_before_a_norm_is_refused_too(sample, value):
    arrays = training.make_arrays(sample)
    arrays["x"][(-1,) * arrays["x"].ndim] = value
    for tiling in sample.tilings:
        with pytest.raises(OutOfRange):
            training.run(sample, arrays, tiling)


@pytest.mark.parametrize("name", ["x", "dy"])
@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e-8, 1e8, 1e15, 1e30])
def test_values_far_from_one_give_the_right_gradients_or_are_refused(name, scale):
    arrays = training.make_arrays(PLANE)
    arrays[name] *= np.float32(scale)
    try:
        assert_trains_accurately(PLANE, arrays)
    except OutOfRange:
        assert not 1e-10 < scale < 1e10


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"record": Depthwise, "out_channels": 20}, "trains"),
        ({"parameters": ("bias", "gain")}, "gain"),
        ({"before": group_norm("shortcut")}, "before"),
        ({"after": steps(activation="relu")}, "after"),
        ({"after": steps("scale", "shift")}, "after"),
        ({"after": batch_norm()}, "after"),
    ],
)
def test_only_training_refuses_what_it_would_have_to_keep(changes, name):
    sample = PLANE._replace(**changes)
    assert sample._replace(trains=False).check()
    assert_refused(sample.check, name)


@pytest.mark.parametrize(("before", "trains"), [(UPDATING, False), (instance_norm(*RUNNING), True)])
def test_only_a_batch_norm_that_trains_may_update_running_statistics(before, trains):
    assert_refused(PLANE._replace(before=before, trains=trains).check, "before")


def test_a_norms_coefficients_need_room_among_its_operands():
    def check(count):
        whole = expression.apply("silu", NORMALIZED)
        for name in TENSORS[:count]:
            whole = whole * expression.operand(name)
        shapes = {"x": (2, 4, 9), "weight": (6, 4, 3)} | dict.fromkeys(TENSORS[:count], (4,))
        specs = {name: ArraySpec(shape, "float32", "cpu") for name, shape in shapes.items()}
        own = {"expressions": Fusion(after=whole), "tensor_roles": (CHANNELS,) * count}
        before = Side(_ops.GroupNorm, {"groups": 2, "eps": 1e-5} | own)
        return Convolution.check(specs, padding=[(1, 1)], before=before, trains=True)

    assert check(MOST_TENSORS - 3).trains
    assert_refused(lambda: check(MOST_TENSORS - 2), "before")


def assert_refused(check, name):
    with pytest.raises(ArgumentError) as caught:
        check()
    assert caught.value.message(Convolution.name, {}).startswith(f"convolution: {name} ")
