import cases
import numpy as np
import pytest
from cases import assert_accurate
from hypothesis import given, settings
from hypothesis import strategies as st

import normkit
import normkit.numpy as nk
from normkit.numpy._memory import NumpyMemory


def results(case, arrays, dy, **extra):
    return case.differentiate(getattr(nk, f"{case.operator}_vjp"), arrays, dy, **extra)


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
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_result_is_the_float32_result_rounded_once(case, dtype):
    (x, *parameters), dy = case.arrays(dtype)
    parameters = [parameter.astype(np.float32) for parameter in parameters]
    narrow = results(case, [x, *parameters], dy)
    wide = results(case, [x.astype(np.float32), *parameters], dy.astype(np.float32))
    for found, true, array in zip(narrow, wide, [x, x, *parameters], strict=True):
        assert found.dtype == array.dtype
        assert np.array_equal(found, true.astype(array.dtype))


@pytest.mark.parametrize("case", cases.LARGE, ids=str)
def test_any_thread_count_gives_the_same_bits(case, launches, monkeypatch):
    monkeypatch.setattr(normkit._threads, "_count", 1)
    alone = results(case, *case.arrays())
    normkit.set_num_threads(3)
    for found, true in zip(results(case, *case.arrays()), alone, strict=True):
        assert np.array_equal(found, true)
    assert launches[0][1] == 1 and launches[-1][1] > 1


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


@st.composite
def random_cases(draw):
    shape = (draw(st.integers(1, 3)), draw(st.integers(3, 40)), *draw(POSITIONS))
    axis = draw(st.integers(0, 1))
    groups = [g for g in range(1, shape[1] // 3 + 1) if shape[1] % g == 0]
    options = [
        cases.group_norm(shape, draw(st.sampled_from(groups))),
        cases.lrn((*shape, 1), draw(st.integers(1, 9))),
        cases.renorm((*shape, 3), 2, axis),
        cases.weight_norm((*shape, 3), axis),
        cases.batch_norm((*shape, 3), training=draw(st.booleans())),
        cases.instance_norm((*shape, 3)),
        cases.rows("layer_norm", shape, channel_axis=1),
        cases.rows("add_rms_norm", (*shape, 3), axes=1 + axis),
        cases.spectral_norm(shape, axis),
    ]
    return draw(st.sampled_from(options))


POSITIONS = st.lists(st.integers(1, 70), max_size=1) | st.lists(st.integers(1, 6), max_size=3)


def as_users_hold_it(draw, array):
    """The same values, permuted, stepped, reversed, unaligned, byte-swapped or read-only."""
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in order]
    dtype = array.dtype.newbyteorder(draw(st.sampled_from("===S")))
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    memory = np.zeros(int(np.prod(shape)) * dtype.itemsize + 1, np.uint8)
    base = np.ndarray(shape, dtype, memory, offset=draw(st.sampled_from([0, 0, 1])))
    view = base[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    view.flags.writeable = draw(st.booleans())
    return view


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(random_cases(), st.data())
def test_any_shape_and_strides(case, data):
    arrays, dy = case.arrays("float64")
    held_dy, *held = (as_users_hold_it(data.draw, array) for array in (dy, *arrays))
    assert_accurate(results(case, held, held_dy), case.expected(arrays, dy), "float64")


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
@pytest.mark.parametrize(("shape", "kept"), [((3, 6, 37), "kept"), ((1, 6, 30001), None)])
def test_backward_keeps_the_slope_of_a_block_in_cache(shape, kept, channels_last, launches):
    case = cases.group_norm(shape, 2, "silu", channels_last=channels_last)
    arrays, dy = case.arrays()
    cases.assert_accurate(results(case, arrays, dy), case.expected(arrays, dy), "float32")
    assert launches[-1][0].run.constants["holder"] == kept
