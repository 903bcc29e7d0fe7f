"""The steps around a norm, in drawn combinations, and what only they can get wrong."""

import math

import breadth
import cases
import chains
import numpy as np
import pytest
import torch
import torch_cases
from cases import assert_accurate
from hypothesis import given
from hypothesis import strategies as st
from numpy_cases import as_users_hold_it, results
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import normkit.numpy as nk
import normkit.torch.functional as F
from normkit import _cpu, _reference
from normkit._core import dispatch
from normkit._core.activations import ACTIVATIONS, OFFERED
from normkit._core.problem import Stage
from normkit._ops import GroupNorm
from normkit.numpy import _bridge
from normkit.torch._kernels import routes


@breadth.draws(quick=4, full=60)
def test_drawn_chains_in_numpy(draws):
    @draws
    @given(chains.cases_of_chains(), st.sampled_from(cases.EVERY))
    def check_drawn(case, dtype):
        arrays, dy = case.arrays(dtype)
        chains.assert_accurate(case, results(case, arrays, dy), case.expected(arrays, dy), dtype)

    check_drawn()


@breadth.draws(quick=4, full=40)
def test_drawn_chains_on_arrays_as_users_hold_them(draws):
    @draws
    @given(chains.cases_of_chains(), st.data())
    def check_drawn(case, data):
        arrays, dy = case.arrays("float64")
        held_dy, *held = (a if a is None else as_users_hold_it(data.draw, a) for a in (dy, *arrays))
        chains.assert_accurate(
            case, results(case, held, held_dy), case.expected(arrays, dy), "float64"
        )

    check_drawn()


@breadth.draws(quick=4, full=40)
def test_drawn_chains_in_pytorch_with_second_derivatives(draws):
    @draws
    @given(chains.cases_of_chains())
    def check_drawn(case):
        arrays, dy = case.arrays("float64")
        chains.assert_accurate(
            case, torch_cases.results(case, arrays, dy), case.expected(arrays, dy), "float64"
        )
        assert gradgradcheck(
            torch_cases.function_of(case), torch_cases.leaves(arrays), fast_mode=True
        )

    check_drawn()


