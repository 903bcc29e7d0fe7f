"""`normkit.numpy` against the reference, for every case, dtype and way of holding an array."""

import inspect

import breadth
import cases
import numpy as np
import pytest
import shares
from cases import assert_accurate
from hypothesis import given
from hypothesis import strategies as st
from numpy_cases import as_users_hold_it, random_cases, results

import normkit
import normkit.numpy as nk
from normkit._core import dispatch
from normkit._cpu import program
from normkit.numpy._memory import NumpyMemory


@pytest.mark.parametrize(("case", "dtype"), cases.TYPED, ids=str)
def test_matches_reference_without_a_copy(case, dtype, launches, monkeypatch):
    arrays, dy = case.arrays(dtype)
    read = []
    monkeypatch.setattr(NumpyMemory, "address", lambda _, a: read.append(a) or a.ctypes.data)
    found = results(case, arrays, dy)
    assert_accurate(found, case.expected(arrays, dy), dtype)
    assert all(result is None or result.dtype == dy.dtype for result in found)
    assert found[0].strides == arrays[0].strides
    assert len(launches) == case.launches
    # After a residual sum, backward reads that in place of the input.
    reads = 1 if "residual" in case.names else case.launches
    assert sum(array is arrays[0] for array in read) == reads
    assert np.array_equal(cases.first(case.call(getattr(nk, case.operator), arrays)), found[0])


@pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", breadth.slow("float16")])
def test_16_bit_result_is_the_float32_result_rounded_once(case, dtype):
    (x, *parameters), dy = case.arrays(dtype)
    parameters = [parameter.astype(np.float32) for parameter in parameters]
    narrow = results(case, [x, *parameters], dy)
    wide = results(case, [x.astype(np.float32), *parameters], dy.astype(np.float32))
    for found, true, array in zip(narrow, wide, [x, x, *parameters], strict=True):
        assert found.dtype == array.dtype
        assert np.array_equal(found, true.astype(array.dtype))


@pytest.mark.parametrize("case", cases.LARGE, ids=str)
def test_any_thread_count_gives_the_same_bits(case, monkeypatch):
    monkeypatch.setattr(normkit._threads, "_count", 1)
    monkeypatch.setattr(program, "_ELEMENTS_PER_POOL_THREAD", program._ELEMENTS_PER_THREAD)
    dispatch.clear()  # A planned call keeps its limit.
    with shares.counting_threads() as threads:
        alone = results(case, *case.arrays())
        normkit.set_num_threads(3)
        together = results(case, *case.arrays())
    for found, true in zip(together, alone, strict=True):
        assert np.array_equal(found, true)
    assert threads[0] == 1 and threads[-1] > 1


# NumPy's parameters may be float64 beside any input.
@pytest.mark.parametrize(
    "mistake", [m for m in cases.MISTAKES if "bias has dtype float64" not in m.message], ids=str
)
def test_bad_input_is_refused_before_any_kernel(mistake, launches):
    mistake.case.call(getattr(nk, mistake.case.operator), mistake.case.arrays()[0])
    launches.clear()  # A cached plan for 3 must not answer for 3.0.
    case, arrays = mistake.apply()
    with pytest.raises(mistake.error, match=mistake.message):
        case.call(getattr(nk, case.operator), arrays)
    assert not launches


INTEGER_CASES = [
    *cases.ONE_PER_KERNEL,
    cases.group_norm((2, 6, 3, 5), 3, "silu", extras=("offset", "shortcut")),
    cases.instance_norm((3, 37, 23, 19), channels_last=True),
    cases.rows("add_rms_norm", (3, 4, 19)),
]


@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, "uint8") for case in INTEGER_CASES]
    + [(INTEGER_CASES[0], dtype) for dtype in ("int8", "uint16", "int16", "uint32", "int64")],
    ids=str,
)
def test_integer_input_is_read_where_it_lies(case, dtype, monkeypatch):
    (model, *parameters), dy = case.arrays()
    x, limits = np.empty_like(model, dtype), np.iinfo(dtype)
    # Float32 could not tell the wider integers apart.
    low = limits.min if limits.bits <= 16 else 2**31 - 100
    x[...] = np.random.default_rng(0).integers(low, min(limits.max, 2**31 + 100), x.shape)
    read = []
    monkeypatch.setattr(NumpyMemory, "address", lambda _, a: read.append(a) or a.ctypes.data)
    constants = {name: array.astype("f") for name, array in case.constants().items()}
    y, dx, *gradients = results(case, [x, *parameters], dy, **constants)
    exact = x.astype("f" if limits.bits <= 16 else "d")
    true, _, *true_gradients = case.expected([exact, *parameters], dy)
    assert_accurate([y, *gradients], [true, *true_gradients])
    assert y.dtype == np.float32 and dx is None and any(array is x for array in read)


def test_integer_input_as_it_is_held_and_the_results_dtype():
    image = np.random.default_rng(0).integers(-999, 999, (2, 6, 40, 300), np.int16)
    true = nk.group_norm(image.astype("d"), 2)
    for held in image.astype(">i2"), np.repeat(image, 2, -1)[..., ::2], np.asfortranarray(image):
        assert_accurate([nk.group_norm(held, 2)], [true])
    assert nk.group_norm(image, 2, out_dtype="float16").dtype == np.float16
    assert_accurate([nk.group_norm(image, 2, out=np.empty(image.shape))], [true])
    assert_accurate([nk.group_norm(image, 2, statistics=nk.group_statistics(image, 2))], [true])
    assert_accurate([nk.normalize(image, 1)], [image / abs(image).sum(1, keepdims=True)])
    with pytest.raises(TypeError, match="out has dtype int16"):
        nk.group_norm(image, 2, out=image)


