"""What a layer in the convolution's kernel takes in, and when the back end makes one."""

import copy
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from convolved import (
    CHANNELS,
    FILTERS,
    FORWARD,
    Block,
    block,
    check,
    convolution,
    kernels,
    linked,
    needs_wide_vectors,
    randomized,
    sample,
)
from graphs import compiled, fused
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.testing import assert_close

import normkit.torch as nk

slow = pytest.mark.slow
SIZES = {1: (37,), 2: (9, 11), 3: (3, 6, 7)}


def problems(findings):
    return [finding.problem for finding in findings if finding.problem]


# The convolution itself.


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_each_rank_and_layout(rank, channels_last, launches, findings):
    check(convolution(rank), sample(*SIZES[rank], channels_last=channels_last), launches=launches)
    assert fused(findings) == [f"conv{rank}d"]


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize(
    ("rank", "length", "padding", "dilation"),
    [
        (2, 3, "same", 1),
        (2, 3, "valid", 1),
        (2, 3, (0, 4), 1),
        (1, 4, "same", 3),
        pytest.param(1, 3, 9, 9, marks=slow),
        pytest.param(1, 5, "valid", 2, marks=slow),
        pytest.param(1, 7, "same", 5, marks=slow),
        pytest.param(1, 16, "same", 1, marks=slow),
        pytest.param(3, 3, (2, 0, 1), 1, marks=slow),
        pytest.param(3, (1, 3, 3), "same", 1, marks=slow),
    ],
)
def test_filters_and_paddings(rank, length, padding, dilation, launches):
    model = convolution(rank, length, padding, dilation=dilation)
    check(model, sample(*SIZES[rank]), launches=launches)


@pytest.mark.parametrize(
    ("rank", "amounts"), [(1, (2, 0)), (2, (0, 1, 3, 2)), (2, (1, 2)), (3, (1, 0, 0, 2, 2, 0))]
)
def test_a_padding_with_zeros_is_taken_in(rank, amounts, launches, findings):
    model = block(lambda m, x: m.a(F.pad(x, amounts)), rank)
    check(model, sample(*SIZES[rank]), launches=launches)
    assert fused(findings) == [f"pad + conv{rank}d"]


@pytest.mark.parametrize(
    "arguments",
    [((1, 1), "constant", 2.0), ((1, -1, 0, 1),), ((1, 1, 1, 1, 0, 0),), ((1, 1, 1, 1), "reflect")],
)
def test_any_other_padding_runs_before_the_layer(arguments, launches, findings):
    check(block(lambda m, x: m.a(F.pad(x, *arguments))), sample(), launches=launches)
    assert fused(findings) == ["conv2d"]


@pytest.mark.parametrize("mode", ["reflect", "circular", pytest.param("replicate", marks=slow)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_module_may_pad_in_any_mode(mode, channels_last, launches):
    model = nn.Sequential(convolution(), convolution(padding_mode=mode))
    check(model, sample(channels_last=channels_last), launches=launches, layers=2)


def test_arguments_may_be_named(launches):
    def named(m, x):
        return torch.conv2d(bias=m.a.bias, padding=[1], weight=m.a.weight, input=x, stride=(1, 1))

    check(block(named), sample(), launches=launches)


@slow
@pytest.mark.parametrize(("channels", "out_channels"), [(1, 5), (3, 40), (35, 1)])
def test_any_channel_counts_without_a_bias(channels, out_channels, launches):
    model = nn.Conv2d(channels, out_channels, 3, bias=False)
    check(model, sample(channels=channels), launches=launches)


# The steps around it.


def snake(m, x):
    return x + (1 / m.alpha) * torch.sin(m.alpha * x) ** 2


def modulated(m, x, z):
    scale, shift = z.mean((2, 3), keepdim=True), z.amax((2, 3), keepdim=True)
    return m.a(F.silu(m.norm(x) * (1 + scale) + shift))


def embedded(m, x, z):
    return m.a(F.silu(m.norm(x))) + z[:, :, 0, 0][:, :, None, None]


def residual(m, x, z):
    out = m.frozen(m.a(x))
    out += z
    return F.relu(out, inplace=True)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda m, x, z: m.a(F.silu(m.norm(x))), "group_norm + silu + conv2d"),
        (lambda m, x, z: m.a(F.relu(m.frozen(x))), "batch_norm + relu + conv2d"),
        (lambda m, x, z: m.a(F.elu(x)) + z, "elu + conv2d + add"),
        (modulated, "group_norm + mul + add + silu + conv2d"),
        (embedded, "group_norm + silu + conv2d + add"),
        (residual, "conv2d + batch_norm + add + relu"),
        pytest.param(lambda m, x, z: F.elu(m.a(x), 0.5), "conv2d + elu", marks=slow),
        pytest.param(lambda m, x, z: m.a(F.gelu(x) * z), "gelu + mul + conv2d", marks=slow),
        pytest.param(lambda m, x, z: (m.a(x) + z) / 1.5, "conv2d + add + div", marks=slow),
        pytest.param(
            lambda m, x, z: F.mish(m.a(m.norm(x))), "group_norm + conv2d + mish", marks=slow
        ),
    ],
)
@pytest.mark.parametrize("channels_last", [False, pytest.param(True, marks=slow)])
def test_steps_are_taken_in(function, name, channels_last, launches, findings):
    x, z = (sample(channels_last=channels_last) for _ in "xz")
    check(block(function), x, z, launches=launches)
    assert name in fused(findings)


