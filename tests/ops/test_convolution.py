"""The convolution's kernel and its check, through NumPy's arrays."""

import breadth
import layer_cases
import numpy as np
import pytest
import shares
from layer_cases import SILU, assert_accurate

import normkit
from normkit import _ops, _reference
from normkit._command.check import layers
from normkit._core import winograd
from normkit._core.slots import ArraySpec
from normkit._devices.layer_samples import LAYER_SAMPLES, LayerSample, batch_norm, steps
from normkit._ops.checks import ArgumentError
from normkit._ops.convolution import Convolution, Depthwise, Linear, Side, Transposed

PLANE = LayerSample((2, 20, 13, 18), 24, (3, 3), SILU, steps("shortcut"))
VOLUME = PLANE._replace(shape=(1, 20, 7, 9, 10), filter_shape=(3, 3, 3))
SEQUENCE = PLANE._replace(shape=(2, 20, 150), filter_shape=(7,), dilation=3)
RANKS = pytest.mark.parametrize("sample", [SEQUENCE, PLANE, VOLUME], ids=["1-D", "2-D", "3-D"])


def kernels(launches):
    return [program.run.kernel.name for program in launches]


TRANSFORMS = {
    transform
    for filter_shape in layer_cases.FILTERS
    for tiling in [*winograd.tilings_for(filter_shape), winograd.DIRECT]
    for transform in (tiling.down, tiling.across)
}


@pytest.mark.parametrize("transform", sorted(TRANSFORMS), ids=lambda t: f"F{t.outputs}_{t.length}")
def test_a_transform_correlates_and_its_data_matrices_are_exact_in_float32(transform):
    random = np.random.default_rng(0)
    x, weight = random.standard_normal(transform.points), random.standard_normal(transform.length)
    products = np.dot(transform.for_filters, weight) * np.dot(transform.for_inputs, x)
    assert np.allclose(np.dot(transform.for_outputs, products), np.correlate(x, weight), atol=1e-12)
    for matrix in transform.for_inputs, transform.for_outputs:
        assert np.array_equal(np.float32(matrix), matrix)


@pytest.mark.parametrize(
    ("x", "weight", "padding", "dilation", "stride"),
    [
        ((2, 3, 7, 9), (4, 3, 3, 2), [(2, 1), (0, 3)], 2, 1),
        ((2, 3, 8, 9), (3, 1, 3, 2), [(0, 0), (0, 0)], 1, 2),
        ((3, 2, 21), (4, 2, 4), [(6, 1)], 2, 3),
        ((1, 2, 5, 6, 7), (3, 2, 1, 2, 3), [(0, 1), (1, 1), (4, 0)], 1, 2),
    ],
)
def test_the_reference_agrees_with_pytorch(x, weight, padding, dilation, stride):
    torch = pytest.importorskip("torch")
    convolve, groups = getattr(torch, f"conv{len(padding)}d"), x[1] // weight[1]
    zeros = [count for pair in reversed(padding) for count in pair]
    _assert_agree(
        lambda *arrays: _reference.convolution(*arrays, padding, dilation, stride),
        lambda x, *rest: convolve(
            torch.nn.functional.pad(x, zeros), *rest, stride, 0, dilation, groups
        ),
        [x, weight, weight[:1]],
    )


@pytest.mark.parametrize(
    ("x", "weight", "padding", "stride"),
    [
        ((2, 4, 6, 10), (4, 3, 3, 2), [(1, 1), (2, 2)], 2),
        ((3, 2, 9), (2, 5, 8), [(5, 3)], 4),
        ((1, 2, 3, 4, 5), (2, 3, 1, 2, 3), [(0, 0), (1, 1), (2, 2)], 1),
    ],
)
def test_the_transposed_reference_agrees_with_pytorch(x, weight, padding, stride):
    torch = pytest.importorskip("torch")
    convolve = getattr(torch, f"conv_transpose{len(padding)}d")
    fronts, extras = [a for a, _ in padding], [a - b for a, b in padding]
    _assert_agree(
        lambda *arrays: _reference.transposed_convolution(*arrays, padding, stride),
        lambda *tensors: convolve(*tensors, stride, fronts, extras),
        [x, weight, weight[1:2]],
    )


def _assert_agree(reference, native, shapes):
    """Compares the result, and the gradients of the input, the weight and the bias."""
    import torch

    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in shapes]
    y, pullback = reference(*arrays)
    dy, leaves = random.standard_normal(y.shape), [torch.tensor(a).requires_grad_() for a in arrays]
    true = native(*leaves)
    gradients = torch.autograd.grad(true, leaves, torch.tensor(dy))
    for found, wanted in zip((y, *pullback(dy)), (true.detach(), *gradients), strict=True):
        np.testing.assert_allclose(found, wanted.numpy(), rtol=0, atol=1e-12, strict=True)


