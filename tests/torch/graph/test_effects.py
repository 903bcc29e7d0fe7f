"""What a node writes, aliases and draws is observed, and no change in place is lost."""

import graphs
import pytest
import torch
import torch.nn.functional as F
from graphs import compiled
from torch.testing import assert_close

from normkit.torch._graph import effects, observation


def observed(function):
    """The effects of the function's last operation, with the names of its inputs."""
    inputs = torch.rand(3, 4), torch.rand(4), torch.tensor([0, 2])
    graph = graphs.after([], function, *inputs)
    found = observation.effects_of([n for n in graph.nodes if n.op.startswith("call_")][-1])
    if found is None:
        return None
    writes, aliases = ("".join(n.name.split("_")[1] for n in nodes) for nodes in found[:2])
    return writes, aliases, found.draws


@torch.compiler.allow_in_graph
def opaque(x):
    return x.sin()


@torch.library.custom_op("normkit_tests::double", mutates_args=())
def custom(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


custom.register_fake(torch.empty_like)

OPERATIONS = {
    "a function in no table": (lambda x, v, i: torch.special.i0(x), ("", "", False)),
    "its method in place": (lambda x, v, i: x.i0_(), ("x", "x", False)),
    "an operator in place": (lambda x, v, i: x.__ifloordiv__(v), ("x", "x", False)),
    "an assignment": (lambda x, v, i: x.__setitem__(0, v), ("x", "", False)),
    "out": (lambda x, v, i: torch.sum(x, 0, out=v), ("v", "v", False)),
    "an embedding": (lambda x, v, i: F.embedding(i, x), ("", "", False)),
    "max_norm": (lambda x, v, i: F.embedding(i, x, max_norm=1), ("x", "", False)),
    "frozen statistics": (lambda x, v, i: F.batch_norm(x, v, v), ("", "", False)),
    "running statistics": (lambda x, v, i: F.batch_norm(x, v, v, training=True), ("v", "", False)),
    "a view": (lambda x, v, i: x.diagonal(), ("", "x", False)),
    "a view of one of two": (lambda x, v, i: v.expand_as(x), ("", "v", False)),
    "rows by index": (lambda x, v, i: x[i], ("", "", False)),
    "a clone": (lambda x, v, i: x.clone(), ("", "", False)),
    "a cast": (lambda x, v, i: x.double(), ("", "", False)),
    "a draw": (lambda x, v, i: torch.poisson(x), ("", "", True)),
    "dropout": (lambda x, v, i: F.dropout(x), ("", "", True)),
    "a user's function": (lambda x, v, i: opaque(x), None),
    "a custom operator": (lambda x, v, i: custom(x), None),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_effects_are_observed(name):
    function, expected = OPERATIONS[name]
    assert observed(function) == expected


def test_an_update_of_statistics_is_a_write_although_its_schema_has_none():
    inputs = torch.rand(3, 4), torch.rand(4), torch.rand(4)
    graph = graphs.after([], lambda *given: torch.batch_norm_update_stats(*given, 0.5), *inputs)
    (node,) = graph.find_nodes(op="call_function", target=torch.batch_norm_update_stats)
    assert effects.written(node) == node.all_input_nodes[1:]


def test_a_copy_that_depends_on_strides_may_be_its_input():
    x = torch.ones(3, 4).mT
    graph = graphs.after([], lambda x: (x.contiguous(), x.reshape(-1), x.mul(2)), x)
    fresh = [effects.is_fresh(node) for node in graph.nodes if node.op == "call_method"]
    assert fresh == [False, False, True]


def test_a_product_of_mixed_dtypes_under_autocast_is_known():
    def function(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(F.linear(x, w), w)

    graph = graphs.after([], function, torch.ones(3, 4), torch.ones(4, 4))
    products = graph.find_nodes(op="call_function", target=F.linear)
    assert [effects.is_fresh(node) for node in products] == [True, True]


def test_observing_draws_no_random_number():
    torch.manual_seed(0)
    found = compiled(lambda x: F.layer_norm(torch.rand_like(x), [4]))(torch.ones(3, 4))
    torch.manual_seed(0)
    assert_close(found, F.layer_norm(torch.rand(3, 4), [4]))


def test_a_reshape_in_place_leaves_the_graph_alone(findings):
    def function(x):
        return F.layer_norm(x, [4]).swapaxes_(0, 1).sin()

    x = torch.randn(3, 4)
    assert_close(compiled(function)(x), function(x), check_stride=True)
    assert [finding.problem for finding in findings] == ["the graph reshapes a tensor in place"]


EDITS = {
    "a slice": lambda y: y[:, :8].mul_(4),
    "a method in no table": lambda y: y.tril_(),
    "an assignment": lambda y: y.__setitem__(0, 1),
    "its data": lambda y: y.data.mT.cumsum_(0),
    "a list": lambda y: torch._foreach_neg_([y]),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_a_cast_and_a_norm_is_kept(name, launches):
    def function(x):
        y = x.float()
        EDITS[name](y)
        return F.layer_norm(y, [16])

    x = torch.randn(3, 16).half()
    assert_close(compiled(function)(x), function(x))
    assert len(launches) == 1
