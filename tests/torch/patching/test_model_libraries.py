"""`patch` on tiny random models from diffusers and transformers."""

import copy
import importlib
import linecache
import pickle

import breadth
import diffusers
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch_models import calls

import normkit.torch as nk
from normkit.torch._patching import call_sites
from normkit.torch._tools.observing import observe


def unet(**options):
    blocks = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    model = diffusers.UNet2DModel(
        down_block_types=blocks[0],
        up_block_types=blocks[1],
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        **options,
    )
    return model, (torch.randn(2, 3, 8, 8), torch.tensor([3, 500]))


def vae():
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4), (
        torch.randn(2, 3, 8, 8),
    )


def wav2vec2():
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    convolutions = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
    config = transformers.Wav2Vec2Config(**sizes, **convolutions, num_conv_pos_embeddings=4)
    return transformers.Wav2Vec2Model(config), (torch.randn(2, 200),)


def bit():
    config = transformers.BitConfig(embedding_size=8, hidden_sizes=[32], depths=[1], num_groups=2)
    return transformers.BitModel(config), (torch.randn(2, 3, 16, 16),)


def mobilenet():
    config = transformers.MobileNetV2Config(depth_multiplier=0.1, finegrained_output=False)
    model = transformers.MobileNetV2Model(config)
    return model.conv_stem, (torch.randn(2, 3, 8, 8),)


def llama():
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config), (torch.randint(20, (2, 5)),)


def scale_shift():
    return unet(resnet_time_scale_shift="scale_shift")


def result(model, inputs):
    y = model(*inputs)[0]
    return [y, *torch.autograd.grad(y.sin().mean(), list(model.parameters()), allow_unused=True)]


# With the numbers of norm calls that are fused and that are not.
@pytest.mark.parametrize(
    ("build", "fused", "alone"),
    [
        (unet, 17, 4),
        breadth.slow(scale_shift, 9, 11),
        breadth.slow(vae, 16, 2),
        (wav2vec2, 1, 5),
        (bit, 4, 0),
        (llama, 0, 3),
    ],
)
def test_patched_models(build, fused, alone, tmp_path):
    torch.manual_seed(0)
    native, inputs = build()
    model = nk.patch(copy.deepcopy(native.eval()))
    true = result(native, inputs)
    assert_close(result(model, inputs), true, rtol=1e-3, atol=1e-4)
    counts = [0, 0]
    for site in observe(lambda: model(*inputs)):
        counts[not getattr(site.op, "activation", None)] += site.calls
    assert counts == [fused, alone]
    if build is not wav2vec2:  # PyTorch pickles no parametrized module.
        assert calls(pickle.loads(pickle.dumps(model)), *inputs) == calls(model, *inputs)
    model.save_pretrained(tmp_path)
    assert_close(type(native).from_pretrained(tmp_path)(*inputs)[0], true[0])
    assert [type(m).__name__ for m in model.modules()] == [
        type(m).__name__ for m in native.modules()
    ]
    assert calls(nk.unpatch(model), *inputs) == []


@pytest.mark.parametrize("build", breadth.slow_after(1, [bit, unet, llama]))
def test_patched_models_compile_whole_and_export(build):
    torch.compiler.reset()
    model, inputs = build()
    true = model.eval()(*inputs)[0]
    compiled = torch.compile(nk.patch(model), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs)[0], true, rtol=1e-3, atol=1e-4)
    assert "ops.normkit" not in torch.export.export(model, inputs).graph_module.code


def test_a_hook_on_a_shared_activation_sees_every_call():
    model, inputs = unet()
    seen = []
    model.down_blocks[0].resnets[0].nonlinearity.register_forward_hook(lambda *a: seen.append(a[1]))
    model(*inputs)
    nk.patch(model)(*inputs)
    assert len(seen) == 6
    assert_close(seen[3:], seen[:3], rtol=1e-4, atol=1e-4)