@pytest.mark.parametrize("sample", LAYER_SAMPLES, ids=layers.label)
def test_samples_match_the_reference(sample, launches):
    assert_accurate(sample)
    tilings = sample.tilings
    assert kernels(launches).count("convolution.forward") == len(tilings)


@pytest.mark.parametrize("first", breadth.slow_after(1, range(0, 1000, 100)))
def test_drawn_shapes_match_the_reference(first):
    for seed in range(first, first + 100):
        assert_accurate(layer_cases.drawn(seed, with_steps=first > 0))


@pytest.mark.parametrize("first", breadth.slow_after(1, range(0, 500, 100)))
def test_drawn_layers_without_a_transform_match_the_reference(first):
    for seed in range(first, first + 100):
        assert_accurate(layer_cases.drawn_direct(seed, with_steps=first > 0))


@pytest.mark.parametrize("length", range(3, 17))
def test_every_length_of_a_filter(length):
    assert_accurate(SEQUENCE._replace(filter_shape=(length,)))


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("padding", [(1, 1), (2, 0), (0, 2), (6, 5)])
def test_thin_volumes_skip_only_the_padding(depth, padding):
    shape, all_padding = (1, 20, depth, 6, 7), (padding, (1, 1), (1, 1))
    assert_accurate(VOLUME._replace(shape=shape, padding=all_padding))


def test_every_sample_gets_the_pooled_statistics():
    assert_accurate(PLANE._replace(before=batch_norm(training=True)))


@pytest.mark.parametrize(
    ("shape", "filter_shape"),
    [((1, 2048, 8, 8), (3, 3)), ((1, 640, 4, 8, 8), (3, 3, 3)), ((1, 1536, 200), (16,))],
)
def test_long_sums_keep_the_bound(shape, filter_shape):
    assert_accurate(PLANE._replace(shape=shape, filter_shape=filter_shape))


def test_the_longest_direct_sum_of_equal_terms_keeps_the_bound():
    sample = LayerSample((1, 40_000, 24), 64, (1,), parameters=())
    arrays = layers.make_arrays(sample)
    arrays["x"][...], arrays["weight"][...] = arrays["x"][:, :1], arrays["weight"][:, :1]
    true = layers.expected(sample, arrays)
    assert abs(layers.run(sample, arrays).y - true).max() <= 5e-6 * abs(true).max()


@pytest.mark.parametrize(
    ("shape", "filter_shape"),
    [
        ((1, 96, 128, 128), (3, 3)),
        ((1, 32, 8, 48, 48), (3, 3, 3)),
        *(((1, 96, 20000), (length,)) for length in (3, 5, 7)),
    ],
)
@pytest.mark.parametrize("corner", [0, -1])
def test_a_corner_weight_that_outweighs_the_rest_keeps_the_bound(shape, filter_shape, corner):
    """The transforms magnify a corner's rounding most, and all later terms round at its size."""
    sample = LayerSample(shape, 64, filter_shape)
    arrays = layers.make_arrays(sample)
    arrays["weight"][0, 0, *[corner] * len(filter_shape)] = 5
    true = layers.expected(sample, arrays)
    assert abs(layers.run(sample, arrays).y - true).max() <= 5e-6 * abs(true).max()


@RANKS
@pytest.mark.parametrize("reads_planar", [False, True])
def test_a_large_mean_before_the_norm_keeps_the_bound(sample, reads_planar):
    assert_accurate(sample._replace(mean=1e4, reads_planar=reads_planar))