@pytest.mark.parametrize("case", breadth.slow_except(cases.TYPICAL[-1:], cases.CHAINS), ids=str)
@pytest.mark.parametrize("dynamic", [False, True])
def test_chains_compile_whole(case, dynamic, launches):
    torch.compiler.reset()
    compiled = torch.compile(
        torch_cases.function_of(case), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    arrays, dy = case.arrays()
    assert_accurate(torch_cases.results(case, arrays, dy, compiled), case.expected(arrays, dy))
    assert len(launches) == 2


@pytest.mark.parametrize("activation", chains.ACTIVATIONS[1:], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, breadth.slow(torch.float64)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_activations_at_kinks_and_extremes_are_pytorchs(activation, dtype, create_graph):
    z = torch.tensor([-3e38, -1e4, -90, -3, -0.5, 0, 0.5, 3, 6, 30, 1e4, 1e30], dtype=dtype)
    bias, true = z.clone().requires_grad_(), z.double().clamp(-1e4, 1e4).requires_grad_()
    y = F.group_norm(torch.zeros(1, len(z), 2, dtype=dtype), 1, None, bias, activation=activation)
    (slope,) = torch.autograd.grad(y[..., 0].sum(), bias, create_graph=create_graph)
    torch_cases.activate(true, activation).sum().backward()
    assert_close(y[0, 1:, 0], torch_cases.activate(z[1:], activation))
    assert_close(slope, true.grad.to(dtype))


def test_every_activation_is_known_to_the_oracle_and_no_other_anywhere():
    x = np.ones((1, 2, 3))
    assert {a[0] if isinstance(a, tuple) else a for a in chains.ACTIVATIONS[1:]} == set(OFFERED)
    for name in {"tanh", *ACTIVATIONS} - set(OFFERED):
        for function in _reference.group_norm, nk.group_norm:
            with pytest.raises(ValueError, match="activation is"):
                function(x, 1, activation=(name, 0.1))


def test_an_error_names_the_activations_own_number():
    x = np.ones((1, 2, 3))
    with pytest.raises(ValueError, match=r"\('elu', alpha\), \('leaky_relu', negative_slope\)"):
        nk.group_norm(x, 1, activation="elu")
    with pytest.raises(ValueError, match="activation's alpha is inf"):
        nk.group_norm(x, 1, activation=("elu", np.inf))


def test_a_schedule_can_be_listed_without_building_it(monkeypatch):
    monkeypatch.setattr(_cpu.program.compiler, "addresses", None)
    arrays = {"x": np.empty((1, 8, 70001), "f"), "offset": np.empty((1, 8), "f")}
    attributes = {"groups": 2, "eps": 1e-5, "channel_axis": 1, "activation": "silu"}
    _, call = _bridge.call_for(GroupNorm, arrays, attributes, None)
    (run,) = _cpu.schedule(call.problem, Stage.FORWARD)
    assert run.kernel.name == "moments.forward" and len(run.launches) == 3
    assert "means" in run.shared and "silu(normalized)" in repr(run)


def kept_bytes(function, *tensors):
    kept = {}

    def pack(tensor):
        kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = function(*tensors)
    return kept, y


@pytest.mark.parametrize("activation", chains.ACTIVATIONS, ids=str)
def test_a_shortcut_keeps_no_more_than_pytorch_does(activation):
    x, shortcut = (torch.randn(4, 8, 50, requires_grad=True) for _ in range(2))
    ours, y = kept_bytes(
        lambda: F.batch_norm(x, None, None, training=True, shortcut=shortcut, activation=activation)
    )
    norm = torch.nn.functional.batch_norm
    native, true = kept_bytes(
        lambda: torch_cases.activate(norm(x, None, None, training=True) + shortcut, activation)
    )
    assert_close(y, true)
    # The next layer keeps the result anyway.
    ours[y.data_ptr()] = native[true.data_ptr()] = y.nbytes
    assert sum(ours.values()) <= sum(native.values())


def test_an_offset_is_never_added_to_the_input():
    """The sum would round away what tells these values apart."""
    x, offset = np.arange(8, dtype="f").reshape(1, 1, 8) / 64, np.full((1, 1), 1e7, "f")
    assert_accurate([nk.group_norm(x, 1, offset=offset)], [_reference.group_norm(x, 1)[0]])


IN_PLACE = [
    case for case in cases.SMALL + cases.LARGE[-5:] if case.operator in chains.OPERATORS[:-2]
]


@pytest.mark.parametrize("case", IN_PLACE, ids=str)
def test_in_place_gives_the_same_bits_in_the_inputs_memory(case, launches):
    arrays, _ = case.arrays()
    true = case.call(getattr(nk, case.operator), arrays)
    tensors = [a if a is None else torch.from_numpy(a.copy("K")) for a in arrays]
    overwriting = case._replace(attributes=case.attributes | {"inplace": True})
    assert torch_cases.function_of(overwriting)(*tensors) is tensors[0] and tensors[0]._version
    assert case.call(getattr(nk, case.operator), arrays, out=arrays[0]) is arrays[0]
    assert np.array_equal(arrays[0], true) and np.array_equal(tensors[0], true)
    assert len(launches) == 3


@pytest.mark.parametrize("width", range(1, 70, 3))
def test_in_place_for_every_tail(width):
    x = np.random.default_rng(0).standard_normal((3, 5, width), "f")
    for function in (
        (lambda x, **k: nk.group_norm(x, 1, **k)),
        lambda x, **k: nk.rms_norm(x, width, **k),
    ):
        own = x.copy()
        assert np.array_equal(function(own, out=own), function(x))


def test_out_may_be_strided_or_overlap_any_input():
    memory = np.random.default_rng(0).standard_normal((5, 4, 37), "f")
    for pick in (lambda m: m[1:]), (lambda m: m[:4, ::-1]), lambda m: m[:4]:
        own = memory.copy()
        true = nk.group_norm(memory[:4], 2, memory[1, 0, :4], shortcut=memory[1:])
        found = nk.group_norm(own[:4], 2, own[1, 0, :4], shortcut=own[1:], out=pick(own))
        assert np.array_equal(found, true) and np.array_equal(pick(own), true)
    x = torch.randn(4, 6, 10)
    true, rest = F.layer_norm(x[..., ::2], 5), x[..., 1::2].clone()
    F.layer_norm(x[..., ::2], 5, inplace=True)
    assert torch.equal(x[..., ::2], true) and torch.equal(x[..., 1::2], rest)


@pytest.mark.parametrize(
    "case", [c for c in cases.ONE_PER_KERNEL if c.operator in chains.OPERATORS], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [("float32", "bfloat16"), breadth.slow("float16", "float32")]
)
def test_out_dtype_rounds_once(case, dtype, out_dtype, launches):
    arrays, dy = case.arrays(dtype)
    dy = dy.astype(cases.DTYPES[out_dtype])
    narrowing = case._replace(attributes=case.attributes | {"out_dtype": getattr(torch, out_dtype)})
    true, y = (
        case.expected(arrays, dy),
        torch_cases.function_of(narrowing)(*torch_cases.leaves(arrays)),
    )
    for found in (
        results(case, arrays, dy, out_dtype=cases.DTYPES[out_dtype]),
        torch_cases.results(narrowing, arrays, dy),
    ):
        assert_accurate(found[:1], true[:1], out_dtype)
        assert_accurate(found[1:], true[1:], dtype)
    assert y.dtype == getattr(torch, out_dtype) and len(launches) == 5


@pytest.mark.parametrize("p", [2, 1, 3, 0.5, 0, -1, math.inf, -math.inf, "fro"])
@pytest.mark.parametrize("dim", [1, -1, (0, 2)])
def test_normalize_is_pytorchs_for_any_p(p, dim, launches):
    if p == "fro" and dim == (0, 2):
        p = 2.0
    x = torch.randn(3, 4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x[:, 1] *= 1e-5 if p != 0 else 1  # under eps
    ours, native = (
        torch_cases.differentiate(
            lambda x, f=f: f(x, p, dim, 1e-3), [x.requires_grad_()], x.detach().sin()
        )
        for f in (F.normalize, torch.nn.functional.normalize)
    )
    assert_close(ours, native)
    y, pullback = nk.normalize_vjp(x.detach().numpy(), p, dim, 1e-3)
    assert_close([torch.from_numpy(a) for a in (y, pullback(x.detach().sin().numpy())[0])], native)
    assert len(launches) == (4 if p in (2, "fro") else 0)
    assert gradcheck(
        lambda x: F.normalize(x, p, dim, 1e-12), x[:, 2:].detach().requires_grad_(), fast_mode=True
    )


def test_normalize_of_zeros_and_of_a_number():
    for x in torch.zeros(2, 3), torch.tensor(-2.0):
        ours, native = (
            torch_cases.differentiate(
                lambda x, f=f: f(x, dim=-1), [x.requires_grad_()], torch.ones_like(x)
            )
            for f in (F.normalize, torch.nn.functional.normalize)
        )
        assert_close(ours, native)


def test_the_chain_composes_with_statistics_from_parts():
    case = cases.group_norm((2, 6, 8, 5), 3, "relu", extras=("offset", "shortcut"), modulated=True)
    (x, weight, bias, scale, shift, offset, shortcut), _ = case.arrays()
    true = case.expected(*case.arrays())
    for library, convert in (nk, np.asarray), (F, torch.from_numpy):
        statistics, halves = None, (np.s_[:, :, :3], np.s_[:, :, 3:])
        for half in halves:
            statistics = library.group_statistics(
                convert(x[half]), 3, statistics, offset=convert(offset)
            )
        steps = dict(
            activation="relu", offset=convert(offset), modulation=(convert(scale), convert(shift))
        )
        parts = [
            library.group_norm(
                convert(x[half]),
                3,
                convert(weight),
                convert(bias),
                statistics=statistics,
                shortcut=convert(shortcut[half]),
                **steps,
            )
            for half in halves
        ]
        assert_accurate([np.concatenate(parts, 2)], true[:1])


X = torch.ones(2, 4, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.group_norm(X, 2, offset=X[0]), r"offset has shape \(4, 3\), expected \(2, 4\)"),
        (
            lambda: F.batch_norm(X, None, None, training=True, shortcut=X[:1]),
            r"shortcut has shape \(1, 4, 3\), expected \(2, 4, 3\)",
        ),
        (lambda: F.rms_norm(X, 3, gate=X.int()), "gate has dtype int32"),
        (
            lambda: F.rms_norm(X, 3, gate_first=True),
            "gate_first is True, expected False without a gate",
        ),
        (
            lambda: F.layer_norm(X, 3, modulation=(X[0], X[0])),
            r"scale has shape \(4, 3\), expected \(2, 3\) or \(2, 1, 3\) or \(2, 4, 3\)",
        ),
        (lambda: F.layer_norm(X, 3, shortcut=X), "unexpected keyword argument 'shortcut'"),
        (lambda: F.layer_norm(X, 3, out_dtype=torch.int8), "out_dtype is int8, expected float16"),
        (
            lambda: F.layer_norm(X, 3, out_dtype=torch.half, inplace=True),
            "out_dtype is float16, expected the input's float32",
        ),
        (
            lambda: F.layer_norm(X, 3, torch.ones(3, requires_grad=True), inplace=True),
            "inplace is True, expected False: weight needs a gradient",
        ),
        (lambda: F.layer_norm(X[:1].expand(2, 4, 3), 3, inplace=True), "elements do not overlap"),
        (lambda: F.normalize(X, weight=X[0, 0]), r"weight has shape \(3,\), expected \(4,\)"),
        (lambda: F.normalize(X, math.nan), "p is nan"),
        (lambda: F.group_norm(X, 2, activation=("relu", 0.1)), "activation is .*expected one of"),
        (lambda: nk.rms_norm(X.numpy(), 3, out=np.empty((2, 4))), r"out has shape \(2, 4\)"),
        (lambda: nk.rms_norm(X.numpy(), 3, out=np.broadcast_to(0.0, X.shape)), "out is read-only"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(call, message, launches):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
    assert not launches and X.eq(1).all()


def test_a_pullback_refuses_an_overwritten_input():
    x = np.random.default_rng(0).standard_normal((2, 3))
    with pytest.raises(ValueError, match="out has overwritten an input"):
        nk.rms_norm_vjp(x, 3, out=x)[1](x)


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_the_fallback_compiles_with_symbolic_shapes_and_strides(channel_axis, monkeypatch):
    def call(x, scale):
        return F.rms_norm(x, 5, channel_axis=channel_axis, modulation=(scale, scale))

    x, scale = torch.randn(2, 3, 5, 5).transpose(1, 2), torch.randn(2, 5)
    true = call(x, scale)
    monkeypatch.setattr(routes, "BACKEND", "framework")
    dispatch.clear()
    torch.compiler.reset()
    assert_close(torch.compile(call, fullgraph=True, dynamic=True, backend="eager")(x, scale), true)
