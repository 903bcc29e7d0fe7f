"""An emitted call is bound once, and still follows whatever changes between calls."""

import pytest
import torch
import torch.nn.functional as F
from graphs import compiled
from torch.testing import assert_close

import normkit.torch as nk
from normkit._cpu.layout import variant_of
from normkit.torch import _dispatch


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


@pytest.mark.parametrize("trains_x", [False, True])
def test_keywords_and_the_back_end_give_one_call_the_same_kernels(trains_x, launches):
    def written_out(x, weight, bias, offset, shortcut):
        y = F.group_norm(x + offset[:, :, None], 2, weight, bias)
        return F.leaky_relu(y + shortcut, 0.2)

    def by_keywords(x, weight, bias, offset, shortcut):
        steps = dict(offset=offset, shortcut=shortcut, activation=("leaky_relu", 0.2))
        return nk.functional.group_norm(x, 2, weight, bias, **steps)

    shapes = (2, 4, 8), (4,), (4,), (2, 4), (2, 4, 8)
    inputs = [torch.randn(shape, requires_grad=trains_x) for shape in shapes]
    variants = []
    for function in by_keywords, compiled(written_out), compiled(by_keywords):
        launches.clear()
        y = function(*inputs)
        if trains_x:
            y.backward(y.detach())
        variants.append([variant_of(program.run) for program in launches])
    assert len(variants[0]) == 1 + trains_x
    assert variants[0] == variants[1] == variants[2]


def test_a_sum_of_zeros_has_the_gradient_of_a_norm(launches):
    x = torch.zeros(2, 5, 8, requires_grad=True)
    compiled(lambda x: torch.linalg.vector_norm(F.gelu(x), dim=1))(x).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x)) and len(launches) == 2