@RANKS
def test_the_moments_of_a_result_with_a_large_mean_keep_their_digits(sample):
    arrays = layers.make_arrays(sample)
    arrays["bias"] += 1e4
    y, moments, _ = layers.run(sample, arrays)
    rows = y.astype("d").reshape(len(moments) // 2, -1)
    assert np.allclose(moments[::2], rows.mean(1), rtol=0, atol=1e-9)
    assert np.allclose(moments[1::2], rows.var(1), rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    "sample",
    [
        PLANE._replace(shape=(3, 40, 45, 50), out_channels=200),
        PLANE._replace(shape=(3, 200, 14, 14), out_channels=200),
        VOLUME._replace(shape=(1, 40, 19, 12, 12), out_channels=72),
        VOLUME._replace(shape=(2, 72, 3, 8, 8), out_channels=72, padding=((5, 4), (1, 1), (1, 1))),
        VOLUME._replace(shape=(1, 40, 11, 24, 24), out_channels=72, filter_shape=(1, 3, 3)),
        SEQUENCE._replace(shape=(2, 72, 1500), out_channels=136),
        PLANE._replace(shape=(3, 200, 24, 24), out_channels=300, filter_shape=(1, 1)),
        VOLUME._replace(shape=(1, 40, 19, 22, 22), out_channels=72, stride=2),
        VOLUME._replace(
            shape=(1, 40, 40, 6, 6), filter_shape=(2, 4, 2), stride=2, record=Transposed
        ),
        PLANE._replace(shape=(3, 40, 45, 50), out_channels=40, record=Depthwise),
        VOLUME._replace(shape=(1, 24, 19, 12, 12), record=Depthwise),
    ],
    ids=layers.label,
)
def test_any_thread_count_gives_the_same_bits(sample, monkeypatch, launches):
    arrays, results, cuts = layers.make_arrays(sample), [], set()
    for count in 1, 2, 3, 8, 64:
        monkeypatch.setattr(normkit._threads, "_count", count)
        results.append(layers.run(sample, arrays))
        settings = launches[-1].run.settings
        cuts.add(tuple(settings[f"{axis}_parts"] for axis in ("tile", "plane", "band")))
    for found in results[1:]:
        assert found.y.tobytes() == results[0].y.tobytes()
        assert found.moments.tobytes() == results[0].moments.tobytes()
    assert len(cuts) > 1


def test_the_threads_all_take_part(monkeypatch):
    sample = PLANE._replace(shape=(1, 64, 64, 64), out_channels=64)
    monkeypatch.setattr(normkit._threads, "_count", 3)
    with shares.counting_threads() as threads:
        layers.run(sample, layers.make_arrays(sample))
    assert threads[-1] == 3


@RANKS
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("name", ["x", "weight"])
@pytest.mark.parametrize("place", [0, -1])
def test_a_value_that_a_transform_would_spread_gives_no_result(sample, value, name, place):
    plain = sample._replace(before=None)
    arrays = layers.make_arrays(plain)
    arrays["x" if name == "weight" else "weight"] *= 1e3
    arrays[name][(place,) * arrays[name].ndim] = value
    for tiling in winograd.tilings_for(plain.filter_shape):
        assert layers.run(plain, arrays, tiling) is None


@pytest.mark.parametrize(
    "sample",
    [
        LayerSample((2, 19, 9, 10), 24, (1, 1)),
        LayerSample((2, 19, 9, 10), 24, (3, 3), stride=2),
        LayerSample((2, 19, 9, 10), 24, (4, 4), stride=2, record=Transposed),
        LayerSample((2, 1, 9, 10), 1, (3, 3), record=Depthwise),
    ],
    ids=layers.label,
)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_without_a_transform_such_an_input_reaches_only_its_own_results(sample, value):
    arrays = layers.make_arrays(sample)
    arrays["x"][0, 0, 4, 6] = arrays["x"][1, -1, -1, -1] = value
    found, true = layers.run(sample, arrays).y, layers.expected(sample, arrays)
    assert 0 < np.isfinite(true).mean() < 1
    assert np.allclose(found, true, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_such_a_weight_counts_even_where_it_meets_only_padding(value):
    sample = VOLUME._replace(shape=(1, 20, 1, 9, 10))
    arrays = layers.make_arrays(sample)
    arrays["weight"][3, 2, 0, 0, 0] = value
    assert layers.run(sample, arrays) is None


@RANKS
@pytest.mark.parametrize("measures", [False, True])
def test_a_flat_sample_gives_no_result_with_a_ripple(sample, measures):
    padding = ((0, 0),) * len(sample.filter_shape)
    plain = sample._replace(before=None, after=None, padding=padding, measures=measures)
    arrays, tiling = layers.make_arrays(plain), winograd.tilings_for(plain.filter_shape)[0]
    arrays["weight"][0] *= 1e-7  # One channel that is all but dead is no reason.
    assert layers.run(plain, arrays, tiling) is not None
    arrays["x"][-1] = 0.3
    assert layers.run(plain, arrays, tiling) is None


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("tiling", [None, winograd.DIRECT])
def test_inputs_whose_squares_leave_float32_give_the_right_result_or_none(scale, tiling):
    arrays = layers.make_arrays(PLANE)
    arrays["x"] *= np.float32(scale)
    found, true = layers.run(PLANE, arrays, tiling), layers.expected(PLANE, arrays)
    assert found is None or abs(found.y - true).max() <= 5e-6 * abs(true).max()


def test_a_nan_in_a_shortcut_stays_in_its_place():
    arrays = layers.make_arrays(PLANE)
    arrays["after_shortcut"][1, 2, 3, 4] = np.nan
    assert np.argwhere(np.isnan(layers.run(PLANE, arrays).y)).tolist() == [[1, 2, 3, 4]]


def _unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, "u1"), 1)
    moved[...] = array
    return moved


