"""`normkit.torch.functional` against the reference and PyTorch, in each of PyTorch's modes."""

import itertools

import breadth
import cases
import numpy as np
import pytest
import shares
import torch
from cases import assert_accurate
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch_cases import (
    NATIVE,
    differentiate,
    expected,
    function_of,
    leaves,
    results,
    to_array,
    to_tensor,
)

import normkit.torch.functional as F
from normkit._core import dispatch
from normkit.torch import _dispatch
from normkit.torch._kernels import custom_ops, routes

small = pytest.mark.parametrize("case", breadth.slow_except(cases.TYPICAL, cases.SMALL), ids=str)
one_per_kernel = pytest.mark.parametrize("case", cases.ONE_PER_KERNEL, ids=str)
# Tracing takes about a second for a case.
traced = pytest.mark.parametrize(
    "case", breadth.slow_except(cases.ONE_PER_KERNEL[::4], cases.ONE_PER_KERNEL), ids=str
)


@pytest.mark.parametrize(("case", "dtype"), cases.TYPED, ids=str)
def test_matches_reference(case, dtype, launches):
    arrays, dy = case.arrays(dtype)
    assert_accurate(results(case, arrays, dy), expected(case, arrays, dy), dtype)
    assert len(launches) == case.launches


@small
def test_matches_pytorch_in_values_and_strides(case):
    arrays, dy = case.arrays("float64")
    ours, native = (
        differentiate(function, leaves(arrays), to_tensor(dy))
        for function in (function_of(case), function_of(case, NATIVE))
    )
    torch.testing.assert_close(ours, native, rtol=1e-7, atol=1e-9)
    assert ours[0].stride() == native[0].stride()


