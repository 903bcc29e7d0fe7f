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
        run = nk.backend(graph, example_inputs, options={"convolutions": "native"})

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


def changed_by_an_unnamed_method(x, w):
    h = conv(x, w).abs()
    h.log1p_()
    return conv(h, w)


def changed_by_an_assignment(x, w):
    h = conv(x, w)
    h[:, 0] = 1
    return conv(h, w)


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
    both = torch.cat(
        [F.pad(low[..., 1:], (1, 0, 0, 0), mode="reflect"), skip.contiguous(), x, x], 1
    )
    return F.conv_transpose2d(both, w.repeat(4, 2, 1, 1), stride=2)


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
    "odd factor": lambda x, w: F.interpolate(conv(x.repeat(1, 1, 12, 1), w), scale_factor=2.01),
    "no batch": lambda x, w: F.max_pool3d(conv(x, w), 2),
    "one channel": lambda x, w: conv(conv(x[:, :1] * 2, w[:, :1]), w[:1]),
    "one position": lambda x, w: F.adaptive_avg_pool2d(conv(x, w), 1),
    "lrn": lambda x, w: conv(F.local_response_norm(conv(x, w), 3), w),
    "computed weight": lambda x, w: conv(x, torch._weight_norm(w, w[:, :1, :1, :1] + 2, 0)),
    "checkpoint": lambda x, w: checkpoint(lambda h: conv(norm(h), w), x, use_reentrant=False),
    "3-d": lambda x, w: F.conv3d(
        norm(F.conv3d(x[:, :, None].repeat(1, 1, 2, 1, 1), w[:, :, None]).relu()), w[:, :, None]
    ),
    "1-d": lambda x, w: F.conv_transpose1d(
        norm(F.conv1d(x.flatten(2), w[..., 0].repeat(2, 1, 1), padding="same")),
        w[..., 0].repeat(2, 2, 1),
        stride=2,
    ),
    **{
        function.__name__: function
        for function in (
            changed_through_a_view,
            seen_through_an_older_view,
            changed_through_a_permutation,
            changed_by_an_unnamed_method,
            changed_by_an_assignment,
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


def test_a_gradient_that_leaves_a_sum_in_place_has_eagers_strides(any_region_pays):
    def function(x, z, w):
        h = conv(x, w)
        h += z
        return conv(h, w)

    (x, w), (z, _) = tensors(True), tensors(True)
    ours, are_last = compiled(function)
    gradients = [torch.autograd.grad(f(x, z, w).sin().sum(), (x, z, w)) for f in (ours, function)]
    assert_close(*gradients, check_stride=True)
    assert are_last == [True, True]


@pytest.mark.parametrize("side", [7, 8])
@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_gradient_of_a_regions_input_has_eagers_strides(
    side, has_norm, weights, any_region_pays
):
    layers = [nn.GroupNorm(2, C)] * has_norm + [nn.Conv2d(C, C, 3), nn.GroupNorm(2, C)]
    model = nn.Sequential(*layers).to(memory_format=weights)
    x = torch.randn(2, C, side, side, requires_grad=True)
    ours, _ = compiled(model)
    gradients = [torch.autograd.grad(f(x).sin().sum(), x) for f in (ours, model)]
    assert_close(*gradients, check_stride=True)


NORMS = {
    "batch": lambda x: F.batch_norm(x, *torch.ones(2, x.shape[1]), training=True),
    "group": lambda x: F.group_norm(x, 1),
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "RMS": lambda x: F.rms_norm(x, x.shape[-1:]),
    "local response": lambda x: F.local_response_norm(x, 3),
    "L2": F.normalize,
}


@pytest.mark.parametrize("shape", [(4, 1, 5, 6), (4, 3, 1, 1)], ids=str)
@pytest.mark.parametrize("name", NORMS)
def test_axes_of_size_1_pass_eagers_layout_on(name, shape, launches):
    def function(x):
        y = NORMS[name](x)
        return y, torch.cat([x, y], 1), F.interpolate(y, scale_factor=2)

    x = torch.empty_permuted(shape, (0, 2, 3, 1)).normal_()
    assert_close(torch.compile(function, backend="normkit")(x), function(x), check_stride=True)
    assert launches


def test_strides_are_found_without_allocating_a_slices_gaps(monkeypatch):
    sizes, zeros = [], torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *a, **k: sizes.append(a[0]) or zeros(*a, **k))
    x = torch.rand(1, 256, 256, 3)[:, ::32, ::32].permute(0, 3, 1, 2)
    ours, _ = compiled(lambda x: F.group_norm(2**x, 1))
    assert_close(ours(x), F.group_norm(2**x, 1), check_stride=True)
    assert sizes and max(sizes) < 2 * x.numel()


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        lambda h: 2**h,
        lambda h: F.pad(h, [1] * 6, "reflect"),
        lambda h: F.pad(h, [1] * 6, "replicate"),
    ],
    ids=["power", "reflect", "replicate"],
)
def test_a_channels_last_input_gives_eagers_strides(step, freeze, any_region_pays):
    """The fake tensors of these steps have other strides than the real ones."""

    def function(x):
        h = step(first(x))
        return h, second(h), norm(h)

    first, second = nn.Conv3d(C, C, 3, padding=1), nn.Conv3d(C, C, 3)
    x = torch.randn(2, C, 4, 5, 6).contiguous(memory_format=torch.channels_last_3d)
    with torch.no_grad():
        ours = torch.compile(function, backend="normkit", options={"freeze": freeze})
        assert_close(ours(x), function(x), check_stride=True)


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (lambda: nn.Conv2d(6, 16, 1, 2), (8, 6, 128, 128), torch.float32),
        (lambda: nn.Conv2d(3, 16, 1, 2), (8, 3, 128, 128), torch.float32),
        (lambda: nn.Conv3d(1, 16, 3, padding=1), (4, 1, 1, 64, 64), torch.bfloat16),
        (lambda: nn.Conv3d(4, 8, 3, padding=1), (4, 4, 2, 64, 64), torch.bfloat16),
        (lambda: nn.Conv2d(6, 16, 7, 7, 3), (256, 6, 28, 14), torch.bfloat16),
        (lambda: nn.Conv2d(16, 16, 4, 4), (4, 16, 12, 4), torch.bfloat16),
        (lambda: nn.Conv2d(1, 16, 11, 4, 5), (9, 1, 64, 64), torch.bfloat16),
        (lambda: nn.Conv2d(8, 8, 3, 1, 2, dilation=2, groups=8), (1, 8, 8, 69), torch.bfloat16),
    ],
)
def test_a_convolution_that_onednn_gets_wrong_stays_planar(make, shape, dtype, any_region_pays):
    first = make()
    width = first.out_channels
    model = nn.Sequential(first, nn.GroupNorm(2, width), type(first)(width, 8, 1)).to(dtype)
    x = torch.randn(shape).to(dtype)
    ours, are_last = compiled(model)
    found, true = (
        torch.autograd.grad(f(x).float().square().sum(), first.weight)[0] for f in (ours, model)
    )
    share = 1e-4 if dtype == torch.float32 else 5e-2
    assert_close(found, true, rtol=0, atol=share * true.abs().max().item())
    assert are_last == [False, True]


def test_a_dynamic_size_that_has_not_been_screened_stays_planar(any_region_pays, findings):
    model = nn.Sequential(nn.Conv3d(C, C, 3, padding=1), nn.GroupNorm(2, C))
    ours, are_last = compiled(model, dynamic=True)
    for depth in 5, 2, 3:
        x = torch.randn(2, C, depth, 6, 7)
        assert_close(ours(x), model(x), check_stride=True)
    assert are_last == [True, False, True] and len(findings) == 1
