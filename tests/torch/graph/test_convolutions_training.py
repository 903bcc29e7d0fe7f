"""Every kind of layer that trains gives float64's gradients, in the kernel and beside it."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from breadth import slow, slow_after, slow_except
from convolved import (
    BOUND,
    CHANNELS,
    COEFFICIENTS,
    CORRECTIONS,
    FILTERS,
    FORWARD,
    WEIGHT_GRADIENT,
    Block,
    assert_within,
    batch_normed,
    block,
    check_training,
    choose_products,
    convolution,
    count_of_layers,
    kernels,
    linked,
    products,
    program,
    randomized,
    sample,
    trained,
    upstream,
    variable,
)
from graphs import compiled, fused
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

SIZES = {1: (37,), 2: (9, 11), 3: (3, 6, 7)}


def activated(m, x):
    return m.a(F.silu(m.norm(x)))


# The convolution itself.

GEOMETRIES = [
    "Conv2d(16, 16, 3, padding=1)",
    "Conv1d(16, 16, 7, padding=9, dilation=3)",
    "Conv2d(16, 16, 2, 2)",
    "ConvTranspose2d(16, 16, 2, 2)",
    "Conv3d(16, 16, 3, padding=1)",
    "Conv1d(16, 16, 3)",
    "Conv1d(16, 16, 4, padding='same', dilation=3)",
    "Conv1d(16, 16, 11, padding=5)",
    "Conv1d(16, 16, 4, 2, 1)",
    "Conv2d(16, 16, 1, bias=False)",
    "Conv2d(16, 16, 3, padding='valid')",
    "Conv2d(16, 16, 3, padding=(0, 2))",
    "Conv2d(16, 16, 3, padding=1, padding_mode='reflect')",
    "Conv2d(16, 16, (1, 5), padding=(0, 2))",
    "Conv2d(16, 35, 3, padding=1)",
    "Conv2d(16, 1, 3, padding=1)",
    "Conv3d(16, 16, (1, 3, 3), padding='same')",
    "ConvTranspose1d(16, 16, 8, 4, 2)",
    "ConvTranspose2d(16, 16, 3, 1, 1)",
    "ConvTranspose2d(16, 16, 4, 2, 1, 1)",
    "ConvTranspose3d(16, 16, 2, 2)",
]
# The kernel need not have a product for the input's gradient of these.
ODD_GEOMETRIES = [
    "Conv2d(16, 16, 3, 2, 1)",
    "Conv2d(16, 16, 1, 2)",
    "Conv2d(16, 16, 3, padding=(4, 0))",
    "Conv2d(16, 16, 4, (4, 2))",
    "Conv1d(16, 16, 5, 3, 2)",
    "Conv3d(16, 16, 3, (1, 2, 2), 1)",
]


def layer_and_input(source, channels_last):
    layer = eval(source, vars(nn))
    rank = layer.weight.ndim - 2
    sizes = (10, 12) if "2, 2" in source and rank == 2 else SIZES[rank]
    sizes = (38,) if rank == 1 else sizes
    return block(activated, rank, a=layer), variable(*sizes, channels_last=channels_last)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("source", slow_after(5, GEOMETRIES))
@pytest.mark.parametrize("channels_last", [False, slow(True)])
def test_each_geometry(source, channels_last, launches):
    check_training(*layer_and_input(source, channels_last), launches=launches)


@pytest.mark.parametrize(
    "source", ["ConvTranspose2d(16, 16, 3)", slow("ConvTranspose1d(16, 16, 5)")]
)
def test_a_gradient_without_padding_leaves_its_sums_and_no_moments(source, launches):
    check_training(*layer_and_input(source, channels_last=True), launches=launches)


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("source", slow_after(1, ODD_GEOMETRIES) + slow_after(0, GEOMETRIES))
@pytest.mark.parametrize("in_kernel", [True, False])
def test_each_geometry_with_pytorchs_products(source, in_kernel, launches, findings, monkeypatch):
    choose_products(monkeypatch, in_kernel, False, in_kernel)
    ran = (1, 1) if in_kernel else (0, 0)
    check_training(*layer_and_input(source, False), launches=launches, ran=ran)
    assert any("conv" in name for name in fused(findings))


BLOCKS = {
    "linked": ("return m.b(F.silu(m.norm(m.a(x)))) + z", 2),
    "joined": ("return m.wide(F.silu(F.group_norm(torch.cat([t, z * 2], 1), 2)))", 1),
    "upsampled": ("return m.a(F.interpolate(F.silu(m.norm(x)), scale_factor=2))", 1),
    "padded": ("return m.a(F.pad(F.silu(m.frozen(x)), (1, 0, 0, 1))) + z[:, :, :1, :1]", 1),
}


@pytest.mark.parametrize("choice", itertools.product([True, False], repeat=3), ids=str)
@pytest.mark.parametrize("name", slow_after(1, BLOCKS))
@pytest.mark.parametrize("channels_last", [False, slow(True)])
def test_each_product_may_be_pytorchs(choice, name, channels_last, launches, findings, monkeypatch):
    choose_products(monkeypatch, *choice)
    (source, layers), (forward, input_gradient, weight_gradient) = BLOCKS[name], choice
    sources = layers + source.count("cat")
    ran = layers * forward + sources * input_gradient, layers * weight_gradient
    x, z = (variable(channels_last=channels_last) for _ in "xz")
    check_training(program(source), x, z, launches=launches, layers=layers, ran=ran)
    assert kernels(launches).count(COEFFICIENTS) == 1


INPUTS = {
    "channels-last": lambda: sample(channels_last=True),
    "cropped": lambda: sample(12, 12, channels_last=True)[:, :, 1:-1, 2:],
    "sliced": lambda: sample(9, 22)[..., ::2],
    "expanded": lambda: sample(samples=1).expand(3, -1, -1, -1),
    "transposed": lambda: sample().mT,
    "one sample": lambda: sample(samples=1, channels_last=True),
    "one column": lambda: sample(7, 1, channels_last=True),
    "one pixel": lambda: sample(1, 1),
    "large": lambda: sample(70, 61, samples=3),
}


@pytest.mark.parametrize("name", slow_after(3, INPUTS))
def test_an_input_may_have_any_strides(name, launches):
    check_training(block(linked), INPUTS[name]().requires_grad_(), launches=launches, layers=2)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_model_may_be_channels_last(channels_last, launches):
    model = block(linked).to(memory_format=torch.channels_last)
    check_training(model, variable(channels_last=channels_last), launches=launches, layers=2)


def test_sizes_may_be_dynamic(launches, findings):
    model = block(linked)
    run = compiled(model, dynamic=True, convolutions="fused")
    for samples, *sizes in (2, 9, 11), (3, 12, 7), (5, 2, 3):
        x = variable(*sizes, samples=samples)
        check_training(model, x, launches=launches, layers=2, run=run)
    assert fused(findings) == ["conv2d", "group_norm + silu + conv2d"]


# The steps around it. `{s}` and `{c}` vary by sample and channel, and by channel.

STEPS = {
    "m.a(F.silu(m.norm(x) * (1 + {s}) + {s}.cos()))": "group_norm + mul + add + silu + conv2d",
    "m.a(F.silu(m.norm(x))) + {s}": "group_norm + silu + conv2d + add",
    "m.a(F.silu(m.norm(x))) + x": "group_norm + silu + conv2d + add",
    "m.a(F.silu(m.frozen(x))) + z": "batch_norm + silu + conv2d + add",
    "m.a(F.silu(m.norm(x) * (s := {s}) + s))": "group_norm + mul + add + silu + conv2d",
    "m.a(F.silu(t * x.mean((2, 3), keepdim=True)))": "mul + silu + conv2d",
    "m.wide(torch.cat([t, z.flip(2)], 1))": "cat + conv2d",
    "m.a(F.interpolate(t, scale_factor=2))": "interpolate + conv2d",
    "m.a(F.pad(t, (1, 0, 0, 1)))": "pad + conv2d",
    "m.a(F.silu(m.norm(x) * x.mean((2, 3), keepdim=True)))": "group_norm + mul + silu + conv2d",
    "m.a(F.silu(m.norm(x + {s})))": None,
    "m.a(F.silu(m.norm(x)) * {s})": "group_norm + silu + mul + conv2d",
    "m.a(F.silu(m.norm(x) * {c}) * {c})": None,
    "m.a(F.silu(F.group_norm(x, 4, m.norm.bias, m.norm.bias)))": "group_norm + silu + conv2d",
    "m.a(F.silu(F.group_norm(x, 4, None, m.a.bias)))": "group_norm + silu + conv2d",
    "m.a(F.gelu(F.instance_norm(x)))": "instance_norm + gelu + conv2d",
    "m.a(m.norm(x))": "group_norm + conv2d",
    "m.a(m.norm(x) * z.mean())": "group_norm + mul + conv2d",
    "m.a(m.norm(x) * z[:, :1, :1, :1])": "group_norm + mul + conv2d",
    "m.a(F.batch_norm(x, None, None, training=True).tanh())": "batch_norm + tanh + conv2d",
    "m.a(F.elu(t, 1.0) * 3)": "elu + mul + conv2d",
    "m.wide(torch.cat([t, t], 1))": "cat + conv2d",
    "m.wide(torch.cat([F.interpolate(t[:, :, :4], (8, 11)), z[:, :, :8] * 2], 1))": None,
    "m.a(F.interpolate(t, scale_factor=(1, 4)))": "interpolate + conv2d",
    "m.a(x) + z + {s} + {c}": "conv2d + add",
    "m.a(x) + z + z": None,
    "(y := m.a(x)) + y": None,
    "m.a(x) + z[:1]": None,
    "m.a(x) + z[:, :1]": "conv2d + add",
    "m.a(x) + z[0, 0, 0]": None,
    "m.a(x) + z.mean()": "conv2d + add",
    "m.a(x) + z.double().mean()": None,
    "m.a(x) + 2": None,
    "m.a(x) - z": None,
    "z - m.a(x)": None,
    "torch.add(m.a(x), z, alpha=2)": None,
    "(m.a(x) + z) / 1.5": None,
    "F.silu(m.frozen(m.a(x)) + z)": None,
    "m.a(F.silu(t) * z)": None,
    "m.a(F.silu(m.norm(x)) * z[:, :1])": None,
}


@pytest.mark.parametrize("steps", slow_after(9, STEPS))
@pytest.mark.parametrize("channels_last", [False, slow(True)])
def test_each_operand_gets_its_gradient(steps, channels_last, launches, findings):
    operands = {"s": "z.mean((2, 3), keepdim=True)", "c": "m.b.bias[:, None, None]"}
    x, z = (variable(channels_last=channels_last) for _ in "xz")
    ran = 2 + steps.count("cat"), 1  # Each source has a product for its gradient.
    check_training(program(f"return {steps.format(**operands)}"), x, z, launches=launches, ran=ran)
    assert STEPS[steps] in [None, *fused(findings)]


def test_snake_and_weight_norm(launches, findings):
    def function(m, x):
        h = x.flip(2)
        return m.a(h + (1 / m.alpha) * torch.sin(m.alpha * h) ** 2)

    alpha = nn.Parameter(torch.rand(1, CHANNELS, 1) + 0.5)
    model = Block(function, a=weight_norm(convolution(1, 7, 9, dilation=3)), alpha=alpha)
    model.a.parametrizations.weight.original0.data.uniform_(0.5, 2)
    found = check_training(model, variable(50), launches=launches)
    assert found["gradient of a.parametrizations.weight.original0"] is not None
    assert any({"sin", "conv1d"} <= set(name.split(" + ")) for name in fused(findings))


def test_a_number_may_change_from_call_to_call(launches):
    model = block(lambda m, x, scale: m.a(F.silu(m.norm(x)) * scale))
    run = compiled(model, convolutions="fused")
    for scale in 2.0, 3.0, -4.0:
        check_training(model, variable(), scale, launches=launches, run=run)


@pytest.mark.parametrize("build", [lambda: block(linked), batch_normed], ids=["group", "batch"])
def test_a_norm_between_two_layers_measures_nothing(build, launches):
    def derive(results, leaves):
        forward[:] = kernels(launches)
        return torch.autograd.grad(results, leaves, upstream(results), allow_unused=True)

    forward = []
    check_training(build(), variable(), launches=launches, layers=2, derive=derive)
    assert forward == [FILTERS, FORWARD, COEFFICIENTS, FILTERS, FORWARD]
    assert kernels(launches).count(CORRECTIONS) == 1


@pytest.mark.parametrize("norm", [nn.GroupNorm(4, CHANNELS), nn.BatchNorm2d(CHANNELS)], ids=type)
def test_a_large_mean_before_the_norm_costs_no_digits(norm, launches):
    x = (sample() + 1e4).requires_grad_()
    check_training(block(activated, norm=randomized(norm)), x, launches=launches)


# Changes in place, and values that are read twice.

PROGRAMS = [
    "y = m.a(x); y += z; y.mul_(2); return y",
    "y = m.a(x); y[:, :2].mul_(9); return m.b(F.silu(m.norm(y)))",
    "y = m.a(x); return m.b(F.silu(m.norm(y))), y",
    "y = m.a(F.pad(t, (1, 1))); t.mul_(2); return y, t",
    "y = m.a(x) + t; t.mul_(2); return y, t",
    "return m.a(m.a(x))",
    "t += m.a(x); return t",
    "t.mul_(2); return m.a(t) + t",
    "y = m.a(F.interpolate(t, scale_factor=2)); t.mul_(2); return y, t",
    "y = m.wide(torch.cat([t, z], 1)); t[:, 0] = 1; return y, t",
    "y = m.a(F.silu(t + 1)); t.mul_(2); return y, t",
    "s = z.mean((2, 3), True); y = m.a(F.silu(m.norm(x) + s)); s.mul_(2); return y, s",
    "h = F.silu(m.norm(x)); return m.a(h), h",
    "h = m.norm(x); return m.a(F.silu(h)), h",
    "h = F.silu(m.norm(x)); return m.a(h) + m.b(h)",
    "y = m.a(x); return y + z, y",
    "y = m.a(x); return m.b(y) + y",
    "y = m.a(x); return m.b(F.silu(m.norm(y))), m.a(F.silu(m.norm(y)))",
    "c = torch.cat([t, t * z], 1); return m.wide(c), c",
    "return m.b(F.silu(m.norm(m.a(x)), inplace=True)).sigmoid_()",
    "y = m.a(x); torch._dynamo.graph_break(); return m.b(F.silu(m.norm(y)))",
    "y = m.a(x); y.register_hook(lambda dy: dy * 2); return m.b(F.silu(m.norm(y))) + y",
    "h = m.norm(x); h.register_hook(lambda dy: dy * 2); return m.a(F.silu(h))",
    "y = m.a(x); y.register_hook(lambda dy: dy * 2); return y + z",
]


@pytest.mark.parametrize("source", slow_after(6, PROGRAMS))
def test_a_program_keeps_its_meaning(source, launches):
    layers = count_of_layers(source)
    check_training(program(source), variable(), variable(), launches=launches, layers=layers)


def test_two_layers_may_join_the_same_sources(launches):
    source = "c = torch.cat([t, t * z], 1); return m.wide(F.silu(F.group_norm(c, 2))) + m.wide(c)"
    check_training(program(source), variable(), variable(), launches=launches, layers=2, ran=(6, 2))


# Batch norm.


@pytest.mark.parametrize("keywords", [{}, {"momentum": None}, slow({"affine": False})], ids=str)
def test_a_batch_norm_updates_its_statistics_once_in_each_step(keywords, launches):
    """Without a momentum the graph breaks, and the norm keeps its own pass."""
    model = batch_normed(**keywords)
    run = compiled(model, convolutions="fused")
    for _ in range(3):
        check_training(model, variable(), launches=launches, layers=2, run=run)
        assert COEFFICIENTS in kernels(launches) or model.norm.momentum is None
    assert model.norm.num_batches_tracked == 3


def test_the_momentum_may_change_from_step_to_step(launches):
    def function(m, x, momentum):
        statistics = m.frozen.running_mean, m.frozen.running_var
        return m.a(F.silu(F.batch_norm(x, *statistics, training=True, momentum=momentum)))

    model = block(function)
    run = compiled(model, convolutions="fused")
    for momentum in 1.0, 0.5, 0.0:
        check_training(model, variable(), momentum, launches=launches, run=run)
        assert COEFFICIENTS in kernels(launches)


def test_a_batch_norm_in_evaluation_mode_needs_no_moments(launches):
    check_training(batch_normed().eval(), variable(), launches=launches, layers=2)
    assert set(kernels(launches)) == {FILTERS, FORWARD, WEIGHT_GRADIENT, COEFFICIENTS, CORRECTIONS}


@pytest.mark.parametrize(
    "source",
    slow_after(
        3,
        [
            "return m.a(F.interpolate(F.silu(m.frozen(x)), scale_factor=2))",
            "return m.a(F.silu(m.frozen(x))) + m.b(F.silu(m.frozen(z * 2)))",
            "h, k = m.frozen(x), m.frozen(z * 2); return m.b(F.silu(k)), m.a(F.silu(h))",
            "h = m.frozen(x); v = m.frozen.running_var * 1; return m.a(F.silu(h)), v",
            "return m.a(F.silu(m.frozen(x))) + m.frozen.running_mean[:, None, None]",
            "h = F.silu(m.frozen(x)); return m.a(h) + m.b(h)",
            "h = m.frozen(x) * 2; return m.a(F.silu(h)) + h",
            "h = m.frozen(x); return m.a(h * h.mean((2, 3), True))",
            "return m.a(F.silu(m.frozen(F.interpolate(t, scale_factor=2))))",
            "return m.a(F.pad(F.silu(m.frozen(x)), (1, 0)))",
            "return m.a(F.instance_norm(x, m.frozen.running_mean, m.frozen.running_var))",
        ],
    ),
)
def test_running_statistics_are_updated_in_eagers_order(source, launches):
    model, layers = program(source).train(), count_of_layers(source)
    check_training(model, variable(), variable(), launches=launches, layers=layers)


@pytest.mark.parametrize("freeze", [False, True])
def test_evaluation_sees_the_statistics_that_training_left(freeze, launches):
    model, x = batch_normed(), sample()
    run = compiled(model, convolutions="fused", freeze=freeze)
    for _ in range(2):
        model.train()
        check_training(model, variable(), launches=launches, layers=2, run=run)
        model.eval()
        with torch.no_grad():
            assert_close(run(x), model(x))


# Extreme values.


def assert_alike(found, eager):
    """The same elements are finite. The order of a sum decides whether any other one is NaN."""
    for name, each in eager.items():
        if each is None:
            assert found[name] is None, name
        else:
            assert torch.equal(found[name].isfinite(), each.isfinite()), name
            assert_within(found[name].nan_to_num(0, 0, 0), each.nan_to_num(0, 0, 0), 2 * BOUND)


SPOILED = {
    "one layer": lambda: block(lambda m, x: m.a(x)),
    "batch norm": batch_normed,
    "group norm": lambda: block(linked),
    "frozen norm": lambda: batch_normed().eval(),
    "strided": lambda: block(lambda m, x: m.a(x), a=convolution(length=4, stride=2)),
    "pointwise": lambda: block(activated, a=convolution(length=1, padding=0)),
    "transposed": lambda: block(lambda m, x: m.a(x), a=nn.ConvTranspose2d(16, 16, 4, 2, 1)),
}


@pytest.mark.parametrize("name", slow_after(2, SPOILED))
@pytest.mark.parametrize("place", ["x", "weight", "dy"])
@pytest.mark.parametrize("spoiler", slow_except([math.nan], [math.nan, math.inf]))
def test_a_nan_or_an_infinity_reaches_what_it_reaches_in_eager_mode(name, place, spoiler, launches):
    def derive(results, leaves):
        (dy,) = upstream(results)
        if place == "dy":
            dy[1, 2, 3, 3] = spoiler
        return torch.autograd.grad(results, leaves, dy, allow_unused=True)

    found = []
    for is_compiled in True, False:
        torch.manual_seed(0)
        model, x = SPOILED[name](), variable(10, 12)
        if place == "x":
            x.data[1, 2, 4, 5] = spoiler
        elif place == "weight":
            model.a.weight.data[1, 2, 0, 0] = spoiler
        run = compiled(model, convolutions="fused") if is_compiled else model
        found.append(trained(model, [x], run=run, derive=derive))
    assert_alike(*found)
    assert not all(each.isfinite().all() for each in found[0].values() if each is not None)
    assert {FILTERS, COEFFICIENTS} & set(kernels(launches))


def test_a_layer_that_goes_step_by_step_updates_its_statistics_once(launches):
    model = batch_normed()
    model.b.weight.data[1, 2, 0, 0] = math.nan
    expected = batch_normed()
    expected.load_state_dict(model.state_dict())
    x = variable()
    found = trained(model, [x], run=compiled(model, convolutions="fused"))
    assert_alike(found, trained(expected, [x]))
    assert found["norm.running_var"].isfinite().all()
    assert kernels(launches).count(COEFFICIENTS) == 1


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_values_beyond_the_coefficients_range(scale, launches):
    norm = randomized(nn.BatchNorm2d(CHANNELS, eps=1e-70))
    model, x = block(activated, norm=norm), (sample() * scale).requires_grad_()
    wide = block(activated, norm=nn.BatchNorm2d(CHANNELS, eps=1e-70)).double()
    wide.load_state_dict(model.state_dict())
    found = trained(model, [x], run=compiled(model, convolutions="fused"))
    true = trained(wide, [x], torch.float64)
    assert_alike(found, {n: t if t is None else t.to(found[n].dtype) for n, t in true.items()})
    assert COEFFICIENTS in kernels(launches) and products(launches) == (0, 0)
