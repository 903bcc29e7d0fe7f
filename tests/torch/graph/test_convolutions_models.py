"""Whole models, and drawn blocks, give eager's results through the convolution's kernel."""

import copy
import random
from collections import Counter

import pytest
import torch
from convolved import (
    FORWARD,
    assert_within,
    check,
    count_of_layers,
    kernels,
    needs_wide_vectors,
    program,
    sample,
)
from graphs import compiled, fused

from normkit._ops.convolution_call import ConvolutionCall

slow = pytest.mark.slow


def by_default(model, x, launches):
    """Compares the default options with float64, and returns how often each kernel has run."""
    with torch.no_grad():
        eager, true = model(x), copy.deepcopy(model).double()(x.double())
        found = compiled(model)(x)
    assert found.stride() == eager.stride()
    assert_within(found, true, 2e-5)
    return Counter(kernels(launches))


@needs_wide_vectors
@pytest.mark.parametrize("samples", [1, pytest.param(2, marks=slow)])
def test_the_vae_decoder_takes_the_kernel_by_default(samples, launches, findings):
    """Its attention gives a batch of one a stride from which eager mode takes the layout."""
    from normkit._command.bench.architectures import _vae_decoder

    ran = by_default(_vae_decoder()[0].eval(), torch.randn(samples, 4, 12, 12), launches)
    assert ran[FORWARD] >= 30  # It has 33 that the kernel can run.
    assert "interpolate + conv2d" in fused(findings)


@needs_wide_vectors
@pytest.mark.parametrize("samples", [1, pytest.param(2, marks=slow)])
def test_the_3d_unet_takes_the_kernel_by_default(samples, launches, findings):
    from normkit._command.bench.architectures import _unet_3d

    ran = by_default(_unet_3d()[0].eval(), torch.randn(samples, 1, 32, 32, 32), launches)
    assert ran[FORWARD] >= 8
    assert {"cat + conv3d", "instance_norm + leaky_relu + conv3d"} <= set(fused(findings))


# Drawn blocks. `{a}` is the latest value, and `{b}` is any. All have one shape.

LAYERS = [
    "m.a({a})",
    "m.b(F.silu(m.norm({a})))",
    "m.b(F.silu(m.norm({a}), inplace=True))",
    "m.a({a}) + {b}",
    "m.a({a}).add_({b})",
    "{b}.add_(m.a({a}))",
    "m.a({a}.mul_(2))",
    "m.a({a}) + m.b({b})",
    "m.wide(torch.cat([{a}, {b}], 1))",
    "m.a(F.interpolate({a}, scale_factor=2))[..., ::2, 1::2]",
    "F.conv2d(F.pad({a}, (2, 0, 1, 1)), m.a.weight, m.a.bias)",
    "F.conv2d({a}, m.point, m.a.bias) + {b}",
    "F.conv_transpose2d({a}, m.a.weight, padding=1)",
    "F.linear({a}.movedim(1, -1), m.point.flatten(1)).movedim(-1, 1)",
]
# Each of these costs more kernels.
RARE_LAYERS = [
    "m.frozen(m.a({a})).add_({b}).relu_()",
    "m.a(m.frozen({a}).relu_())",
    "m.a(F.instance_norm({a}) * {b})",
    "m.b(F.elu({a}, inplace=True)) * {b}[:, :, :1, :1]",
    "m.wide(F.silu(F.group_norm(torch.cat([{b}, {a}], 1), 2)))",
    "m.a(F.interpolate(F.silu(m.norm({a})), scale_factor=2))[..., 1::2, ::2]",
    "F.conv2d(F.silu(m.norm({a})), m.depth, padding=1, groups=16).add_({b})",
    "F.conv2d(F.interpolate({a}, scale_factor=2), m.b.weight, stride=2, padding=1)",
    "F.conv_transpose2d(F.silu(m.norm({a})), m.up, m.a.bias, 2)[..., ::2, 1::2]",
    "(F.linear({a}.movedim(1, -1).relu(), m.point.flatten(1)) * {b}.movedim(1, -1)).movedim(-1, 1)",
]
OTHERS = [
    "F.silu(m.norm({a}))",
    "{a}.mul_(2)",
    "{a} + {b}",
    "{a}.flip(3)",
    "{a}[:]",
    "{a}.contiguous()",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "{a}.flatten(2).mT.contiguous().mT.reshape({a}.shape)",
    "F.max_pool2d({a}, 3, 1, 1)",
    "F.pad({a}, (1, 1, 1, 1))[..., 1:-1, 2:]",
    "F.avg_pool2d({a}, 3, 1, 1)",
]
EDITS = ["{b}.neg_()", "{b}[:, 1] = 0.5", "m.a.weight.neg_()", "m.norm.weight.neg_()"]


def drawn_source(draws, layers):
    values, lines = ["z", "t", "x"], []
    for index in range(draws.randint(2, 6)):
        names = {"a": values[-1], "b": draws.choice(values)}
        if draws.random() < 0.2:
            lines.append(draws.choice(EDITS).format(**names))
        templates = layers if index == 0 or draws.random() < 0.6 else OTHERS
        lines.append(f"v{index} = {draws.choice(templates).format(**names)}")
        values.append(f"v{index}")
    returned = [values[-1], *(name for name in values[1:-1] if draws.random() < 0.2)]
    return "; ".join([*lines, f"return {', '.join(returned)}"])


@pytest.mark.parametrize(
    ("seeds", "layers"),
    [
        (range(20), LAYERS),
        pytest.param(range(20, 80), LAYERS + RARE_LAYERS, marks=slow),
        pytest.param(range(80, 600), LAYERS + RARE_LAYERS, marks=pytest.mark.huge),
    ],
    ids=["few", "more", "many"],
)
@pytest.mark.parametrize("gives_up", [False, True], ids=["in the kernel", "step by step"])
def test_drawn_blocks_do_what_they_do_eagerly(seeds, layers, gives_up, launches, monkeypatch):
    if gives_up:  # Each layer is then done again, as it is after a NaN.
        run = ConvolutionCall.run
        monkeypatch.setattr(ConvolutionCall, "run", lambda *given: run(*given) and None)
    for seed in seeds:
        torch.compiler.reset()
        torch.manual_seed(seed)
        draws = random.Random(seed)
        source, samples = drawn_source(draws, layers), draws.choice([1, 2])
        sizes = draws.choice([(9, 11), (9, 11), (5, 1), (1, 1)][: 3 if "instance" in source else 4])
        x, z = (sample(*sizes, samples=samples, channels_last=draws.random() < 0.4) for _ in "xz")
        options = {"freeze": draws.random() < 0.3, "dynamic": draws.random() < 0.2}
        model = program(source)
        try:
            check(model, x, z, launches=launches, layers=count_of_layers(source), **options)
        except Exception as error:
            error.add_note(
                f"seed {seed}: {source}, {x.shape}, {x.stride()}, {z.stride()}, {options}"
            )
            raise