def _read_only(array):
    array = array.copy("K")
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "held",
    [
        lambda array: np.repeat(array, 2, -1)[..., ::2],
        lambda array: np.flip(np.flip(array).copy()),
        np.asfortranarray,
        _unaligned,
        _read_only,
    ],
    ids=["strided", "reversed", "permuted", "unaligned", "read-only"],
)
def test_arrays_as_users_hold_them_give_the_same_result(held):
    sample = PLANE._replace(before=steps("offset"), second_channels=7, parameters=("bias", "gain"))
    arrays = layers.make_arrays(sample)
    found = layers.run(sample, {name: held(array) for name, array in arrays.items()})
    assert np.array_equal(found.y, layers.run(sample, arrays).y)


def _specs(**shapes):
    given = {"x": (2, 4, 9, 9), "weight": (6, 4, 3, 3)} | shapes
    return {name: ArraySpec(shape, "float32", "cpu") for name, shape in given.items()}


_TRAINING = {"training": True, "momentum": 0.1, "eps": 1e-5}


@pytest.mark.parametrize(
    ("arrays", "attributes", "name"),
    [
        (_specs(x=(4, 9)), {}, "x"),
        (_specs(x=(0, 4, 9, 9)), {}, "x"),
        (_specs(x=(2, 4, 2, 9)), {"padding": [(0, 0), (0, 0)]}, "x"),
        (_specs() | {"x": ArraySpec((2, 4, 9, 9), "float64", "cpu")}, {}, "x"),
        (_specs(x=(2, 5000, 9, 9), weight=(6, 5000, 3, 3)), {}, "weight"),
        (_specs(), {"stride": (1, 0)}, "stride"),
        (_specs(), {"stride": (1, 33)}, "stride"),
        (_specs(), {"stride": (2,)}, "stride"),
        (_specs(weight=(6, 4, 3)), {}, "weight"),
        (_specs(weight=(6, 5, 3, 3)), {}, "weight"),
        (_specs(bias=(4,)), {}, "bias"),
        (_specs(gain=(1, 6, 1, 1)), {}, "gain"),
        (_specs(x1=(2, 4, 9, 8), weight=(6, 8, 3, 3)), {}, "x1"),
        (_specs(), {"padding": [(1, 1)]}, "padding"),
        (_specs(), {"padding": [(1, 1), (1, -1)]}, "padding"),
        (_specs(), {"dilation": 2}, "dilation"),
        (_specs(), {"dilation": 0}, "dilation"),
        (_specs(), {"upsampling": [(0, 1)]}, "upsampling"),
        (_specs(), {"before": Side(_ops.LayerNorm, {})}, "before"),
        (_specs(), {"after": Side(_ops.InstanceNorm, _TRAINING)}, "after"),
        (
            _specs(running_mean=(4,), running_var=(4,)),
            {"before": Side(_ops.BatchNorm, _TRAINING)},
            "before",
        ),
    ],
)
def test_the_check_names_a_bad_argument(arrays, attributes, name):
    with pytest.raises(ArgumentError) as caught:
        Convolution.check(arrays, **{"padding": [(1, 1), (1, 1)]} | attributes)
    assert caught.value.message(Convolution.name, {}).startswith(f"convolution: {name} ")


@pytest.mark.parametrize(
    ("record", "arrays", "attributes", "name"),
    [
        (Depthwise, _specs(weight=(8, 1, 3, 3)), {}, "weight"),
        (Depthwise, _specs(x=(2, 4, 9, 99), weight=(4, 1, 3, 33)), {}, "weight"),
        (Transposed, _specs(), {}, "weight"),
        (Transposed, _specs(weight=(4, 6, 3, 3)), {"stride": (2, 2)}, "weight"),
        (Transposed, _specs(weight=(4, 6, 3, 3), bias=(4,)), {}, "bias"),
        (Transposed, _specs(weight=(4, 6, 3, 3), gain=(4,)), {}, "gain"),
        (Transposed, _specs(weight=(4, 6, 3, 3)), {"padding": [(6, 5), (0, 0)]}, "x"),
        (Linear, _specs(), {"padding": []}, "weight"),
        (Linear, _specs(weight=(6, 4)), {"padding": []}, "weight"),
    ],
)
def test_the_other_kinds_name_a_bad_argument(record, arrays, attributes, name):
    with pytest.raises(ArgumentError) as caught:
        record.check(arrays, **{"padding": [(1, 1), (1, 1)]} | attributes)
    assert caught.value.message(record.name, {}).startswith(f"convolution: {name} ")