@pytest.mark.parametrize("function", [nk.batch_norm, nk.instance_norm, nk.batch_norm_vjp])
def test_running_statistics_need_a_mode(function):
    x = np.arange(12, dtype="f").reshape(2, 2, 3)
    running = {"running_mean": np.zeros(2, "f"), "running_var": np.ones(2, "f")}
    with pytest.raises(ValueError, match=r"training=False to .* training=True or a momentum"):
        function(x, **running)
    function(x, training=False, **running)
    assert not running["running_mean"].any()
    function(x, training=True, **running)
    np.testing.assert_allclose(running["running_mean"], [0.4, 0.7])
    function(x, momentum=1.0, **running)
    np.testing.assert_allclose(running["running_mean"], [4, 7])


@pytest.mark.parametrize("name", [name for name in nk.__all__ if name.islower()])
def test_a_wrong_keyword_names_the_function_that_was_called(name):
    function = getattr(nk, name)
    required = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'dim'"):
        function(*[None] * len(required), dim=1)


def test_numpy_only_mistakes():
    x = np.ones((2, 4, 3), np.float32)
    with pytest.raises(ValueError, match="channel_axis is 0, expected 1 to 2"):
        nk.group_norm(x, 2, channel_axis=0)
    with pytest.raises(ValueError, match="convention is 'caffe', expected"):
        nk.local_response_norm(x, 2, convention="caffe")
    with pytest.raises(ValueError, match=r"dy has shape \(4, 3\), expected"):
        nk.renorm_vjp(x, 2, 0, 1)[1](x[0])
    with pytest.raises(ValueError, match="n is 0, expected"):
        normkit.set_num_threads(0)


@pytest.mark.parametrize("convention", ["torch", "onnx", "alexnet"])
@pytest.mark.parametrize("channel_axis", [1, 2, -1])
def test_window_conventions_on_any_axis(convention, channel_axis):
    case = cases.lrn((2, 9, 5, 10), 4)
    options = {"convention": convention, "channel_axis": channel_axis}
    assert_accurate(
        results(case, *case.arrays(), **options), case.expected(*case.arrays(), **options)
    )


@pytest.mark.parametrize("channel_axis", [2, -1])
def test_group_norm_on_another_axis(channel_axis):
    case = cases.group_norm((2, 6, 6, 6), 3)
    found = results(case, *case.arrays(), channel_axis=channel_axis)
    assert_accurate(found, case.expected(*case.arrays(), channel_axis=channel_axis))


@breadth.draws(quick=30, full=200)
def test_any_shape_and_strides(draws):
    @draws
    @given(random_cases(), st.data())
    def check_drawn(case, data):
        arrays, dy = case.arrays("float64")
        held_dy, *held = (as_users_hold_it(data.draw, array) for array in (dy, *arrays))
        assert_accurate(results(case, held, held_dy), case.expected(arrays, dy), "float64")

    check_drawn()


@pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)
def test_broadcast_input(case):
    (x, *parameters), dy = case.arrays()
    arrays = [np.broadcast_to(x[:1], x.shape), *parameters]
    dy = np.broadcast_to(dy[..., :1] + dy[:1], dy.shape)
    assert_accurate(results(case, arrays, dy), case.expected(arrays, dy))


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)])
def test_empty_input_gives_empty_output_and_zero_parameter_gradients(shape):
    for empty in (
        cases.group_norm(shape, 2),
        cases.lrn(shape, 3),
        cases.Case("renorm", shape, {"p": 2, "axis": 1, "max_norm": 1}),
        cases.weight_norm(shape, 1),
        cases.batch_norm(shape),
        cases.instance_norm(shape),
        cases.rows("layer_norm", shape),
        cases.rows("add_rms_norm", shape),
    ):
        arrays, dy = empty.arrays()
        for found, array in zip(results(empty, arrays, dy), [dy, *arrays], strict=True):
            assert found.shape == array.shape and not found.any()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("shape", "kept"), [((3, 6, 37), True), ((1, 6, 30001), False)])
def test_backward_keeps_the_slope_of_a_block_in_cache(shape, kept, channels_last, launches):
    case = cases.group_norm(shape, 2, "silu", channels_last=channels_last)
    arrays, dy = case.arrays()
    cases.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy), "float32")
    assert (launches[-1].run.constants["dz_again"].name == "buffered") == kept


@pytest.mark.parametrize("has_statistics", [False, True])
def test_a_pullback_works_inside_the_conversion_of_a_plain_calls_argument(has_statistics):
    class Lazy:
        def __array__(self, dtype=None, copy=None):
            y, pullback = nk.layer_norm_vjp(x, 5)
            return pullback(y**2)[0]

    x = np.random.default_rng(0).standard_normal((2, 8, 5))
    statistics = nk.group_statistics(x, 2) if has_statistics else None
    found, true = (nk.group_norm(a, 2, statistics=statistics) for a in (Lazy(), np.asarray(Lazy())))
    np.testing.assert_array_equal(found, true)
