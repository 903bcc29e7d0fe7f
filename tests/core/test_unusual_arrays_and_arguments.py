"""Tensors as they come, arguments that make no sense, and sizes at the limits."""

import gc
import itertools
import math
import tracemalloc

import breadth
import cases
import numpy as np
import pytest
import torch
from cases import assert_accurate
from hypothesis import given
from hypothesis import strategies as st
from numpy_cases import random_cases, results
from torch.testing._internal.two_tensor import TwoTensor
from torch_cases import differentiate, expected, function_of, leaves, to_array, to_tensor

import normkit.numpy as nk
from normkit import _reference
from normkit._cpu import bind, schedule_transposition
from normkit.numpy._memory import NumpyMemory

ONE_PER_OPERATOR = list({case.operator: case for case in reversed(cases.SMALL)}.values())
every_operator = pytest.mark.parametrize("case", ONE_PER_OPERATOR, ids=str)


def held(draw, array):
    """The same values in a tensor that is permuted, stepped and offset."""
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 2])) for _ in order]
    shape = [array.shape[axis] * step for axis, step in zip(order, steps, strict=True)]
    offset = draw(st.integers(0, 3))
    base = torch.full([offset + math.prod(shape)], math.nan, dtype=torch.float64)[offset:]
    view = base.view(shape)[tuple(slice(None, None, step) for step in steps)]
    return view.permute(np.argsort(order).tolist()).copy_(to_tensor(array))


@breadth.draws(quick=30, full=150)
def test_any_tensor(draws):
    @draws
    @given(random_cases(), st.data())
    def check_drawn(case, data):
        arrays, dy = case.arrays("float64")
        tensors = [held(data.draw, array).requires_grad_() for array in arrays]
        found = differentiate(function_of(case), tensors, held(data.draw, dy))
        assert_accurate(map(to_array, found), expected(case, arrays, dy), "float64")

    check_drawn()


@every_operator
def test_an_expanded_input_and_the_gradient_of_a_sum(case):
    (x, *parameters), dy = case.arrays("float64")
    arrays = [np.broadcast_to(x[:1], x.shape), *parameters]
    tensors = [to_tensor(x)[:1].expand(x.shape).requires_grad_(), *leaves(parameters)]
    gradient = torch.autograd.grad(function_of(case)(*tensors).sum(), tensors[0])[0]
    true = expected(case, arrays, np.ones_like(dy))[1]
    np.testing.assert_allclose(gradient, true, atol=1e-10)


@every_operator
def test_unaligned_tensors_and_memory_maps(case, tmp_path, launches):
    (x, *parameters), dy = case.arrays()
    (tmp_path / "x").write_bytes(b"\0" + x.tobytes())
    mapped = np.memmap(tmp_path / "x", x.dtype, "r", 1, x.shape)
    assert_accurate(results(case, [mapped, *parameters], dy), case.expected([x, *parameters], dy))
    unaligned = torch.frombuffer(bytearray(b"\0" + x.tobytes()), dtype=torch.float32, offset=1)
    y = function_of(case)(unaligned.view(x.shape), *map(to_tensor, parameters))
    assert_accurate([to_array(y)], expected(case, [x, *parameters], dy)[:1])
    assert len(launches) == 3


@every_operator
def test_tensors_without_plain_data_never_reach_a_kernel(case, launches):
    arrays, dy = case.arrays()
    x, *parameters = map(to_tensor, arrays)
    y = function_of(case)(TwoTensor(x, x.clone()), *parameters)
    np.testing.assert_allclose(y.b, expected(case, arrays, dy)[0], rtol=1e-4, atol=1e-5)
    function = function_of(case)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert function(*map(mode.from_tensor, (x, *parameters))).shape == x.shape
    assert not launches


ABSURD = [10**9, 10**12, 10**30, -(10**30), math.nan, math.inf, 1e300, True, "3", 2j, [[]]]
NUMBERS = {
    "group_norm": ["eps", "channel_axis", "lengths", "modulation"],
    **dict.fromkeys(("instance_norm", "batch_norm"), ("eps", "momentum", "channel_axis")),
    **dict.fromkeys(
        ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"), ("eps", "channel_axis")
    ),
    "spectral_norm": ["eps"],
}


def result_or_none(case, arrays, constants, name):
    """None after an error, which must name the argument."""
    try:
        return cases.first(getattr(nk, case.operator)(**case.keywords(arrays), **constants))
    except (TypeError, ValueError) as error:
        assert f": {name} " in str(error) and ", expected " in str(error)
        return None


