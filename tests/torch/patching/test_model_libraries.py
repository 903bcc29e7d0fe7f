"""`patch` on tiny random models from diffusers and transformers."""

import copy
import importlib
import pickle

import breadth
import diffusers
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch_models import calls

import normkit.torch as nk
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


def llama():
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    config = transformers.LlamaConfig(vocab_size=20, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config), (torch.randint(20, (2, 5)),)


def result(model, inputs):
    y = model(*inputs)[0]
    return [y, *torch.autograd.grad(y.sin().mean(), list(model.parameters()), allow_unused=True)]


@pytest.mark.parametrize(
    ("build", "norm_calls"),
    [(unet, 21), breadth.slow(vae, 18), (wav2vec2, 6), (bit, 4), (llama, 3)],
)
def test_patched_models(build, norm_calls, tmp_path):
    torch.manual_seed(0)
    native, inputs = build()
    model = nk.patch(copy.deepcopy(native.eval()))
    true = result(native, inputs)
    assert_close(result(model, inputs), true, rtol=1e-3, atol=1e-4)
    assert sum(site.calls for site in observe(lambda: model(*inputs))) == norm_calls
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
    norm = nk.patch(model).conv_norm_out
    norm.forward = torch.no_grad()(norm.forward)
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
