"""The default rule takes the layers and the products that gain in training, and linear layers."""

import pytest
import torch
import torch.nn.functional as F
from breadth import slow_after
from convolved import (
    CHANNELS,
    Block,
    block,
    check_training,
    linked,
    needs_wide_vectors,
    program,
    variable,
)
from graphs import compiled, fused
from torch import nn

from normkit._ops.convolution import MOST_TERMS


@needs_wide_vectors
@pytest.mark.parametrize(("size", "ran"), [(8, (0, 0)), (80, (4, 2))])
def test_large_layers_are_taken_and_tiny_ones_left(size, ran, launches):
    parts = {name: nn.Conv2d(32, 32, 3, padding=1) for name in "ab"}
    model = block(linked, norm=nn.GroupNorm(4, 32), **parts)
    x = variable(size, size, channels=32)
    check_training(model, x, launches=launches, layers=2, ran=ran, convolutions="auto")


@needs_wide_vectors
def test_one_product_may_be_left_to_pytorch(launches):
    """The input's gradient of a 3×3 filter at stride 2 has no kernel."""
    model = block(lambda m, x: m.a(x), a=nn.Conv2d(64, 64, 3, 2, 1))
    x = variable(96, 96, channels=64, channels_last=True)
    check_training(model, x, launches=launches, ran=(1, 1), convolutions="auto")


JOINED = "c = torch.cat([t, t * z], 1); y = m.wide(F.silu(F.group_norm(c, 2))); "


@pytest.mark.parametrize(
    ("rest", "ran", "is_taken"),
    [("return y + m.wide(c.contiguous())", (6, 2), True), ("return y, c.cumsum(1)", (2, 1), False)],
)
def test_a_concatenation_is_taken_only_if_nothing_else_keeps_it(
    rest, ran, is_taken, launches, findings
):
    model = program(JOINED + rest)
    check_training(model, variable(), variable(), launches=launches, layers=2, ran=ran)
    assert any(name.startswith("cat") for name in fused(findings)) == is_taken


def linear_block(function):
    width = CHANNELS
    parts = {name: nn.Linear(width, width) for name in "ab"}
    operands = {"c": (width,), "p": (width, 1), "s": (width, 1, 1)}
    return Block(
        function, **parts, **{n: nn.Parameter(torch.randn(s)) for n, s in operands.items()}
    )


LINEAR = {
    "shortcut": lambda m, x: m.b(F.gelu(m.a(x))) + x,
    "by channel": lambda m, x: m.b(torch.sin(m.a(x) * m.c)) + m.c,
    "by position": lambda m, x: m.b(torch.sin(m.a(x) * m.p)) + m.p,
    "by sample": lambda m, x: m.b(torch.sin(m.a(x) * m.s)) + m.s,
    "permuted": lambda m, x: m.b(F.silu(m.a(x.mT).transpose(0, 1))),
    "matrix": lambda m, x: m.b(F.silu(m.a(x[0]))) + m.p,
}


@pytest.mark.parametrize("name", slow_after(2, list(LINEAR)))
def test_linear_layers(name, launches):
    """All axes have one size, so that mixing two up would raise no error."""
    x = variable(CHANNELS, samples=CHANNELS)
    check_training(linear_block(LINEAR[name]), x, launches=launches, layers=2)


@pytest.mark.parametrize("trains_weight", [False, True])
def test_a_linear_layer_keeps_only_the_factor_that_a_gradient_reads(trains_weight, launches):
    model = linear_block(lambda m, x: m.a(x).sin()).requires_grad_(False)
    model.a.weight.requires_grad_(trains_weight)
    x = variable(CHANNELS, samples=3).requires_grad_(not trains_weight)
    ran = (1, 1) if trains_weight else (2, 0)
    check_training(model, x, launches=launches, ran=ran)

    def twice(results, leaves):
        first = torch.autograd.grad(results[0].sum(), leaves, create_graph=True)
        return torch.autograd.grad(first[0].square().sum(), leaves)

    check_training(model, x, launches=launches, ran=ran, derive=twice)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(model, convolutions="fused")(x)
    kept = [any(each is factor for each in saved) for factor in (x, model.a.weight)]
    assert kept == [trains_weight, not trains_weight]


def test_a_linear_layer_with_too_long_a_sum_for_its_input_is_left(launches):
    model = Block(lambda m, x: m.a(x), a=nn.Linear(CHANNELS, MOST_TERMS + 1))
    check_training(model, variable(CHANNELS, channels=1), launches=launches, ran=(0, 0))