def test_snake_before_a_dilated_convolution(launches, findings):
    alpha, dilated = (
        nn.Parameter(torch.rand(1, CHANNELS, 1) + 0.5),
        convolution(1, 7, 9, dilation=3),
    )
    model = Block(lambda m, x: m.a(snake(m, x)), a=weight_norm(dilated), alpha=alpha)
    check(model, sample(50), launches=launches)
    assert kernels(launches) == [FILTERS, FORWARD]
    (name,) = fused(findings)
    assert {"sin", "weight_norm", "conv1d"} <= set(name.split(" + "))


NORMS = {
    "group": lambda: nn.GroupNorm(4, CHANNELS),
    "instance": lambda: nn.InstanceNorm2d(CHANNELS, affine=True),
    "batch": lambda: nn.BatchNorm2d(CHANNELS, track_running_stats=False),
    "frozen batch": lambda: nn.BatchNorm2d(CHANNELS).eval(),
    "frozen instance": lambda: nn.InstanceNorm2d(CHANNELS, 0.1, 0.1, True, True).eval(),
    "normkit's": lambda: nk.GroupNorm(4, CHANNELS),
}


def two_layers(norm=None):
    parts = {} if norm is None else {"norm": randomized(NORMS[norm]())}
    return block(linked, **parts)


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_between_two_layers_launches_nothing(norm, launches):
    check(two_layers(norm), sample(), launches=launches, layers=2)
    assert kernels(launches) == [FILTERS, FORWARD] * 2


def test_a_batch_norm_updates_its_statistics_once_in_a_pass_of_its_own(launches, findings):
    model = two_layers("frozen batch").train()
    check(model, sample(), launches=launches, layers=2)  # It compares the buffers too.
    assert model.norm.num_batches_tracked == 1
    assert "batch_norm" in fused(findings)


@pytest.mark.parametrize("norm", ["group", "instance", "batch"])
def test_a_large_mean_before_the_norm_costs_no_digits(norm, launches):
    model = block(lambda m, x: m.a(F.silu(m.norm(x))), norm=randomized(NORMS[norm]()))
    check(model, sample() + 1e4, launches=launches)


def test_a_large_mean_between_two_layers_costs_no_digits(launches):
    """The first result is rounded to a thousandth, so the oracle starts from that result."""
    model = block(lambda m, x: (h := m.a(x), m.b(F.silu(m.norm(h)))))
    with torch.no_grad():
        model.a.bias += 1e4
        h, y = compiled(model, convolutions="fused")(sample())
        true = model.double().b(F.silu(model.norm(h.double())))
    assert kernels(launches) == [FILTERS, FORWARD] * 2
    assert (y - true).abs().max() <= 5e-6 * true.abs().max()


def test_weight_norm_is_applied_while_the_weights_are_transformed(launches, findings):
    model = weight_norm(convolution())
    model.parametrizations.weight.original0.data.uniform_(0.5, 2)
    check(model, sample(), launches=launches)
    assert kernels(launches) == [FILTERS, FORWARD]
    assert fused(findings) == ["weight_norm + conv2d"]


