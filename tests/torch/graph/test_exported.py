"""Exported programs reach the kernels as their models do, through `optimize` and Dynamo."""

import io
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from convolved import Block, assert_within, block, randomized, sample
from graphs import compiled, fused
from torch import nn
from torch.export import Dim, export

import normkit.torch as nk
from normkit._command.bench import architectures, networks
from normkit.torch._graph import aten, report
from normkit.torch._graph.values import tensors_in

slow = pytest.mark.slow
ANY = Dim.DYNAMIC


def resnet():
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1]}
    model = transformers.ResNetModel(transformers.ResNetConfig(layer_type="basic", **sizes))
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            randomized(norm)
    return Block(lambda m, x: m.net(x).to_tuple(), net=model)


def vae_decoder():
    return architectures.Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (32, 32), layers_per_block=0)


def hifi_gan():
    upsampling = {"upsample_rates": [2], "upsample_kernel_sizes": [4]}
    blocks = {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1, 3]]}
    config = transformers.SpeechT5HifiGanConfig(
        model_in_dim=8, upsample_initial_channel=32, **upsampling, **blocks
    )
    model = transformers.SpeechT5HifiGan(config)
    model.apply_weight_norm()
    return model


def text_model(model, config):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
    net = model(config(num_hidden_layers=1, num_attention_heads=2, use_cache=False, **sizes))
    return Block(lambda m, x: m.net((9 * x).abs().long().clamp(max=49))[0], net=net)


# Each model has two shapes of input. The axes where they differ are dynamic.
MODELS = {
    "resnet": (resnet, (2, 3, 32, 32), (17, 3, 45, 70)),
    "vae decoder": (vae_decoder, (2, 4, 6, 8), (3, 4, 19, 14)),
    "3-D U-Net": (lambda: networks.UNet(3, (16, 32)), (2, 1, 8, 8, 8), (3, 1, 8, 12, 20)),
    "hifi-gan": (hifi_gan, (2, 20, 8), (3, 77, 8)),
    "bert": (lambda: text_model(transformers.BertModel, transformers.BertConfig), (2, 9), (3, 40)),
    "llama's hand-written norm": (
        lambda: text_model(transformers.LlamaModel, transformers.LlamaConfig),
        (2, 9),
        (3, 40),
    ),
}


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def check(run, model, x, launches):
    """Compares the results with eager's, and returns the findings that the call has added."""
    with torch.no_grad(), report.findings() as found:
        true = tensors_in(model(x.clone()))
        launches.clear()
        results = tensors_in(run(x.clone()))
    assert launches
    for ours, eager in zip(results, true, strict=True):
        assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
        assert_within(ours, eager, 2e-5)
    return Counter((finding.name, finding.problem) for finding in found)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "way", ["dynamic", pytest.param("static", marks=slow), pytest.param("dynamo", marks=slow)]
)
def test_a_loaded_program_is_fused_as_its_model_is(name, way, launches):
    build, first, second = MODELS[name]
    model, x, options = build().eval(), torch.randn(first), {"convolutions": "fused"}
    options["freeze"] = way == "dynamic"
    axes = [axis for axis in range(x.ndim) if way == "dynamic" and first[axis] != second[axis]]
    sizes = torch.export.ShapesCollection()
    sizes[x] = dict.fromkeys(axes, ANY)
    program = reloaded(export(model, (x,), dynamic_shapes=sizes))
    optimize = (
        (lambda p, **given: compiled(p.module(), **given)) if way == "dynamo" else nk.optimize
    )
    served = optimize(program, **options)
    found = check(served, model, x, launches)
    assert found == check(compiled(model, **options), model, x, launches)
    if axes:
        assert not check(served, model, torch.randn(second), launches)  # The one graph serves.


@pytest.mark.parametrize(
    "name", [n if n == "resnet" else pytest.param(n, marks=slow) for n in MODELS]
)
def test_a_decomposed_program_gives_its_models_results(name, launches):
    build, shape, _ = MODELS[name]
    model, x = build().eval(), torch.randn(shape)
    program = export(model, (x,)).run_decompositions()
    assert check(nk.optimize(program, convolutions="fused"), model, x, launches)


def test_the_common_core_operators_are_fused(launches):
    def function(m, x):
        y = m.frozen(m.b(F.pad(F.relu(m.norm(m.a(x))), (1, 1)))).relu()
        y = F.max_pool2d(F.conv_transpose2d(y, m.a.weight, None, 2, 1, 1), 2).flatten(2).mT
        return m.after(m.linear(F.layer_norm(y, (16,)).double().float())[:, 0])

    after = randomized(nn.BatchNorm1d(16))
    model, x = block(function, linear=nn.Linear(16, 16), after=after).eval(), sample()
    options = {"convolutions": "fused", "freeze": True}
    program = export(model, (x,), dynamic_shapes=[({0: ANY},)])
    found = check(nk.optimize(program.run_decompositions(), **options), model, x, launches)
    assert found == check(nk.optimize(program, **options), model, x, launches)


def test_a_decomposed_norm_that_is_left_is_logged(caplog):
    x = sample()
    program = export(nn.InstanceNorm2d(16), (x,)).run_decompositions()
    torch.testing.assert_close(nk.optimize(program)(x), F.instance_norm(x))
    assert "without run_decompositions()" in caplog.text


