"""Each operation has one name and one set of arguments, however it was spelled."""

import graphs
import pytest
import torch
import torch.nn.functional as F

from normkit.torch._graph import operations
from normkit.torch._graph.canonicalize import canonicalize

X = torch.ones(2, 3, 4)


def read_all(function, *inputs):
    graph = graphs.after([canonicalize], function, *inputs)
    return [operations.read(node) for node in graph.nodes if node.op.startswith("call_")]


@pytest.mark.parametrize(
    ("function", "name", "arguments"),
    [
        (lambda x: (x.sqrt(), torch.sqrt(input=x), x**0.5, x.pow(exponent=0.5)), "sqrt", {}),
        (lambda x: (x * x, x.square(), torch.pow(x, 2.0)), "square", {}),
        (lambda x: (x / 2, x.div(other=2), torch.true_divide(x, 2)), "div", {"other": 2}),
        (lambda x: (x.clamp(1), x.clamp_min(1), torch.clip(x, min=1)), "clamp", {"min": 1}),
        (lambda x: (F.relu6(x), F.hardtanh(x, 0, max_val=6)), "relu6", {}),
        (
            lambda x: (x.mean(-1, True), torch.mean(x, axis=[2], keepdims=True)),
            "mean",
            {"dim": (2,), "keepdim": True},
        ),
        (
            lambda x: (
                x.norm(2, 1),
                torch.norm(x, dim=1),
                torch.linalg.vector_norm(x, ord=2, dim=1),
            ),
            "norm",
            {"dim": (1,), "keepdim": False},
        ),
        (
            lambda x: (x.permute(0, 2, 1), x.transpose(-1, 1), x.movedim(destination=1, source=2)),
            "permute",
            {"dims": (0, 2, 1)},
        ),
    ],
)
def test_spellings_read_alike(function, name, arguments):
    found = read_all(function, X)
    assert len(found) > 1
    for operation in found:
        others = {key: given for key, given in operation.arguments.items() if key != "input"}
        assert (operation.name, others, operation.in_place) == (name, arguments, False)


def test_every_way_to_change_a_tensor_is_seen():
    def function(x, mask, rows):
        x += 1
        mask &= mask
        x[0] = 1
        torch.sin(x, out=x)
        return x.relu_(), F.silu(x, True), F.dropout(x, inplace=True), F.embedding(rows, x, None, 1)

    found = read_all(function, torch.ones(3, 4), torch.ones(3) > 0, torch.tensor([0]))
    assert len(found) == 8
    assert all(operation.in_place or not operation.name for operation in found)


def test_a_number_is_not_changed_in_place():
    def function(x):
        total = 2
        total *= x
        return total

    assert [(each.name, each.in_place) for each in read_all(function, X)] == [("mul", False)]


def test_what_does_nothing_goes():
    def function(x):
        return F.dropout(x.float(), training=False).sin(), x.to(torch.float32, copy=True)

    assert graphs.names_of(graphs.after([canonicalize], function, X)) == ["sin", "to"]


def test_readers_after_a_change_name_the_new_value():
    def function(x):
        h = x.sin()
        h.add_(1)
        return h.cos()

    _, _, cosine = read_all(function, X)
    assert operations.read(cosine.arguments["input"]).name == "add"


def test_a_size_is_asked_of_the_earliest_tensor_that_has_it():
    def function(x):
        h = F.instance_norm(x)
        return h.relu().view(h.size(0), -1)

    graph = graphs.after([canonicalize], function, X, dynamic=True)
    (norm,) = graph.find_nodes(op="call_function", target=F.instance_norm)
    assert [operations.read(user).name for user in norm.users] == ["relu"]
