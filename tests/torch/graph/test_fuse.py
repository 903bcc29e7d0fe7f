"""What a norm, a sum or a map takes in, and what it leaves."""

import breadth
import graphs
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from normkit._core.fusion import MOST_OPERATIONS
from normkit.torch._graph import elementwise, fuse
from normkit.torch._graph.canonicalize import canonicalize
from normkit.torch._graph.recognize import recognize

PASSES = [canonicalize, recognize, fuse.fuse_norms, fuse.fuse_sums, fuse.fuse_maps]
SMALL, LARGE = (2, 4, 8), (2, 128, 128)


def after_fusing(function, *shapes, trains=False, dtype=torch.float32):
    inputs = [torch.ones(shape, dtype=dtype, requires_grad=trains) for shape in shapes]
    return graphs.after(PASSES, function, *inputs)


def steps(graph):
    return [" ".join([call.operator.name, *call.steps]) for call in graphs.calls_of(graph)]


def test_arithmetic_on_small_tensors_stays_in_the_graph():
    graph = after_fusing(lambda x, a: F.instance_norm(x) * (1 / a) + 3, SMALL, (4, 1))
    (call,) = graphs.calls_of(graph)
    assert graphs.names_of(graph) == ["reciprocal", "fused"]
    assert repr(call.fusion.after) == "add(mul(normalized, t0), n0)"
    assert (call.operand_axes, call.numbers) == ({"t0": (1,)}, (3,))


def test_a_region_ends_before_a_value_that_is_read_again():
    def function(x):
        h = F.instance_norm(x).sin()
        return h.cos(), h

    assert steps(after_fusing(function, SMALL)) == ["instance_norm sin"]


def test_an_operand_is_never_expanded_to_full_size():
    graph = after_fusing(lambda x, w: F.rms_norm(x, [8]).sin() * w, SMALL, (4, 8))
    assert steps(graph) == ["rms_norm sin"]


def test_a_long_chain_is_split_into_several_calls():
    def function(x):
        h = F.instance_norm(x)
        for _ in range(MOST_OPERATIONS + 5):
            h = h.sin()
        return h

    assert graphs.names_of(after_fusing(function, LARGE)) == ["fused", "fused"]


def test_the_plainly_added_term_is_x_and_backward_keeps_only_the_sum():
    def function(branch, scale, residual):
        return F.layer_norm(branch * scale + residual, [8])

    (call,) = graphs.calls_of(after_fusing(function, SMALL, (8,), SMALL, trains=True))
    assert "residual" in call.x.name and call.stores


@pytest.mark.parametrize(("trains", "expected"), [(False, "layer_norm add"), (True, "layer_norm")])
def test_a_sum_that_the_caller_gets_keeps_its_place_in_autograd(trains, expected):
    def function(x, z):
        h = x + z
        return F.layer_norm(h, [8]), h

    assert steps(after_fusing(function, SMALL, SMALL, trains=trains)) == [expected]


@pytest.mark.parametrize(
    ("function", "shape", "trains", "expected"),
    [
        (lambda x, z: F.silu(x) * z, LARGE, True, ["map silu mul"]),
        (lambda x, z: F.silu(x) * z, SMALL, False, []),
        (lambda x, z: x * z, LARGE, False, []),
        (lambda x, z: (x + z) / 2, LARGE, False, ["map add div"]),
        (lambda x, z: (x + z) / 2, LARGE, True, []),
        (lambda x, z: F.silu(x[:, ::2]) * z[:, ::2], LARGE, False, []),
        (lambda x, z: (x - z).square().mean(1), LARGE, True, ["sum sub square"]),
        (lambda x, z: x.sum(1), LARGE, False, []),
    ],
    ids=["gate", "small", "alone", "linear", "linear trained", "strided", "sum", "plain sum"],
)
def test_a_map_or_a_sum_is_made_only_where_it_saves_a_pass(function, shape, trains, expected):
    assert steps(after_fusing(function, shape, shape, trains=trains)) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: F.rms_norm(x, [8]).sin(), "sin(round_to_bfloat16(normalized))"),
        (lambda x: F.silu(F.instance_norm(x) * 2), "silu(mul(normalized, n0))"),
        (lambda x: F.instance_norm(x).sin(), "sin(round_to_bfloat16(normalized))"),
        (lambda x: F.instance_norm(x).float().sin(), "sin(round_to_bfloat16(normalized))"),
        (lambda x: F.instance_norm(x).half().sin(), "sin(round_to_float16(round_to_bfloat16("),
    ],
)
def test_roundings(function, expected):
    (call,) = graphs.calls_of(after_fusing(function, SMALL, dtype=torch.bfloat16))
    assert repr(call.fusion.after).startswith(expected)


@torch.compiler.allow_in_graph
def _opaque(z):
    return z.sin()


def _between(effect):
    def function(x, z):
        h = F.instance_norm(x)
        effect(x, z)
        return h.sin()

    return function


@pytest.mark.parametrize(
    ("effect", "expected"),
    [
        (lambda x, z: (x * z).relu_(), "instance_norm sin"),
        (lambda x, z: x[0].relu_(), "instance_norm"),
        (lambda x, z: z.relu_(), "instance_norm"),
        (lambda x, z: torch.ops.aten.sin(z), "instance_norm sin"),
        (lambda x, z: torch.ops.aten.sin_(z), "instance_norm"),
        (lambda x, z: _opaque(z), "instance_norm"),
    ],
    ids=["harmless", "view", "another input", "ATen", "ATen in place", "unknown"],
)
def test_a_call_moves_only_past_what_is_known_to_be_harmless(effect, expected):
    assert steps(after_fusing(_between(effect), SMALL, SMALL)) == [expected]


# Each row of the table that no written norm has. They share two kernels.
def _arithmetic(h, z):
    h = torch.addcmul(torch.rsub(h, z, alpha=2), h, z, value=0.5).sub(z, alpha=3) / 8
    h = torch.minimum(torch.maximum(-h, z), h.abs()) + torch.erf(h) * torch.cos(z) ** 3
    return (h.exp() + 1).log() * (z.exp2() ** -2) + (h.exp() + 1) ** 0.3


def _choices(h, z):
    is_inside = ((h > -1) & (h <= 1)) | ~(z >= 0.5) | (z.relu() == 0)
    h = h.where(is_inside, z.clamp(-1, 0.5)) * (h < z) + (z.relu() != 0)
    return F.hardtanh(h, -1, 0.5) + F.hardsigmoid(z)


@pytest.mark.parametrize("after", [breadth.slow(_arithmetic), _choices])
def test_the_table_agrees_with_pytorch(after, launches):
    def function(x, z):
        return after(F.layer_norm(x, [8]), z)

    graph = after_fusing(function, SMALL, SMALL)
    assert not any(map(elementwise.is_elementwise, graph.nodes))
    inputs = [torch.randn(SMALL, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    torch.compiler.reset()
    found, true = graphs.compiled(function)(*inputs), function(*inputs)
    assert_close(found, true, rtol=1e-12, atol=1e-12)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (found, true)))
    assert len(launches) == 2


@pytest.mark.parametrize(("size", "maps"), [(2**14, 1), (64, 0)])
def test_a_large_gelu_with_tanh_is_a_map_of_its_own(size, maps, launches):
    def function(x):
        return F.gelu(x, approximate="tanh")

    x = torch.randn(size // 32, 32, dtype=torch.float64, requires_grad=True)
    found, true = graphs.compiled(function)(x), function(x)
    assert_close(found, true)
    assert_close(*(torch.autograd.grad(y, x, true.detach()) for y in (found, true)))
    assert len(launches) == 2 * maps
