"""`normkit.paddle.functional` against the reference and Paddle's own operators."""

import breadth
import cases
import chains
import extremes
import numpy as np
import paddle
import pytest
from cases import assert_accurate
from hypothesis import given
from hypothesis import strategies as st
from paddle_cases import differentiate, function_of, results, to_array, to_tensor

import normkit.paddle.functional as F
from normkit._core import dispatch
from normkit._cpu.program import Program
from normkit._reference.activations import activate
from normkit.paddle import _dispatch
from normkit.paddle._operators import primitives

small = pytest.mark.parametrize("case", breadth.slow_except(cases.TYPICAL, cases.SMALL), ids=str)
one_per_kernel = pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)


@pytest.mark.parametrize(("case", "dtype"), cases.TYPED, ids=str)
def test_matches_reference(case, dtype, launches):
    arrays, dy = case.arrays(dtype)
    assert_accurate(results(function_of(case), arrays, dy), case.expected(arrays, dy), dtype)
    assert len(launches) == case.launches


@pytest.mark.parametrize("data_format", ["NCL", "NLC", "NCHW", "NHWC", "NCDHW", "NDHWC"])
def test_every_data_format_matches_paddle_without_a_copy(data_format, monkeypatch):
    def record(program, arrays):
        read.append(arrays["x"].data_ptr())
        launch(program, arrays)

    read, launch = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", record)
    random = np.random.default_rng(0)
    x, dy = random.standard_normal((2, 3, 6, 4, 5, 6))[(..., *[0] * (5 - len(data_format)))]
    x, dy = (np.resize(a, (*a.shape[:-1], 6)).astype("f") for a in (x, dy))
    weight, bias = random.standard_normal((2, 6), "f")
    for arrays, call in [
        ([x, weight, bias], lambda M, x, w, b: M.group_norm(x, 3, 1e-3, w, b, data_format)),
        ([x], lambda M, x: M.local_response_norm(x, 4, 0.5, data_format=data_format)),
    ]:
        tensors = [to_tensor(array, trainable=True) for array in arrays]
        ours, native = (
            differentiate(lambda *t, M=M, call=call: call(M, *t), tensors, to_tensor(dy))
            for M in (F, paddle.nn.functional)
        )
        for found, true in zip(ours, native, strict=True):
            np.testing.assert_allclose(found.numpy(), true.numpy(), rtol=1e-4, atol=2e-5)
        assert ours[0].is_contiguous() and read == [tensors[0].data_ptr()] * 2
        read.clear()


def test_renorm_matches_paddle():
    x = to_tensor(np.random.default_rng(0).standard_normal((5, 3, 4), "f"))
    for p, axis in (1.0, 0), (2.0, -1), (3.0, 1):
        np.testing.assert_allclose(F.renorm(x, p, axis, 2.5), paddle.renorm(x, p, axis, 2.5), 1e-5)


def test_group_norm_takes_pytorchs_order_and_names():
    x, weight, bias = map(to_tensor, cases.SMALL[0].arrays()[0])
    true = F.group_norm(x, 3, 0.5, weight, bias)
    assert F.group_norm(x, 3, weight, bias, 0.5).equal_all(true)
    assert F.group_norm(input=x, num_groups=3, weight=weight, bias=bias, eps=0.5).equal_all(true)
    with pytest.raises(TypeError, match="multiple values"):
        F.group_norm(x, 3, weight, weight=weight)
    with pytest.raises(ValueError, match="data_format is 'CHWN', expected"):
        F.group_norm(x, 3, data_format="CHWN")


@one_per_kernel
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[::-1],
        lambda t: paddle.concat([t[:1], t])[1:],
        lambda t: t.T.clone().contiguous().T,
        lambda t: t[:1].expand(t.shape),
    ],
)
def test_strided_views(case, view):
    (x, *parameters), dy = case.arrays()
    held, upstream = view(to_tensor(x)).detach(), view(to_tensor(dy))
    held.stop_gradient = False
    found = differentiate(
        function_of(case), [held, *(to_tensor(p, True) for p in parameters)], upstream
    )
    assert found[0].is_contiguous()
    assert_accurate(
        map(to_array, found), case.expected([held.numpy(), *parameters], upstream.numpy())
    )


@small
def test_second_derivative_matches_finite_differences_of_the_reference(case):
    arrays, dy = case.arrays("float64")
    tensors = [to_tensor(array, trainable=True) for array in arrays]
    first = differentiate(function_of(case), tensors, to_tensor(dy), create_graph=True)
    assert_accurate(map(to_array, first), case.expected(arrays, dy), "float64")
    direction = np.random.default_rng(1).standard_normal(dy.shape)
    present = [index for index, tensor in enumerate(tensors) if tensor is not None]
    inputs = [tensors[index] for index in present]
    second = paddle.grad((first[1] * to_tensor(direction)).sum(), inputs, allow_unused=True)
    # The Hessian is symmetric, so these are the gradients' own derivatives along the direction.
    up, down = (case.expected([arrays[0] + h * direction, *arrays[1:]], dy) for h in (1e-6, -1e-6))
    for index, found in zip(present, second, strict=True):
        true = (up[1 + index] - down[1 + index]) / 2e-6
        np.testing.assert_allclose(
            0 if found is None else found.numpy(), true, rtol=1e-5, atol=1e-7
        )


@one_per_kernel
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_create_graph_in_16_bits(case, dtype):
    arrays, dy = case.arrays(dtype)
    found = results(function_of(case), arrays, dy, create_graph=True)
    assert_accurate(found, case.expected(arrays, dy), dtype)


