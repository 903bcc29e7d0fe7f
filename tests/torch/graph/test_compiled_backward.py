"""A compiled function may call `backward()`, and Dynamo then leaves normkit's nodes alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from convolved import BOUND, assert_within, block, kernels, linked, sample
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk

FUNCTIONS = {
    "plain": linked,
    "checkpointed": lambda m, x: checkpoint(linked, m, x, use_reentrant=False),
    "channels-last region": lambda m, x: F.max_pool2d(linked(m, x), 1),
}


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("convolutions", "kernel"),
    [("native", "moments.backward"), ("fused", "convolution.weight_gradient")],
)
def test_dynamo_captures_no_backward_pass(name, convolutions, kernel, launches, any_region_pays):
    def backend(graph, inputs):
        graphs.append(graph)
        return nk.backend(graph, inputs, options={"convolutions": convolutions})

    def step(model, x):
        model(x).sin().sum().backward()

    model, x, graphs = block(FUNCTIONS[name]), sample(), []
    true = copy.deepcopy(model).double()
    step(true, x.double())
    torch.compile(step, backend=backend)(model, x)
    assert len(graphs) == 1
    assert kernel in kernels(launches)
    assert_within(model.a.weight.grad, true.a.weight.grad, 2 * BOUND)


def test_an_eager_backward_pass_does_not_import_dynamo(python):
    python("""
        import sys, torch, normkit.torch as nk
        x = torch.randn(2, 4, 8, requires_grad=True)
        nk.functional.group_norm(x, 2).sum().backward()
        assert x.grad is not None and "torch._dynamo" not in sys.modules
    """)
