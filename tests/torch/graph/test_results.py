"""A result gets another dtype, layout or memory only where nobody can tell."""

import graphs
import pytest
import torch
import torch.nn.functional as F

from normkit.torch._graph import passes

PASSES = passes.rewriting_passes(passes.Settings())
X, MATRIX = torch.ones(2, 4, 3, 8), torch.ones(8, 8)


@pytest.mark.parametrize(
    ("readers", "trains", "dtype"),
    [
        (lambda y: F.linear(y, MATRIX), True, torch.bfloat16),
        (lambda y: (F.linear(y, MATRIX), F.linear(y, MATRIX.T)), False, torch.bfloat16),
        (lambda y: (F.linear(y, MATRIX), F.linear(y, MATRIX.T)), True, torch.float32),
        (lambda y: (F.linear(y, MATRIX), y), False, torch.float32),
    ],
)
def test_a_call_rounds_for_autocast(readers, trains, dtype):
    x = X.clone().requires_grad_(trains)
    with torch.autocast("cpu", torch.bfloat16):
        graph = graphs.after(PASSES, lambda x: readers(F.layer_norm(x, [8])), x)
    assert [call.dtype for call in graphs.calls_of(graph)] == [dtype]


@pytest.mark.parametrize(
    ("reader", "order"),
    [
        (lambda y, z: z * F.avg_pool2d(y, 1), (0, 2, 3, 1)),
        (lambda y, z: F.avg_pool2d(y, 1), (0, 1, 2, 3)),
        (lambda y, z: z * F.dropout(y), (0, 1, 2, 3)),
    ],
    ids=["unseen", "returned", "drawn"],
)
def test_instance_norm_keeps_channels_last(reader, order):
    x, z = (X.to(memory_format=torch.channels_last) for _ in range(2))
    graph = graphs.after(PASSES, lambda x, z: reader(F.instance_norm(x), z), x, z)
    assert [call.order for call in graphs.calls_of(graph)] == [order]


@pytest.mark.parametrize(
    ("function", "in_place"),
    [
        (lambda x, h: F.instance_norm(h), True),
        (lambda x, h: (h.amax(), F.instance_norm(h)), True),
        (lambda x, h: (F.instance_norm(h), h.amax()), False),
        (lambda x, h: (h[0], F.instance_norm(h)), False),
        (lambda x, h: F.instance_norm(x), False),
        (lambda x, h: F.instance_norm(h).half(), False),
    ],
    ids=["dead", "read before", "read after", "viewed", "the caller's", "narrower"],
)
def test_a_call_writes_over_what_is_dead(function, in_place):
    graph = graphs.after(PASSES, lambda x: function(x, x.flip(0)), X)
    assert [call.in_place for call in graphs.calls_of(graph)] == [in_place]