@small
def test_first_and_second_derivatives(case):
    tensors = leaves(case.arrays("float64")[0])
    options = {"fast_mode": True, "check_batched_grad": True}
    assert gradcheck(function_of(case), tensors, check_forward_ad=True, **options)
    assert gradgradcheck(function_of(case), tensors, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("case", cases.SMALL + cases.LARGE[:3], ids=str)
def test_torch_func(case):
    arrays, dy = case.arrays()
    x, *parameters = map(to_tensor, arrays)
    true = expected(case, arrays, dy)

    def function(x):
        return function_of(case)(x, *parameters)

    y, pullback = torch.func.vjp(function, x)
    assert_accurate([to_array(y), to_array(pullback(to_tensor(dy))[0])], true[:2])
    assert_accurate([to_array(torch.vmap(function)(torch.stack([-x, x]))[1])], true[:1])
    tangent = torch.func.jvp(function, (x,), (to_tensor(true[1]).float(),))[1]
    assert (to_array(tangent) * dy).sum() == pytest.approx((true[1] ** 2).sum(), rel=1e-4)


def test_forward_mode_through_a_parameter_alone():
    x = torch.randn(2, 4, 3)
    with forward_ad.dual_level():
        y = F.group_norm(x, 2, bias=forward_ad.make_dual(torch.zeros(4), torch.ones(4)))
        assert forward_ad.unpack_dual(y).tangent.eq(1).all()


def test_second_derivative_when_one_tensor_is_two_arguments():
    x, shared = torch.randn(2, 4, 3).double(), torch.randn(4).double().requires_grad_()
    first, second = (
        torch.autograd.grad(F.group_norm(x, 2, shared, shared), shared, x, create_graph=graph)
        for graph in (False, True)
    )
    torch.testing.assert_close(first, second)


@small
def test_without_kernels(case, launches, monkeypatch):
    arrays, dy = case.arrays()
    strides = function_of(case)(*map(to_tensor, arrays)).stride()
    launches.clear()
    monkeypatch.setattr(routes, "BACKEND", "framework")
    dispatch.clear()
    wide, wide_dy = case.arrays("float64")
    assert_accurate(results(case, wide, wide_dy), expected(case, wide, wide_dy), "float64")
    on_meta = function_of(case)(*(to_tensor(array, "meta") for array in arrays))
    assert (on_meta.shape, on_meta.stride()) == (dy.shape, strides)
    assert not launches


@pytest.mark.parametrize(
    "case", [c for c in cases.SMALL + cases.LARGE if len(c.arrays()[0]) > 1], ids=str
)
def test_parameter_gradients_alone(case):
    arrays, dy = case.arrays()
    if all(parameter is None for parameter in arrays[1:]):
        pytest.skip("no parameters")
    found = differentiate(
        function_of(case), [to_tensor(arrays[0]), *leaves(arrays[1:])], to_tensor(dy)
    )
    assert_accurate([to_array(t) for t in found[2:]], expected(case, arrays, dy)[2:])


@pytest.mark.parametrize("channels_last", [False, True])
def test_upstream_gradient_in_another_layout_or_broadcast(channels_last):
    case = cases.group_norm((1, 6, 4, 5), 2, channels_last=channels_last)
    arrays, _ = case.arrays()
    dy = case._replace(channels_last=not channels_last).arrays()[1]
    assert_accurate(results(case, arrays, dy), expected(case, arrays, dy))
    tensors = leaves(arrays)
    function_of(case)(*tensors).sum().backward()
    assert_accurate(
        [to_array(t.grad) for t in tensors], expected(case, arrays, np.ones_like(dy))[1:]
    )


def test_ambiguous_and_lazily_negated_inputs():
    x = torch.randn(4, 1, 1, 6).permute(0, 3, 1, 2)
    y = F.group_norm(x, 2)
    assert torch.equal(y, F.group_norm(x.flatten(1), 2).view_as(x)) and y.stride() == (6, 1, 1, 1)
    assert torch.equal(F.group_norm(x._neg_view(), 2), F.group_norm(-x, 2))


@one_per_kernel
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_autocast_gives_pytorchs_dtype(case, dtype, launches):
    arrays, dy = case.arrays(dtype)
    with torch.autocast("cpu"):
        wanted = function_of(case, NATIVE)(*leaves(arrays)).dtype
        found = differentiate(function_of(case), leaves(arrays), to_tensor(dy))
    assert found[0].dtype == wanted and len(launches) == 2
    assert_accurate([to_array(t) for t in found], expected(case, arrays, dy), dtype)


@pytest.mark.parametrize("mistake", cases.MISTAKES, ids=str)
def test_bad_input_is_refused_before_any_kernel(mistake, launches):
    case, arrays = mistake.apply()
    with pytest.raises(mistake.error, match=mistake.message) as caught:
        function_of(case)(*map(to_tensor, arrays))
    assert isinstance(caught.value, RuntimeError) and not launches


def test_tensors_that_a_kernel_must_not_see():
    x = torch.randn(2, 4)
    with pytest.raises(ValueError, match="weight is on meta, expected the input's device, cpu"):
        F.group_norm(x, 2, torch.ones(4, device="meta"))
    with pytest.raises(TypeError, match="input is a ndarray, expected a tensor"):
        F.group_norm(x.numpy(), 2)
    with pytest.raises(TypeError, match="expected a dense tensor"):
        F.group_norm(x.to_sparse(), 2)
    x = torch.randn(2, 4)
    x = x[1:]
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage freed"):
        F.group_norm(x, 2)


def test_changes_between_the_passes_are_noticed():
    x, weight = torch.randn(2, 4, 3), torch.ones(4, requires_grad=True)
    y = F.group_norm(x, 2, weight)
    weight.data = torch.ones(1)
    with pytest.raises(RuntimeError, match="shape changed"):
        y.sum().backward()
    y = F.group_norm(x, 2, torch.ones(4, requires_grad=True))
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_follows_pytorchs_thread_count():
    before = torch.get_num_threads()
    for count in 1, 3, before:
        torch.set_num_threads(count)
        with shares.counting_threads() as threads:
            F.group_norm(torch.zeros(256, 2, 1 << 14), 1)
        assert threads[-1] == torch.get_num_threads() == count


@traced
@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_traces_a_call(case, dynamic, launches):
    torch.compiler.reset()
    backend = "aot_eager" if dynamic or case is not cases.SMALL[1] else "inductor"
    compiled = torch.compile(function_of(case), fullgraph=True, dynamic=dynamic, backend=backend)
    arrays, dy = case.arrays()
    assert_accurate(results(case, arrays, dy, compiled), expected(case, arrays, dy))
    assert len(launches) == 2


@one_per_kernel
@pytest.mark.filterwarnings("ignore")
def test_traced_graphs_hold_pytorchs_own_operators(case):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return function_of(case)(*tensors)

    arrays, dy = case.arrays()
    examples = tuple(torch.ones_like(to_tensor(array)) for array in arrays)
    exported = torch.export.export(Model(), examples)
    assert "normkit" not in exported.graph_module.code
    for graph in exported.module(), torch.jit.trace(Model(), examples):
        assert_accurate([to_array(graph(*map(to_tensor, arrays)))], expected(case, arrays, dy)[:1])


@traced
def test_custom_operators_pass_opcheck(case, monkeypatch):
    seen = []
    dispatch.clear()
    monkeypatch.setattr(routes, "choose", lambda *_: routes.COMPILED)
    monkeypatch.setattr(_dispatch, "fall_back", lambda *call: seen.append(call))
    function_of(case)(*leaves(case.arrays()[0]))
    ((_, op, arrays, dtype, _, order),) = seen
    if op.name == "batch_norm":
        arrays |= {
            "running_mean": torch.zeros(case.shape[1]),
            "running_var": torch.ones(case.shape[1]),
        }
    arguments = custom_ops.arguments_of(op, arrays, dtype, order)
    forward, backward = (getattr(torch.ops.normkit, op.name + end) for end in ("", "_backward"))
    assert set(torch.library.opcheck(forward, arguments).values()) == {"SUCCESS"}
    with torch.no_grad():
        y, statistics, *_ = forward(*arguments)
    constants = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
    early = y, None, None, statistics, True, arrays["x"].stride()
    assert set(torch.library.opcheck(backward, (*early, *constants)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("shape", [(1, 4, 3, 2), (2, 4, 3, 1), (1, 4, 1, 3), (1, 4, 2, 1, 3)])
@pytest.mark.parametrize(
    "norm",
    [
        lambda library, x: library.group_norm(x, 2),
        lambda library, x: library.batch_norm(x, None, None, training=True),
        lambda library, x: library.rms_norm(x, x.shape[-1:]),
    ],
    ids=["group", "batch", "rms"],
)
def test_axes_of_one_decide_the_format_as_in_pytorch(norm, shape):
    """Attention blocks leave such strides, and the next convolution follows the format."""
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order).normal_()
        ours, native = norm(F, x), norm(torch.nn.functional, x)
        assert suggest_memory_format(ours) == suggest_memory_format(native), order
        torch.testing.assert_close(ours, native, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "order"), [((2, 4, 3, 1), (0, 2, 3, 1)), ((1, 4, 3, 2), (2, 3, 1, 0))]
)
def test_lrn_keeps_the_format_beside_an_axis_of_one(shape, order):
    x = torch.empty_permuted(shape, order).normal_()
    ours, native = (library.local_response_norm(x, 3) for library in (F, torch.nn.functional))
    assert ours.stride() == native.stride()
    torch.testing.assert_close(ours, native)