@pytest.mark.parametrize("freeze", [False, True])
def test_the_old_weight_norm_still_sets_its_attribute(freeze, launches):
    model, x = convolution(), sample()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = nn.Sequential(nn.utils.weight_norm(model))
        model[0].weight_g.mul_(2)
        model[0].weight = stale = model[0].weight.detach()
    check(model, x, launches=launches, freeze=freeze)
    assert_close(model[0].weight, 2 * stale)


@pytest.mark.parametrize(
    "wrap",
    [lambda m: weight_norm(m, dim=1), lambda m: weight_norm(m, dim=None), spectral_norm],
    ids=["axis 1", "whole", "spectral"],
)
def test_other_computed_weights_are_computed_first(wrap, launches):
    check(wrap(convolution()).eval(), sample(), launches=launches)


@pytest.mark.parametrize(
    ("rank", "keywords", "is_taken"),
    [
        (2, {"scale_factor": 2}, True),
        (2, {"scale_factor": (1.0, 4.0), "mode": "nearest-exact"}, True),
        (2, {"size": (18, 22)}, True),
        (1, {"scale_factor": 2}, True),
        (3, {"scale_factor": (1, 2, 2)}, True),
        (2, {"scale_factor": 3}, False),
        (2, {"scale_factor": 2.05}, False),
        (2, {"scale_factor": 0.5}, False),
        (2, {"size": (18, 23)}, False),
        (2, {"scale_factor": 2, "mode": "bilinear"}, False),
    ],
)
def test_a_layer_reads_through_nearest_upsampling(rank, keywords, is_taken, launches, findings):
    model = block(lambda m, x: m.a(F.interpolate(x, **keywords)), rank)
    check(model, sample(*SIZES[rank]), launches=launches)
    assert fused(findings) == ["interpolate + " * is_taken + f"conv{rank}d"]


def test_a_norm_may_stand_before_the_upsampling(launches, findings):
    model = block(lambda m, x: m.a(F.interpolate(F.silu(m.norm(x)), scale_factor=2)))
    check(model, sample(), launches=launches)
    assert fused(findings) == ["group_norm + silu + interpolate + conv2d"]


def test_a_norm_of_two_joined_results_launches_nothing(launches, findings):
    """The middle group has channels of both sources."""

    def decoder(m, x, z):
        joined = torch.cat([F.interpolate(m.a(x), scale_factor=2), m.b(z)], dim=-3)
        return m.last(F.silu(m.norm(joined)))

    wide = nn.Conv2d(CHANNELS, 2 * CHANNELS, 3, padding=1)
    norm, last = randomized(nn.GroupNorm(2, 3 * CHANNELS)), convolution(channels=3 * CHANNELS)
    model = block(decoder, a=wide, norm=norm, last=last)
    check(model, sample(4, 5), sample(8, 10), launches=launches, layers=3)
    assert kernels(launches) == [FILTERS, FORWARD] * 3
    assert fused(findings)[-1] == "interpolate + cat + group_norm + silu + conv2d"


@pytest.mark.parametrize(
    ("join", "channels", "name"),
    [
        (lambda x, z: torch.cat([x, z], 1), 2 * CHANNELS, "cat + conv2d"),
        (lambda x, z: torch.concat(tensors=(x, x), dim=1), 2 * CHANNELS, "cat + conv2d"),
        (lambda x, z: torch.cat([x, z, x], 1), 3 * CHANNELS, "conv2d"),
        (lambda x, z: torch.cat([x, z], 2), CHANNELS, "conv2d"),
        (lambda x, z: torch.cat([x, z]), CHANNELS, "conv2d"),
        (lambda x, z: torch.cat([x, z[:, :0]], 1), CHANNELS, "conv2d"),
        (lambda x, z: torch.cat([x, z > 0], 1), 2 * CHANNELS, "conv2d"),
    ],
)
def test_two_sources_are_joined_along_the_channels(join, channels, name, launches, findings):
    model = block(lambda m, x, z: m.a(join(x, z)), a=convolution(channels=channels))
    check(model, sample(), sample(), launches=launches)
    assert fused(findings) == [name]


# What is left alone, and the option.


