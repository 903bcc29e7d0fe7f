"""An emitted call is bound once, and still follows whatever changes between calls."""

import pytest
import torch
import torch.nn.functional as F
from graphs import compiled
from torch.testing import assert_close

from normkit.torch import _dispatch
from normkit.torch._tools.observing import observe


def test_later_calls_skip_the_dispatcher(monkeypatch, launches):
    ours, x = compiled(lambda x: F.layer_norm(x, [8])), torch.randn(3, 8)
    first = ours(x)
    monkeypatch.setattr(_dispatch, "apply", None)
    monkeypatch.setattr(_dispatch.planning, "call_for", None)
    assert torch.equal(ours(x), first) and len(launches) == 2


def test_sizes_and_numbers_may_change(findings):
    def function(x, eps, factor):
        return F.layer_norm(x, x.shape[-1:], eps=eps) * factor

    ours = compiled(function, dynamic=True)
    for width, *numbers in (8, 0.5, 2), (8, 0.25, 2), (8, 0.25, 3), (9, 0.5, 2):
        x = torch.randn(3, width)
        assert_close(ours(x, *numbers), function(x, *numbers))
    assert {finding.name for finding in findings} == {"layer_norm + mul"}


@pytest.mark.parametrize(
    ("after", "operator"), [(F.silu, "group_norm"), (torch.sin, "fused_group_norm")]
)
def test_a_norm_with_an_activation_has_the_kernels_of_the_plain_function(after, operator):
    ours = compiled(lambda x, weight: after(F.group_norm(x, 2, weight)))
    inputs = torch.randn(2, 4, 8), torch.ones(4)
    ours(*inputs)
    assert [site.op.name for site in observe(lambda: ours(*inputs))] == [operator]


def test_a_sum_of_zeros_has_the_gradient_of_a_norm(launches):
    x = torch.zeros(2, 5, 8, requires_grad=True)
    compiled(lambda x: torch.linalg.vector_norm(F.gelu(x), dim=1))(x).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x)) and len(launches) == 2
