"""Regions of convolutions run channels-last, and nobody can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk
from normkit.torch._kernels import relayout

C = 4
CONVOLUTIONS = torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.conv_transpose3d


@pytest.fixture
def copies(monkeypatch):
    """The shape of each tensor that is copied into another layout."""
    seen, copy = [], relayout._copy
    monkeypatch.setattr(relayout, "_copy", lambda x, order: seen.append(x.shape) or copy(x, order))
    return seen


class Layouts(TorchFunctionMode):
    """Notes for each convolution whether its input is channels-last."""

    def __init__(self):
        super().__init__()
        self.are_last = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in CONVOLUTIONS:
            self.are_last.append(args[0].stride(1) == 1)
        return function(*args, **(kwargs or {}))


def compiled(function, **options):
    """With the layouts that its convolutions have had."""
    layouts = Layouts()

    def backend(graph, example_inputs):
        run = nk.backend(graph, example_inputs)

        def watched(*inputs):
            with layouts:
                return run(*inputs)

        return watched

    return torch.compile(function, backend=backend, **options), layouts.are_last


def conv(x, w):
    return F.conv2d(x, w, padding=1)


def norm(x):
    return F.silu(F.group_norm(x, 2))


def changed_through_a_view(x, w):
    h = conv(x, w)
    h.flatten(2)[..., 0] = 7
    return conv(h, w)


def seen_through_an_older_view(x, w):
    h = conv(x, w)
    flat = h.view(len(x), -1)
    h.mul_(2)
    return flat + 1, conv(h, w)


def changed_through_a_permutation(x, w):
    h = conv(x, w)
    h.permute(0, 2, 3, 1).add_(1)
    return h.view(-1) * 2, conv(h, w)


def added_to_a_planar_tensor(x, w):
    total = x * 2
    total += conv(x, w)
    return total, conv(total, w)


def with_a_hook(x, w):
    h = conv(x, w)
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient * 3)
    return conv(norm(h), w) + h


def pre_activation(x, w):
    total = conv(x, w) + x
    total = conv(norm(total), w) + total
    return conv(norm(total), w), total.view(-1) * 2


def convnext(x, w):
    h = F.layer_norm(conv(x, w).permute(0, 2, 3, 1), [C])
    return conv(x + F.gelu(F.linear(h, w[..., 0, 0])).permute(0, 3, 1, 2), w)


def excited(x, w):
    h = norm(conv(x, w))
    gate = F.conv2d(F.adaptive_avg_pool2d(h, 1), w[..., :1, :1]).sigmoid()
    return conv(h * gate + x * h.mean((2, 3), keepdim=True), w), gate


def u_net(x, w):
    skip = norm(conv(x, w))
    low = F.interpolate(conv(F.max_pool2d(skip, 2), w), size=skip.shape[2:], mode="bilinear")
    both = torch.cat([F.pad(low[..., 1:], (1, 0, 0, 0), mode="reflect"), skip.contiguous(), x], 1)
    return F.conv_transpose2d(both, w.repeat(3, 1, 1, 1))


def response_norm(x, w):
    h = F.gelu(conv(x, w))
    size = (h * h).sum((2, 3), keepdim=True).sqrt()
    return conv(h * (size / size.mean(1, keepdim=True)) + h, w)


PROGRAMS = {
    "norms": lambda x, w: conv(norm(conv(norm(x), w)) + x, w),
    "returned feature": lambda x, w: (h := norm(conv(x, w)), conv(h, w)),
    "viewed": lambda x, w: conv(norm(conv(x, w)).view(len(x), C, -1).softmax(2).view(x.shape), w),
    "dropout": lambda x, w: conv(F.dropout(norm(conv(x, w))), w),
    "noise": lambda x, w: conv((h := conv(x, w)) + torch.randn_like(h), w),
    "compared": lambda x, w: (conv(x, w) > 0, conv(x, w).argmax(1)),
    "one channel": lambda x, w: conv(conv(x[:, :1] * 2, w[:, :1]), w[:1]),
    "one position": lambda x, w: F.adaptive_avg_pool2d(conv(x, w), 1),
    "lrn": lambda x, w: conv(F.local_response_norm(conv(x, w), 3), w),
    "computed weight": lambda x, w: conv(x, torch._weight_norm(w, w[:, :1, :1, :1] + 2, 0)),
    "checkpoint": lambda x, w: checkpoint(lambda h: conv(norm(h), w), x, use_reentrant=False),
    "3-d": lambda x, w: F.conv3d(
        norm(F.conv3d(x[:, :, None].repeat(1, 1, 2, 1, 1), w[:, :, None]).relu()), w[:, :, None]
    ),
    "1-d": lambda x, w: F.conv_transpose1d(
        norm(F.conv1d(x.flatten(2), w[..., 0], padding="same")), w[..., 0], stride=2
    ),
    **{
        function.__name__: function
        for function in (
            changed_through_a_view,
            seen_through_an_older_view,
            changed_through_a_permutation,
            added_to_a_planar_tensor,
            with_a_hook,
            pre_activation,
            convnext,
            excited,
            u_net,
            response_norm,
        )
    },
}


def run(function, x, w):
    torch.manual_seed(1)
    results = function(x, w)
    results = list(results) if isinstance(results, tuple) else [results]
    if not x.requires_grad:
        return results, []
    loss = sum(y.sin().sum() for y in results if y.requires_grad) + (x.sum() + w.sum())
    return results, torch.autograd.grad(loss, (x, w))


def tensors(trains, batch=2):
    x, w = torch.randn(batch, C, 6, 8, dtype=torch.float64), torch.randn(C, C, 3, 3).double() / 6
    return x.requires_grad_(trains), w.requires_grad_(trains)


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_strides_and_gradients_are_eagers(name, trains, any_region_pays):
    given = tensors(trains)
    ours, are_last = compiled(PROGRAMS[name])
    assert_close(run(ours, *given), run(PROGRAMS[name], *given), check_stride=True)
    assert are_last and all(are_last)


def test_a_residual_sum_stays_in_the_region(any_region_pays, copies):
    ours, _ = compiled(pre_activation)
    ours(*tensors(trains=False))
    assert len(copies) == 4  # x for its two readers, and the two results


def test_other_sizes_and_a_single_sample(any_region_pays):
    ours, are_last = compiled(u_net, dynamic=True)
    for batch in 2, 3, 1:
        given = tensors(True, batch)
        assert_close(run(ours, *given), run(u_net, *given), check_stride=True)
    assert all(are_last)


def test_second_derivatives(any_region_pays):
    x, w = tensors(True)
    ours, _ = compiled(PROGRAMS["norms"])
    assert torch.autograd.gradgradcheck(ours, (x, w), fast_mode=True)


def network():
    block = lambda: [nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]  # noqa: E731
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.MaxPool2d(2), *block(), *block(), nn.Flatten())


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="no rates for it"
)
def test_the_rule_takes_large_activations_and_leaves_large_weights(copies):
    model, x = network(), torch.randn(4, 3, 66, 66)
    ours, are_last = compiled(model)
    assert_close(ours(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)
    # The last norm writes the planar result itself.
    assert are_last == [True] * 3 and copies == [x.shape]
    ours(x).sum().backward()
    assert all(p.is_contiguous() and p.grad.stride() == p.stride() for p in model.parameters())

    deep = nn.Sequential(*(nn.Conv2d(256, 256, 3, padding=1) for _ in range(2)))
    ours, are_last = compiled(deep)
    ours(torch.randn(1, 256, 7, 7))
    assert are_last == [False] * 2
