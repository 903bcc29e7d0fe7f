"""No program can tell a layer in the convolution's kernel from the steps that it stands for."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from convolved import (
    CHANNELS,
    FILTERS,
    FORWARD,
    assert_within,
    block,
    check,
    convolution,
    count_of_layers,
    kernels,
    linked,
    needs_wide_vectors,
    program,
    randomized,
    sample,
)
from graphs import compiled, fused
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

from normkit._cpu import compiler

slow = pytest.mark.slow


# Changes in place, aliases, and values that are read twice.

CHANGES = [
    "t.mul_(2); return m.a(t)",
    "x.mul_(2); return m.a(x)",
    "t.mul_(2); return m.a(t), t",
    "t.mul_(2); return m.a(t) + t",
    "t.mul_(2); p = F.pad(t, (1, 1)); return m.a(p), p",
    "t.mul_(2); u = F.interpolate(t, scale_factor=2); return m.a(u) + u",
    "t.mul_(2); u = F.interpolate(t, scale_factor=2); return m.a(u), m.b(u)",
    "v = t[:1]; t.mul_(2); return m.a(t), v",
    "y = m.a(x); z += y; return z",
    "y = m.a(x); x += y; return x",
    "t += m.a(t); return t",
    "y = m.a(x); x.mul_(2); return y + z",
    "y = m.a(x); z.mul_(2); return y + z",
    "y = m.a(x); m.a.weight.mul_(2); return y + z, m.a(x)",
    "y = m.a(x); y[:, 0] = 1; return y + z",
    "y = m.a(x); v = y[0]; y += z; return y, v",
    "h = F.silu(m.norm(x)); x.mul_(2); return m.a(h)",
    "h = m.norm(x); m.norm.bias.add_(1); return m.a(F.silu(h))",
    "h = F.silu(m.norm(x)); h[0] = 1; return m.a(h)",
    "c = torch.cat([x, z], 1); z.mul_(2); return m.wide(c)",
    "c = torch.cat([x, z], 1); c[:, 0] = 1; return m.wide(c)",
    "p = F.pad(x, (1, 1)); p[..., 0] = 1; return m.a(p)",
    "u = F.interpolate(x, scale_factor=2); x.neg_(); return m.a(u)",
    "y = m.a(x); y[:, :2].mul_(9); return m.b(F.silu(m.norm(y)))",
    "y = m.a(x); v = y.detach(); v.mul_(9); return m.b(F.silu(m.norm(y)))",
    "y = m.a(x); h = m.norm(y); y.mul_(2); return m.b(F.silu(h)), y",
    "y = m.a(x); h = m.frozen(y); m.frozen.running_mean.add_(1); return (h + z).relu()",
]
SECOND_READERS = [
    "h = F.silu(m.norm(x)); return m.a(h), h",
    "h = m.norm(x); return m.a(F.silu(h)), h",
    "h = F.silu(m.norm(x)); return m.a(h) + m.b(h)",
    "y = m.a(x); return y + z, y",
    "y = m.a(x); return y + y",
    "y = m.a(x); return m.b(y) + y",
    "y = m.a(x); return m.b(F.silu(m.norm(y))), m.a(F.silu(m.norm(y))), y",
    "c = torch.cat([x, z], 1); return m.wide(c), c",
    "y = m.a(x); return y, y, y[0], y.view(-1)",
    "y = m.a(m.a(x)); return y.view(2, -1) * y.size(1)",
    "return m.a(x) + F.conv2d(z, m.a.weight, m.b.bias, padding=1)",
    "return checkpoint(lambda h: m.b(F.silu(m.norm(h))), m.a(x), use_reentrant=False)",
    "y = m.a(x); torch._dynamo.graph_break(); return m.b(F.silu(m.norm(y)))",
]


@pytest.mark.parametrize("source", CHANGES + SECOND_READERS)
@pytest.mark.parametrize("freeze", [False, pytest.param(True, marks=slow)])
def test_a_program_keeps_its_meaning(source, freeze, launches):
    layers = count_of_layers(source)
    check(program(source), sample(), sample(), launches=launches, layers=layers, freeze=freeze)


@pytest.mark.parametrize(
    "source",
    [
        "h = F.silu(m.norm(x)); return m.a(h) + h",
        "u = F.interpolate(F.silu(m.norm(x)), scale_factor=2); return m.a(u), u",
    ],
)
def test_a_norm_that_must_run_anyway_does_not_run_twice(source, launches, findings):
    check(program(source), sample(), sample(), launches=launches)
    assert sum("group_norm" in name for name in fused(findings)) == 1


def test_a_shortcut_that_is_added_to_in_place_keeps_its_link(launches):
    model = program("y = m.a(x); y += m.b(F.silu(m.norm(y))); return y.relu_()")
    check(model, sample(), sample(), launches=launches, layers=2)
    assert kernels(launches) == [FILTERS, FORWARD] * 2


def test_one_tensor_may_be_given_twice(launches):
    model, x = program("y = m.a(x); z.mul_(2); return y + x"), sample()
    with torch.no_grad():
        found = compiled(model, convolutions="fused")(*[x.clone()] * 2)
        assert_within(found, model.double()(*[x.double()] * 2))
    assert FORWARD in kernels(launches)


def test_hooks_see_and_change_what_they_do_in_eager_mode(launches):
    model, seen = block(linked), []
    model.a.register_forward_hook(lambda module, inputs, y: y + y)
    model.b.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    check(model, sample(), launches=launches, layers=2)
    true, eager, ours = seen
    assert ours.stride() == eager.stride()
    assert_within(ours, true)


# Shapes and strides.

INPUTS = {
    "sliced": lambda: sample(9, 22)[..., ::2],
    "cropped": lambda: sample(12, 12, channels_last=True)[:, :, 1:-1, 2:],
    "some channels": lambda: sample(channels=2 * CHANNELS, channels_last=True)[:, CHANNELS:],
    "expanded": lambda: sample(samples=1).expand(3, -1, -1, -1),
    "one channel expanded": lambda: sample(channels=1).expand(-1, CHANNELS, -1, -1),
    "transposed": lambda: sample().mT,
    "one sample": lambda: sample(samples=1, channels_last=True),
    "one row": lambda: sample(1, 7),
    "one column": lambda: sample(7, 1, channels_last=True),
    "one pixel": lambda: sample(1, 1),
    "one pixel, channels-last": lambda: sample(1, 1).to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_may_have_any_strides(name, launches):
    check(block(linked), INPUTS[name](), launches=launches, layers=2)


def test_a_column_of_one_channel_may_be_channels_last(launches):
    """Its strides fall as a planar tensor's do, and a fake upsampling takes it for one."""
    model = nn.Sequential(nn.Upsample(scale_factor=2), convolution(channels=1))
    check(model, sample(3, 1, channels=1).as_strided((2, 1, 3, 1), (3, 1, 1, 1)), launches=launches)