def with_constant_filter():
    return Block(lambda m, x: F.conv2d(x, m.ones), ones=nn.Buffer(torch.ones(4, CHANNELS, 3, 3)))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: convolution(groups=2), "it has groups, and is not depthwise"),
        (lambda: nn.Conv2d(CHANNELS, 2 * CHANNELS, 3, groups=CHANNELS), "is not depthwise"),
        (lambda: nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, groups=CHANNELS), "is not depthwise"),
        (lambda: nn.ConvTranspose2d(CHANNELS, CHANNELS, 3, 2), "a multiple of the stride"),
        (lambda: nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, 2, 0, 1), "padding is -1"),
        (lambda: convolution(dilation=2), "dilation is 2, expected 1, except for a sequence"),
        (lambda: convolution().double(), "it is not in float32"),
        (lambda: convolution().bfloat16(), "it is not in float32"),
        (with_constant_filter, "its filter is not computed from a parameter"),
    ],
)
def test_other_convolutions_stay_pytorchs(build, reason, launches, findings):
    model = build()
    x = sample().to(next(iter(model.state_dict().values())).dtype)
    with torch.no_grad():
        assert_close(compiled(model, convolutions="fused")(x), model(x), rtol=0, atol=0)
    assert not launches
    (problem,) = problems(findings)
    assert reason in problem


def test_autocast_keeps_its_dtype(launches):
    model, x = convolution(), sample()
    with torch.no_grad(), torch.autocast("cpu"):
        assert_close(compiled(model, convolutions="fused")(x), model(x))
    assert not launches


@pytest.mark.parametrize(("trained", "layers"), [("x", 0), ("a.bias", 0), ("norm.weight", 1)])
def test_a_depthwise_layer_is_left_if_it_needs_a_gradient(trained, layers, launches, findings):
    a, b = (convolution(groups=CHANNELS) for _ in "ab")
    model, x = block(linked, a=a, b=b).requires_grad_(False), sample()
    leaf = (x if trained == "x" else model.get_parameter(trained)).requires_grad_()
    ways = compiled(model, convolutions="fused"), model
    ours, eager = (torch.autograd.grad(way(x).square().mean(), leaf) for way in ways)
    assert_close(ours, eager)
    assert kernels(launches).count(FORWARD) == layers
    assert ["depthwise" in each for each in problems(findings)] == [True] * (2 - layers)


def large():
    return nn.Conv2d(64, 64, 3, padding=1), sample(48, 48, channels=64)


@needs_wide_vectors
def test_the_default_takes_a_large_layer_and_leaves_a_small_one(launches):
    check(*large(), launches=launches, convolutions="auto")
    torch.compiler.reset()
    check(convolution(), sample(), launches=launches, layers=0, convolutions="auto")


def test_the_default_takes_nothing_where_the_vectors_are_narrow(monkeypatch, launches):
    monkeypatch.setattr("normkit._cpu.target.VECTOR_BITS", 128)
    check(*large(), launches=launches, layers=0, convolutions="auto")


def test_native_takes_nothing(launches, findings):
    check(*large(), launches=launches, layers=0, convolutions="native")
    assert not findings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"convolutions": "winograd"}, "convolutions is 'winograd', expected .*'native'"),
        ({"convolutions": True}, "convolutions is True"),
        ({"convolutions": "fused", "then": "inductor"}, "is 'fused', expected 'auto' or 'native'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message):
        compiled(convolution(), **options)(sample())


def test_the_log_names_the_layers_and_warns_of_none(caplog):
    model = nn.Sequential(two_layers(), convolution(groups=2))
    with torch.no_grad(), caplog.at_level(logging.INFO, "normkit"):
        compiled(model, convolutions="fused")(sample())
    (record,) = [each for each in caplog.records if each.name == "normkit"]
    assert record.levelno == logging.INFO
    assert "1 × conv2d, 1 × group_norm + silu + conv2d." in record.message
    assert "leaves 1 × conv2d, first in 1: it has groups, and is not depthwise." in record.message


@needs_wide_vectors
def test_explain_names_the_layers(launches):
    wide, x = large()
    model = nn.Sequential(nn.GroupNorm(4, 64), nn.SiLU(), wide).eval()
    state = copy.deepcopy(model.state_dict())
    assert "1 × group_norm + silu + conv2d" in nk.explain(model, x)
    assert FORWARD in kernels(launches)
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_profile_names_the_layer():
    run, x = compiled(convolution(), convolutions="fused"), sample()
    with torch.no_grad():
        run(x)
        with torch.profiler.profile(acc_events=True) as profile:
            run(x)
    assert "normkit::convolution" in {event.name for event in profile.events()}
