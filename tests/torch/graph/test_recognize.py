"""A norm becomes a call by what it computes. `written_norms.py` has more, and runs them."""

import graphs
import pytest
import torch
import torch.nn.functional as F

import normkit.torch.functional as NF
from normkit import _ops
from normkit.torch._graph import report
from normkit.torch._graph.canonicalize import canonicalize
from normkit.torch._graph.own_calls import recognize_own_calls
from normkit.torch._graph.recognize import recognize

X = torch.ones(2, 4, 8)


def recognized(function, *inputs):
    return graphs.after([canonicalize, recognize_own_calls, recognize], function, *inputs)


@pytest.mark.parametrize(
    ("function", "operator", "axes", "eps"),
    [
        (lambda x: torch.group_norm(x, 2, eps=0.5), _ops.GroupNorm, (1,), 0.5),
        (lambda x: F.layer_norm(x, (4, 8)), _ops.LayerNorm, (1, 2), 1e-5),
        (lambda x: x * (x * x).mean(1, True).add(0.5).rsqrt(), _ops.RMSNorm, (1,), 0.5),
        (lambda x: x / (x.square().sum(2, True) + 4).sqrt(), _ops.RMSNorm, (2,), 0.5),
        (lambda x: x / (x**2).sum(2, True).clamp(0.25).sqrt(), _ops.Normalize, (2,), 0.5),
        (lambda x: x / x.norm(2, 1, True).clamp_min(0.5).expand_as(x), _ops.Normalize, (1,), 0.5),
        (lambda x: (x - x.mean(2, True)) / x.var(2, False, True).sqrt(), _ops.LayerNorm, (2,), 0),
    ],
)
def test_a_norm_becomes_one_call(function, operator, axes, eps):
    graph = recognized(function, X)
    (call,) = graphs.calls_of(graph)
    assert (call.operator, call.channel_axes, call.attributes["eps"]) == (operator, axes, eps)
    assert graphs.names_of(graph) == ["fused"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * ((x * x).sum(2, True) / 7).rsqrt(),
        lambda x: (x - x.mean(1, True)) / x.var(2, False, True).sqrt(),
        lambda x: x * (x * x).mean(0).rsqrt(),
        lambda x: x / x.norm(1, 1, True),
        lambda x: x * (x * x).mean(2, True).rsqrt().half(),
    ],
    ids=["count", "axes", "keepdim", "order", "rounded"],
)
def test_what_only_resembles_a_norm_stays(function):
    assert not graphs.calls_of(recognized(function, X))


def test_keywords_of_normkits_own_functions_become_expressions():
    def function(x, offset):
        return NF.group_norm(x, 2, offset=offset, activation=("leaky_relu", 0.5))

    (call,) = graphs.calls_of(recognized(function, X, torch.ones(2, 4)))
    assert repr(call.fusion[:2]) == "(add(x, t0), leaky_relu(normalized, n0))"
    assert (call.operand_axes, call.numbers) == ({"t0": (0, 1)}, (0.5,))


def test_what_the_operator_refuses_stays_with_the_reason():
    graph = recognized(lambda x: F.normalize(x, p=3), X)
    assert [each[1:] for each in report.survey(graph, "")] == [
        ("normalize", "no kernel for these arguments")
    ]