@every_operator
def test_absurd_arguments_get_the_right_answer_or_an_error_at_once(case):
    arrays, _ = case.arrays("float64")
    constants = case.constants()
    names = [*case.attributes, *NUMBERS.get(case.operator, ())]
    for name, value in itertools.product(names, ABSURD):
        odd = case._replace(attributes=case.attributes | {name: value})
        result_or_none(odd, arrays, constants, name)  # It may compile a kernel.
        tracemalloc.start()
        found = result_or_none(odd, arrays, constants, name)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak_bytes < 1 << 20, (name, value)
        if found is None:
            continue
        is_number = type(value) in (int, float) and not math.isnan(value)
        assert is_number or (name == "training" and value is True), (name, value)
        if (case.operator, name) == ("normalize", "p"):  # The reference's powers would overflow.
            odd = case._replace(attributes=case.attributes | {"p": math.copysign(math.inf, value)})
        with np.errstate(all="ignore"):
            true, _ = odd.call(getattr(_reference, case.operator), arrays)
        np.testing.assert_allclose(found, cases.first(true), 1e-9, 1e-12, err_msg=f"{name} {value}")


@pytest.mark.parametrize(
    "case",
    [c for c in ONE_PER_OPERATOR if c.operator not in ("weight_norm", "spectral_norm")],
    ids=str,
)
def test_an_allocation_that_fails_raises_the_frameworks_error(case):
    arrays, _ = case.arrays()
    shape = (2**45, *case.shape[1:])
    vast = [np.broadcast_to(a[:1], shape) if a.shape == case.shape else a for a in arrays]
    with pytest.raises(MemoryError):
        case.call(getattr(nk, case.operator), vast)
    tensors = [t[:1].expand(shape) if t.shape == case.shape else t for t in map(to_tensor, arrays)]
    with pytest.raises(RuntimeError, match=r"can't allocate memory|not enough memory"):
        function_of(case)(*tensors)


@pytest.mark.huge
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_group_of_a_hundred_million_values(channels_last):
    case = cases.group_norm((1, 4, 25_000_000), 1, mean=1e4, channels_last=channels_last)
    arrays, dy = case.arrays()
    assert_accurate(results(case, arrays, dy)[:2], case.expected(arrays, dy)[:2])


PERIOD = 7  # of the huge input along its first axis, so that a wrapped offset reads other values


@pytest.mark.huge
@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("group_norm", {"num_groups": 2}),
        ("instance_norm", {}),
        ("batch_norm", {}),
        ("layer_norm", {"normalized_shape": 4099}),
        ("rms_norm", {"normalized_shape": 8, "channel_axis": 1}),
        ("local_response_norm", {"size": 3, "alpha": 1.0}),
        ("renorm", {"p": 2, "axis": 0, "max_norm": 1.0}),
        ("weight_norm", {"axis": 1}),
        ("spectral_norm", {"n_power_iterations": 0}),
    ],
)
def test_past_two_to_the_31_elements(operator, attributes):
    """Needs 16 GiB. The input repeats one block, so the reference of the block predicts the end."""
    gc.collect()  # Compiling leaves cycles that hold the last test's arrays.
    block = np.random.default_rng(0).standard_normal((PERIOD, 8, 4099)).astype(np.float16)
    repeats = 2**31 // block.size + 2
    x, small, large = np.tile(block, (repeats, 1, 1)), [], []
    if operator == "weight_norm":
        small, large = [np.full(8, 128 / repeats**0.5)], [np.full(8, 128, "f")]
    if operator == "spectral_norm":
        u, v = np.eye(PERIOD, dtype="f")[-1], np.sign(block[-1]).ravel().astype("f") / 2**14
        small, large = [u, v], [np.pad(u, (len(x) - PERIOD, 0)), v]
    true, true_pullback = getattr(_reference, operator)(block, *small, **attributes)
    y, pullback = getattr(nk, f"{operator}_vjp")(x, *large, **attributes)
    assert x.size > 2**31
    np.testing.assert_allclose(y[-PERIOD:], true, rtol=2**-10, atol=2e-6 * abs(true).max())
    if operator != "spectral_norm":  # whose gradient at the end grows with the repeats
        y.reshape(repeats, -1)[:] = block[::-1].ravel()
        true = true_pullback(block[::-1])[0]
        np.testing.assert_allclose(
            pullback(y)[0][-PERIOD:], true, rtol=2**-10, atol=2e-6 * abs(true).max()
        )


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize(
    "sides", [(3, 8, 1400), (2, 131, 137), (1, 5, 7001), (2, 3, 7001), (1, 1031, 263)]
)
def test_the_transposing_copy_moves_every_bit(dtype, sides):
    itemsize = np.dtype(cases.DTYPES[dtype]).itemsize
    bits = np.frombuffer(
        np.random.default_rng(0).bytes(math.prod(sides) * itemsize), f"u{itemsize}"
    )
    for source in (
        bits.reshape(sides).swapaxes(1, 2),
        bits.reshape(np.take(sides, [0, 2, 1])).swapaxes(1, 2),
    ):
        copy, memory = np.zeros(source.shape, bits.dtype), NumpyMemory()
        schedule = schedule_transposition(
            source.shape, memory.strides(source), memory.strides(copy), dtype
        )
        bind(schedule, memory)({"y": copy, "x": source})
        assert np.array_equal(copy, source)