def test_an_optional_activation_is_fused_while_it_is_there():
    native, (x,) = mobilenet()
    model = nk.patch(copy.deepcopy(native))

    def fused_calls():
        assert_close(model(x), native(x), rtol=1e-4, atol=1e-4)
        return sum(site.calls for site in observe(lambda: model(x)) if site.op.activation)

    assert fused_calls() == 2
    model.first_conv.activation = native.first_conv.activation = None
    assert fused_calls() == 1
    model.conv_3x3.normalization = native.conv_3x3.normalization = None
    assert fused_calls() == 0


@pytest.mark.parametrize("replacement", [None, torch.nn.Tanh()], ids=str)
def test_a_hook_on_the_norm_may_replace_the_activation(replacement):
    def result_of(layer):
        layer.normalization.register_forward_hook(
            lambda *_: setattr(layer, "activation", replacement)
        )
        return layer(x)

    stem, (x,) = mobilenet()
    patched = nk.patch(copy.deepcopy(stem.first_conv))
    assert_close(result_of(patched), result_of(stem.first_conv), rtol=1e-4, atol=1e-4)


def test_source_that_changed_since_the_import_is_left_alone(monkeypatch):
    forward = diffusers.models.resnet.ResnetBlock2D.forward
    assert call_sites.fused(forward, ["norm1"], diffusers.models.resnet.ResnetBlock2D)
    lines = linecache.getlines(forward.__code__.co_filename)
    edited = [
        line.replace("self.conv1(hidden_states)", "self.conv1(input_tensor)") for line in lines
    ]
    monkeypatch.setattr(linecache, "getlines", lambda *_: edited)
    assert call_sites.fused(forward, ["norm1"], diffusers.models.resnet.ResnetBlock2D) is None


def hand_written(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("llama", "LlamaRMSNorm"),
        ("gemma", "GemmaRMSNorm"),
        ("olmo2", "Olmo2RMSNorm"),
        ("t5", "T5LayerNorm"),
    ],
)
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_rms_norms_keep_their_rounding_and_dtype(model, name, weight_dtype, launches):
    torch.manual_seed(0)
    norm = hand_written(model, name)(64, 1e-3)
    torch.nn.init.normal_(norm.weight)
    x = torch.randn(50, 8, 64).bfloat16().transpose(0, 1)
    true = norm.to(weight_dtype)(x)
    found = nk.patch(norm)(x)
    assert (found.dtype, found.stride(), len(launches)) == (true.dtype, true.stride(), 1)
    # Rounding at another point would change about a quarter of the values.
    assert (~torch.isclose(found, true, rtol=1e-6, atol=0)).float().mean() < 1e-3


def test_lookalikes_are_not_taken_for_rms_norms(launches):
    x = torch.randn(2, 3, 8)
    gated = hand_written("qwen3_next", "Qwen3NextRMSNormGated")(8)
    for norm, inputs in (hand_written("cohere", "CohereLayerNorm")(8), [x]), (gated, [x, x]):
        assert torch.equal(norm(*inputs), nk.patch(norm)(*inputs))
    assert not launches


def test_patch_imports_no_model_library(python):
    code = "import sys, torch, normkit.torch as nk; nk.patch(torch.nn.GroupNorm(1, 1))"
    assert python(code + "; print({'transformers', 'diffusers'} & set(sys.modules))") == "set()"


def test_a_forward_that_was_captured_while_patched_survives_unpatch():
    model, inputs = unet()
    true = model(*inputs)[0]
    nk.patch(model).forward = torch.no_grad()(model.forward)
    assert_close(nk.unpatch(model)(*inputs)[0], true)


def test_convolutions_see_the_formats_that_they_saw_before():
    """At batch 1, attention leaves strides that only look channels-last."""
    model, (x,) = vae()
    formats = []
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_hook(lambda *call: formats.append(call[2].is_contiguous()))
    model(x[:1])
    before = formats.copy()
    nk.patch(model)(x[:1])
    assert before and formats == before * 2
