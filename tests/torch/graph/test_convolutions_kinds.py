"""Linear layers and the convolutions that need no transform run in the kernel too."""

import pytest
import torch
import torch.nn.functional as F
from convolved import CHANNELS, FORWARD, Block, check, kernels, randomized, sample
from graphs import compiled, fused
from torch import nn

from normkit._cpu.schedules import convolution_costs
from normkit._ops.convolution_call import ConvolutionCall

C = CHANNELS
KINDS = {
    "pointwise": lambda: nn.Conv2d(C, C, 1),
    "strided": lambda: nn.Conv2d(C, C, (3, 2), (2, 3), (1, 0)),
    "projection": lambda: nn.Conv2d(C, C, 1, 2),
    "large": lambda: nn.Conv2d(C, C, (5, 4), padding="same"),
    "depthwise": lambda: nn.Conv2d(C, C, 3, (1, 2), 1, groups=C),
    "transposed": lambda: nn.ConvTranspose2d(C, C, (4, 3), (2, 3), (1, 2), (1, 0)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_each_kind_takes_a_norm_in_and_measures_for_the_next(kind, channels_last, launches):
    def half():
        return randomized(nn.GroupNorm(4, C)), nn.SiLU(), KINDS[kind]()

    x = sample(13, 22, channels_last=channels_last)
    check(nn.Sequential(*half(), *half()), x, launches=launches, layers=2)
    # Only the first norm reads its input for statistics.
    assert sum(not name.startswith("convolution") for name in kernels(launches)) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_one_frozen_graph_serves_any_size(kind, launches):
    model = nn.Sequential(KINDS[kind](), randomized(nn.BatchNorm2d(C)), nn.ReLU()).eval()
    run = compiled(model, dynamic=True, freeze=True, convolutions="fused")
    check(model, sample(13, 22), launches=launches, run=run)
    for sizes in (40, 7), (9, 31):
        check(model, sample(*sizes, samples=3), launches=launches, run=run)
        assert kernels(launches) == [FORWARD]


def test_tied_weights_are_transformed_for_each_of_their_uses(launches):
    def tied(m, x):
        small = F.conv2d(x, m.w, stride=2)
        return F.conv_transpose2d(small, m.w, stride=2), F.conv_transpose2d(small, m.w)

    model = Block(tied, w=nn.Conv2d(C, C, 2).weight)
    check(model, sample(8, 10), launches=launches, layers=3, freeze=True)


def test_zeros_before_a_transposed_convolution_are_not_its_padding(launches):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.ConvTranspose2d(C, C, 2, 2))
    check(model, sample(), launches=launches)


def test_a_reshape_that_changes_nothing_hides_no_step(launches, findings):
    def snake(m, x):
        h = x.reshape(2, C, -1)
        return m.a((h + torch.sin(h) ** 2).reshape(x.shape))

    check(Block(snake, a=nn.Conv1d(C, C, 1)), sample(40), launches=launches)
    assert fused(findings) == ["sin + square + add + conv1d"]


@pytest.mark.parametrize(
    "build",
    [lambda: nn.ConvTranspose2d(C, C, 3, 1, 1, 1), lambda: nn.Conv2d(C, C, 1, dilation=(1, 0))],
)
def test_arguments_that_pytorch_refuses_still_raise(build):
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"output padding|dilation"):
        compiled(build(), convolutions="fused")(sample())


# Linear layers.

INPUTS = {
    "rows": lambda: torch.randn(7, C),
    "tokens": lambda: torch.randn(2, 9, C),
    "pixels": lambda: torch.randn(2, 3, 5, C),
    "transposed": lambda: torch.randn(2, C, 19).mT,
    "sliced": lambda: torch.randn(2, 9, 3 * C)[:, 1:, C : 2 * C],
    "expanded": lambda: torch.randn(1, 9, C).expand(2, 9, C),
}


@pytest.mark.parametrize("form", INPUTS)
def test_a_linear_layer_takes_in_its_activation_and_shortcut(form, launches, findings):
    model = Block(lambda m, x: m.b(F.gelu(m.a(x))) + x, a=nn.Linear(C, 40), b=nn.Linear(40, C))
    check(model, INPUTS[form](), launches=launches, layers=2)
    assert fused(findings) == ["linear + gelu", "linear + add"]


def test_a_linear_layer_takes_a_gate_for_each_sample_and_a_mask_for_each_token(launches, findings):
    model = Block(lambda m, x, gate, mask: m.a(x) * gate[:, None] * mask, a=nn.Linear(C, C))
    inputs = torch.randn(2, 9, C), torch.randn(2, C), torch.randn(2, 9, 1)
    check(model, *inputs, launches=launches)
    assert fused(findings) == ["linear + mul"]


@pytest.mark.parametrize("shape", [(5, C), (5, C, C)])
def test_a_batch_norm_is_taken_in_only_over_the_linear_layers_own_channels(shape, launches):
    norms = [randomized(nn.BatchNorm1d(C)) for _ in range(2)]
    model = nn.Sequential(norms[0], nn.Linear(C, C), norms[1], nn.GroupNorm(2, C), nn.Linear(C, C))
    check(model.eval(), torch.randn(shape), launches=launches, layers=2)


def test_a_norm_after_a_linear_layer_measures_for_itself(launches):
    model = nn.Sequential(nn.Linear(9, 20), nn.GroupNorm(2, C), nn.Conv1d(C, C, 3))
    check(model, sample(9), launches=launches, layers=2)


@pytest.mark.parametrize(("rate", "rows", "layers"), [(2.0, 256, 1), (2.0, 1, 0), (0.94, 256, 0)])
def test_by_default_a_linear_layer_is_taken_only_where_it_wins(
    rate, rows, layers, launches, monkeypatch
):
    if not torch.backends.mkl.is_available() or convolution_costs.target.VECTOR_BITS < 256:
        pytest.skip("the rule takes no linear layer here")
    monkeypatch.setattr(convolution_costs, "_LINEAR_PER_PRODUCT", rate)
    model = nn.Linear(512, 512)
    run = compiled(model, freeze=True)
    check(model, torch.randn(rows, 512), launches=launches, layers=layers, run=run)


def test_only_layers_that_are_alike_share_the_binding_of_a_new_size(launches, monkeypatch):
    bound, bind = [], ConvolutionCall.__init__
    monkeypatch.setattr(ConvolutionCall, "__init__", lambda *a, **k: bound.append(bind(*a, **k)))
    slopes = 0.125, 0.125, 0.375, 0.125

    def layers(m, x):
        for layer, slope in zip(m.layers, slopes, strict=True):
            x = F.leaky_relu(layer(x), slope)
        return x

    model = Block(layers, layers=nn.ModuleList(nn.Linear(C, C) for _ in slopes))
    run = compiled(model, dynamic=True, convolutions="fused")
    for length in 11, 12:
        check(model, torch.randn(3, length, C), launches=launches, layers=4, run=run)
    assert len(bound) == 2 * 2