@small
def test_without_kernels(case, launches, monkeypatch):
    monkeypatch.setattr(_dispatch, "BACKEND", "framework")
    dispatch.clear()
    arrays, dy = case.arrays()
    for found, true in zip(
        results(function_of(case), arrays, dy), case.expected(arrays, dy), strict=True
    ):
        assert found is true is None or np.allclose(found, true, rtol=1e-4, atol=1e-5)
    assert not launches


def test_frozen_inputs_and_empty_inputs():
    case = cases.SMALL[0]
    arrays, dy = case.arrays()
    x, weight, bias = to_tensor(arrays[0]), to_tensor(arrays[1], True), to_tensor(arrays[2])
    function_of(case)(x, weight, bias).backward(to_tensor(dy))
    assert_accurate([weight.grad.numpy()], case.expected(arrays, dy)[2:3])
    assert x.grad is None and bias.grad is None
    y = F.group_norm(paddle.zeros([0, 6, 2]), 3, weight=weight)
    assert y.shape == [0, 6, 2] and not paddle.grad(y, weight)[0].numpy().any()


def test_gradients_of_parameters_of_mixed_precision():
    (x, weight, bias), dy = cases.SMALL[0].arrays("bfloat16")
    tensors = [to_tensor(array, trainable=True) for array in (x, weight, bias.astype("f"))]
    found = differentiate(function_of(cases.SMALL[0]), tensors, to_tensor(dy))
    assert [t.dtype for t in found[1:]] == [t.dtype for t in tensors]


def test_an_in_place_change_to_a_saved_tensor_raises():
    x = to_tensor(np.ones((2, 4, 3), "f"), trainable=True) * 2
    y = F.group_norm(x, 2)
    x.add_(paddle.ones_like(x))
    with pytest.raises((RuntimeError, OSError), match="modified in place"):
        y.sum().backward()


@pytest.mark.parametrize("mistake", cases.MISTAKES, ids=str)
def test_bad_input_is_refused_before_any_kernel(mistake, launches):
    case, arrays = mistake.apply()
    with pytest.raises(mistake.error, match=mistake.message):
        function_of(case)(*map(to_tensor, arrays))
    assert not launches


@pytest.mark.parametrize("order", ["torch, paddle", breadth.slow("paddle, torch")])
def test_both_frameworks_in_one_process(python, order):
    python(f"""
        import {order}, numpy as np, normkit.paddle, normkit.torch
        assert normkit.get_num_threads() == normkit._threads._usable_cores()
        x = np.random.default_rng(0).standard_normal((4, 8, 20000), "f")
        first = normkit.paddle.functional.group_norm(paddle.to_tensor(x), 4)
        assert np.array_equal(first, normkit.torch.functional.group_norm(torch.tensor(x), 4))
    """)


def test_a_users_single_thread_is_kept(python):
    assert (
        python("import paddle, normkit; print(normkit.get_num_threads())", OMP_NUM_THREADS=1) == "1"
    )


@breadth.draws(quick=4, full=30)
def test_drawn_chains(draws, launches):
    @draws
    @given(chains.cases_of_chains(running=False), st.sampled_from([{}, {"create_graph": True}]))
    def check_drawn(case, options):
        arrays, dy = case.arrays("float64")
        launches.clear()
        found = results(function_of(case), arrays, dy, **options)
        chains.assert_accurate(case, found, case.expected(arrays, dy), "float64")
        assert len(launches) == 2 - bool(options)

    check_drawn()


@pytest.mark.parametrize("activation", chains.ACTIVATIONS[1:], ids=str)
def test_the_gradient_at_a_kink_is_paddles(activation):
    name, *slope = activation if isinstance(activation, tuple) else [activation]
    bias, z = (paddle.to_tensor([-3.0, 0, 3, 6], stop_gradient=False) for _ in range(2))
    F.group_norm(paddle.zeros([1, 4, 1]), 1, bias=bias, activation=activation).sum().backward()
    keywords = {"approximate": True} if name == "gelu_tanh" else {}
    getattr(paddle.nn.functional, name.removesuffix("_tanh"))(
        z, *slope, **keywords
    ).sum().backward()
    np.testing.assert_allclose(bias.grad, z.grad, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("alpha", [1.0, -0.5])
def test_the_fallback_of_elu_keeps_its_digits_near_zero(alpha, dtype):
    z = extremes.elu_inputs(dtype)
    x = to_tensor(z, trainable=True)
    y = primitives.activate("elu", x, alpha)
    extremes.assert_is_elu(y.numpy(), z, alpha)
    (slope,) = paddle.grad(y, x, paddle.ones_like(y))
    _, true = activate(z.astype("float64"), ("elu", alpha))
    np.testing.assert_allclose(slope, true, rtol=0, atol=4 * np.finfo(dtype).eps)


def test_inplace_and_out_dtype(launches):
    x = paddle.randn([2, 4, 37])
    true = F.rms_norm(x, 37, gate=x)
    narrow = F.rms_norm(x, 37, gate=x, out_dtype="bfloat16")
    assert narrow.dtype == paddle.bfloat16
    np.testing.assert_allclose(narrow.astype("float32"), true, rtol=2**-8)
    assert F.rms_norm(x, 37, gate=x, inplace=True) is x and x.inplace_version == 1
    assert x.equal_all(true) and len(launches) == 3
    x.stop_gradient = False
    with pytest.raises(ValueError, match="inplace is True, expected False: x needs a gradient"):
        F.normalize(x, inplace=True)