def in_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.norm(x)


@pytest.mark.parametrize("by_dynamo", [False, True])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda m, x: F.local_response_norm(x, 3), "local_response_norm"),
        (lambda m, x: torch.cond(x.sum() > 0, m.norm, torch.cos, (x,)), "group_norm"),
        (in_autocast, "group_norm"),
    ],
)
def test_a_norm_that_export_hides_is_fused_or_logged(function, name, by_dynamo, findings):
    program = export(model := block(function), (x := sample(),))
    with torch.no_grad():
        served = compiled(program.module()) if by_dynamo else nk.optimize(program)
        torch.testing.assert_close(served(x), model(x))
    assert [finding.name for finding in findings] == [name]


def test_autocast_keeps_its_rules_for_decomposed_operators():
    model, x = block(lambda m, x: m.norm(m.a(x))), sample()
    program = export(model, (x,)).run_decompositions()
    with torch.autocast("cpu"), torch.no_grad():
        torch.testing.assert_close(nk.optimize(program, freeze=True)(x), program.module()(x))


def test_dynamo_reads_an_exported_module(launches, findings):
    model, x = block(lambda m, x: F.silu(m.norm(x).float()) * torch.tensor(2.0)), sample()
    check(compiled(export(model, (x,)).module()), model, x, launches)
    assert fused(findings) == ["group_norm + silu + mul"]


def test_each_row_names_an_operator():
    for name in *aten._ROWS, *aten._CORE_ROWS:
        packet, _, overload = name.partition(".")
        assert (overload or "default") in getattr(torch.ops.aten, packet).overloads(), name


SPELLINGS = [
    "torch.add(x, 2, alpha=3), torch.sub(x, y, alpha=2), 1 - x, torch.rsub(x, 1, alpha=2), 2 / x",
    "aten.add.Scalar(x, 2, 3), aten.sub.Scalar(x, 2, 3), aten.mul.Scalar(x, 2), 2**x, x**3",
    "x.clone().add_(y, alpha=2).mul_(2).sub_(1).div_(3).pow_(2).clamp_(max=1).neg_().abs_()",
    "torch.where((x > 0) & ~(y < 0) | (x == y), x, 0.5), x.masked_fill(y >= 0, 1), x.clamp_min(0)",
    "torch.addcmul(x, x, y, value=2), x.maximum(y), F.gelu(x, approximate='tanh'), F.softplus(x)",
    "F.elu(x, 0.5), F.elu(x * 1, 0.5, True), F.elu_(x * 1, 1.0, 2.0), aten.elu(x, 1.0, 2.0)",
    "F.silu(x * 1, True), F.hardswish(x * 1, True), F.relu6(x * 1, True), F.leaky_relu(x, 0.3)",
    "x.sum(), x.sum((1, 2), True), x.mean(1), x.var(1, False), x.var(1, correction=0), x.std(2)",
    "x.norm(2, 1), F.normalize(x), F.rms_norm(x, (11,)), x.renorm(2, 0, 1), F.dropout(x, 1, False)",
    "x.to(torch.float64), x.to('cpu', torch.half), x.to(x.device), x.type_as(y.double())",
    "x.to(torch.half, memory_format=torch.channels_last), x.to(torch.float32, copy=True)",
    "x.mT.contiguous(), x.contiguous(memory_format=torch.channels_last), x.movedim(1, -1)",
    "x.flatten(2), x.unflatten(1, (4, 4)), x.transpose(1, 2), x[:, :1].expand_as(y), x.view(2, -1)",
    "F.interpolate(x, (5, 30)), F.interpolate(x, scale_factor=1.5, mode='nearest-exact')",
    "F.interpolate(x, (5, 7), mode='bilinear', align_corners=True), F.pixel_shuffle(x, 2)",
    "F.interpolate(x, scale_factor=2, mode='bicubic'), F.interpolate(x[0], 5, mode='linear')",
    "F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, True, False), F.adaptive_avg_pool2d(x, 1)",
    "F.pad(x, (1, 2), value=3), F.pad(x, (1, 1, 1, 1), 'reflect'), torch.cat([x, y], 1)",
    "F.conv2d(x, y[:, :, :3, :3], padding='same'), F.conv_transpose2d(x, y.movedim(0, 1), None, 2)",
    "*F.max_pool2d(x, 2, return_indices=True), *torch.native_layer_norm(-x, [11], None, None, 1)",
    "(a := x[0, 0]).addmm(a[:, :9].T, a), a[:, 0].addmm(a, (b := -a).permute(1, 0)), a @ b.T",
]


@pytest.mark.parametrize("decomposes", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("source", SPELLINGS)
def test_a_respelled_graph_gives_the_same_bits(source, decomposes):
    names = {"torch": torch, "F": F, "aten": torch.ops.aten}
    inputs = sample(), sample()
    program = export(Block(eval(f"lambda m, x, y: ({source},)", names)), inputs)
    module = (program.run_decompositions() if decomposes else program).module()
    true, before = module(*inputs), module.code
    for node in module.graph.nodes:
        node.meta["example_value"] = node.meta.get("val")
    aten.respell(module.graph)
    module.recompile()
    assert module.code != before
    torch.testing.assert_close(module(*inputs), true, rtol=0, atol=0, check_stride=True)