def test_channels_last_weights_make_the_result_channels_last(launches):
    model = block(linked).to(memory_format=torch.channels_last)
    y = check(model, sample(), launches=launches, layers=2)
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(CHANNELS, CHANNELS, 7), (0, CHANNELS, 9, 11)])
def test_an_input_without_a_batch_or_without_samples_stays_pytorchs(shape, launches):
    check(block(lambda m, x: m.b(F.silu(m.a(x)))), torch.randn(shape), launches=launches, layers=0)


def operand_shapes():
    full = 2, CHANNELS, 9, 11
    quick = [(2, CHANNELS, 1, 1), (1, CHANNELS, 9, 11), (2, 1, 9, 11), (11,), ()]
    every = [*itertools.product(*[(1, size) for size in full]), (CHANNELS, 1, 1), (9, 1)]
    larger = [(3, *full)]
    return quick + [pytest.param(each, marks=slow) for each in every + larger if each not in quick]


@pytest.mark.parametrize("shape", operand_shapes(), ids=str)
def test_an_operand_may_have_any_shape(shape, launches):
    model = block(lambda m, x, z: m.a(x * z if z.ndim < 5 else x) + z)
    check(model, sample(), torch.randn(shape), launches=launches)


@slow
@pytest.mark.parametrize(
    "source",
    [
        "return m.a(x[:, :, :1, :1]) + z",
        "return m.a(x[:1] * z)",
        "return m.a(x.masked_fill(z[:, :1] > 0, 0)) * (z[:, :1] > 0)",
        "return torch.where(z > 0, m.a(x), x)",
        "return (m.a(x) > 0.25).float()",
        "return m.a(x * torch.arange(11))",
        "return m.a(F.interpolate(x * z[:, :1], scale_factor=2))",
        "return m.wide(torch.cat([x, z], 1) * z[:, :1])",
        "return z.mT.contiguous().mT + m.a(x)",
    ],
)
def test_operands_of_other_kinds(source, launches):
    check(program(source), sample(), sample(), launches=launches)


@pytest.mark.parametrize("shape", [(2, 5, 9, 11), (2, CHANNELS, 2, 11), (CHANNELS, 11)])
def test_a_wrong_shape_raises_what_it_does_without_the_back_end(shape):
    model = block(lambda m, x: m.a(x) + m.norm.bias[:, None, None].mean(), a=convolution(padding=0))
    messages = []
    for backend, options in ("eager", None), ("normkit", {"convolutions": "fused"}):
        torch.compiler.reset()
        run = torch.compile(model, backend=backend, options=options, dynamic=True)
        with torch.no_grad():
            run(sample())
            with pytest.raises(RuntimeError) as caught:
                run(torch.randn(shape))
        messages.append(str(caught.value).splitlines()[0])
    assert messages[0] == messages[1]


def test_new_sizes_compile_no_kernel_and_no_graph(launches, findings, monkeypatch):
    model = block(linked)
    run = compiled(model, dynamic=True, convolutions="fused")
    # A small image takes smaller tiles, which are another kernel.
    for sizes in (3, 4), (40, 37):
        check(model, sample(*sizes), launches=launches, layers=2, run=run)
    monkeypatch.setattr(compiler, "optimized", None)
    variants = set()
    for samples, *sizes in (2, 3, 4), (2, 40, 37), (3, 17, 50), (5, 2, 2), (2, 64, 64), (4, 31, 7):
        check(model, sample(*sizes, samples=samples), launches=launches, layers=2, run=run)
        variants |= {repr(program.run.constants) for program in launches}
    assert len(variants) <= 6  # Each of two tilings has the weights' transform and two layers.
    assert fused(findings) == ["conv2d", "group_norm + silu + conv2d"]


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_dynamic_result_may_shrink_to_one_pixel(channels_last, launches):
    model = block(linked, a=convolution(padding=0))
    run = compiled(model, dynamic=True, convolutions="fused")
    for sizes in (9, 11), (3, 11), (3, 3), (9, 3):
        x = sample(*sizes, channels_last=channels_last)
        check(model, x, launches=launches, layers=2, run=run)


def test_a_question_about_dynamic_sizes_keeps_no_step_out(launches, findings):
    model = program("y = m.a(F.silu(m.norm(x))) + z; return y.view(y.size(0), y.size(2), -1)")
    check(model, sample(), sample(), launches=launches, dynamic=True)
    assert fused(findings) == ["group_norm + silu + conv2d + add"]


@needs_wide_vectors
def test_by_default_each_size_decides_for_itself(launches):
    wide = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(2)]
    model = block(linked, a=wide[0], b=wide[1], norm=nn.GroupNorm(4, 64))
    run = compiled(model, dynamic=True)
    for size, is_direct in (48, False), (2, True), (40, False):
        check(model, sample(size, size, channels=64), launches=launches, layers=2, run=run)
        assert launches[-1].run.constants["is_direct"] == is_direct


def test_a_number_may_change_from_call_to_call(launches):
    model = block(lambda m, x, slope, scale: m.a(F.leaky_relu(x, slope)) * scale)
    run = compiled(model, convolutions="fused")
    for numbers in (0.1, 2.0), (0.2, 3.0), (0.3, -4.0):
        check(model, sample(), *numbers, launches=launches, run=run)


# Values that are not finite.

SPOILED = {
    "one layer": lambda m, x: m.a(x),
    "two layers": lambda m, x: m.b(m.a(x)),
    "linked": linked,
    "padded": lambda m, x: m.a(F.pad(x, (1, 1, 2, 1))),
    "residual": lambda m, x: F.relu(m.frozen(m.a(x)) + x),
    "joined": lambda m, x: m.wide(torch.cat([F.interpolate(x, scale_factor=2)] * 2, 1)),
}


@pytest.mark.parametrize("name", SPOILED)
@pytest.mark.parametrize("size", [12, pytest.param(48, marks=slow)])
def test_a_nan_or_an_infinity_reaches_what_it_reaches_in_eager_mode(name, size, launches):
    model = block(SPOILED[name], wide=weight_norm(convolution(channels=2 * CHANNELS)))
    run, x = compiled(model, convolutions="fused"), sample(size, size)
    weights = [each.data for each in model.parameters() if each.shape[2:] == (3, 3)]
    for tensor, spoiler in itertools.product([x, *weights], [math.nan, math.inf, -math.inf]):
        tensor[1, 2, 0, 0], before = spoiler, tensor[1, 2, 0, 0].item()
        with torch.no_grad():
            found, eager = run(x), model(x)
        assert_close(found, eager, equal_nan=True, check_stride=True)
        tensor[1, 2, 0, 0] = before
    check(model, x, launches=launches, layers=2 if name in ("two layers", "linked") else 1, run=run)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "zeros"])
def test_a_flat_image_does_not_turn_into_noise_through_instance_norms(mode, launches):
    """Each norm would magnify the ripple of a transform three hundred times."""
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    for _ in range(5):
        norm = randomized(torch.nn.InstanceNorm2d(CHANNELS, affine=True))
        model.extend([convolution(padding_mode=mode), norm, torch.nn.ReLU()])
    x = torch.full((1, CHANNELS, 62, 62), 0.5)
    with torch.no_grad():
        found = compiled(model, convolutions="fused")(x)
        assert_within(found, model.double()(x.double()), bound=1e-4)
    assert kernels(launches).count(FORWARD) == 5


def test_values_that_would_overflow_only_in_a_transform_stay_finite(launches):
    model, x = convolution(), sample() * 3e37
    with torch.no_grad():
        assert_within(compiled(model, convolutions="fused")(x), model.double()(x.double()))
    assert FORWARD in kernels(launches)
