"""Builds the models of `normkit bench --models`, each with an input. Four are downloaded."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d
from diffusers.models.autoencoders.vae import Decoder
from torch import Tensor, nn
from transformers.models.dac.modeling_dac import DacDecoder

from normkit._command.bench import networks

Built = tuple[nn.Module, tuple[Tensor, ...]]
ONE_SAMPLE = "inference at batch 1"
_SERVED = "inference", ONE_SAMPLE, "training"


class Model(NamedTuple):
    name: str
    build: Callable[[], Built]
    is_pretrained: bool = False  # Otherwise the weights are seeded and random.
    modes: tuple[str, ...] = ("inference", "training")
    block: str | None = None  # Activation checkpointing wraps the modules of this class.
    has_16_bits_on_cpu: bool = True  # PyTorch's own LRN has no 16-bit CPU kernel.


def _wav2vec2() -> Built:
    # Dropout and masking would make every training step a different function.
    kinds = "attention", "hidden", "activation", "feat_proj", "final"
    no_dropout: dict[str, Any] = {f"{kind}_dropout": 0.0 for kind in kinds}
    model = transformers.Wav2Vec2ForCTC.from_pretrained(
        "facebook/wav2vec2-base-960h", layerdrop=0.0, mask_time_prob=0.0, **no_dropout
    )
    return model, (torch.randn(1, 160_000),)


def _ddpm() -> Built:
    model = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    return model, (torch.randn(16, 3, 32, 32), torch.randint(1000, (16,)))


def _smollm() -> Built:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, use_cache=False
    )
    return model, (torch.randint(40_000, (1, 256)),)


def _minilm() -> Built:
    # Dropout would make every training step a different function.
    model = transformers.AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2",
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return model, (torch.randint(30_000, (8, 128)),)


def _vae_decoder() -> Built:
    decoder = Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)
    return decoder, (torch.randn(1, 4, 32, 32),)


def _movq_decoder() -> Built:
    """Builds a decoder whose norms take their scale and shift from the latent, its second input."""
    blocks = "AttnUpDecoderBlock2D", *["UpDecoderBlock2D"] * 3
    decoder = Decoder(4, 3, blocks, (128, 256, 256, 512), layers_per_block=2, norm_type="spatial")
    return decoder, (torch.randn(1, 4, 16, 16), torch.randn(1, 4, 16, 16))


def _hifi_gan() -> Built:
    model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())
    model.apply_weight_norm()
    return model, (torch.randn(4, 32, 80),)


def _dac_decoder() -> Built:
    return DacDecoder(transformers.DacConfig()), (torch.randn(1, 1024, 24),)


def _bit() -> Built:
    config = transformers.BitConfig()
    return transformers.BitForImageClassification(config), (torch.randn(8, 3, 224, 224),)


def _alexnet() -> Built:
    return networks.alexnet(), (torch.randn(16, 3, 227, 227),)


def _calibrated(model: nn.Module) -> Built:
    """Gives the batch norms the statistics of a batch of images, and returns that batch too.

    With their initial statistics, the activations would vanish or grow from layer to layer.
    """
    images = torch.randn(8, 3, 224, 224)
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)}
    for norm in momenta:
        norm.reset_parameters()  # EfficientNet's weights start near zero.
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
    return model, (images,)


def _resnet_18(groups: int | None = None) -> Built:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512]
    )
    model = transformers.ResNetModel(config)
    for name, module in list(model.named_modules()):
        if groups and isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, nn.GroupNorm(groups, module.num_features))
    return _calibrated(model)


def _resnet_50() -> Built:
    return _calibrated(transformers.ResNetModel(transformers.ResNetConfig()))


def _mobilenet() -> Built:
    config = transformers.MobileNetV2Config(tf_padding=False)
    return _calibrated(transformers.MobileNetV2Model(config))


def _efficientnet_b0() -> Built:
    # Dropout would make every training step a different function.
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, drop_connect_rate=0.0
    )
    return _calibrated(transformers.EfficientNetModel(config))


def _convnext() -> Built:
    return transformers.ConvNextModel(transformers.ConvNextConfig()), (torch.randn(4, 3, 224, 224),)


def _convnext_v2() -> Built:
    model = transformers.ConvNextV2Model(transformers.ConvNextV2Config())
    for name, parameter in model.named_parameters():
        # These parameters start at zero, which would hide the norm from the check.
        if ".grn." in name:
            nn.init.normal_(parameter, std=0.5)
    return model, (torch.randn(4, 3, 224, 224),)


def _styletts2_block() -> Built:
    return networks.StyleTtsBlock(), (torch.randn(1, 128, 24000), torch.randn(1, 128))


def _unet_2d() -> Built:
    return networks.UNet(2, (32, 64, 128, 256, 512)), (torch.randn(1, 1, 256, 256),)


def _unet_3d() -> Built:
    return networks.UNet(3, (16, 32, 64, 128)), (torch.randn(1, 1, 64, 64, 64),)


def _wan_decoder() -> Built:
    decoder = WanDecoder3d(96, 16, temperal_upsample=[True, True, False])
    return decoder, (torch.randn(1, 16, 1, 12, 12),)


def _dit() -> Built:
    model: Any = diffusers.DiTTransformer2DModel(
        num_attention_heads=12, attention_head_dim=64, num_layers=12
    )
    # Dropout would make every training step a different function.
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0.0
    return model, (torch.randn(2, 4, 32, 32), torch.randint(1000, (2,)), torch.randint(1000, (2,)))


def _flux() -> Built:
    """Builds Flux at a quarter of its width, with 6 of its 57 blocks.

    The input has 1024 patches and 64 words.
    """
    model: Any = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=4, num_attention_heads=6
    )
    patches, words, pooled = torch.randn(1, 1024, 64), torch.randn(1, 64, 4096), torch.randn(1, 768)
    positions = torch.cartesian_prod(torch.zeros(1), torch.arange(32.0), torch.arange(32.0))
    return model, (patches, words, pooled, torch.rand(1), positions, torch.zeros(64, 3))


MODELS = [
    Model("wav2vec2", _wav2vec2, is_pretrained=True),
    Model("ddpm", _ddpm, is_pretrained=True, block="ResnetBlock2D"),
    Model("smollm2", _smollm, is_pretrained=True),
    Model("minilm", _minilm, is_pretrained=True),
    Model("vae-decoder", _vae_decoder, block="ResnetBlock2D"),
    Model("hifi-gan", _hifi_gan),
    Model("dac-decoder", _dac_decoder),
    Model("bit", _bit),
    Model("alexnet", _alexnet, has_16_bits_on_cpu=False),
    Model("resnet-18", _resnet_18, block="ResNetBasicLayer"),
    Model("resnet-18-gn", partial(_resnet_18, groups=32), block="ResNetBasicLayer"),
    Model("resnet-50", _resnet_50, modes=_SERVED, block="ResNetBottleNeckLayer"),
    Model("mobilenet-v2", _mobilenet, modes=_SERVED, block="MobileNetV2InvertedResidual"),
    Model("efficientnet-b0", _efficientnet_b0, modes=_SERVED, block="EfficientNetBlock"),
    Model("unet-2d", _unet_2d, block="_Stage"),
    Model("unet-3d", _unet_3d, block="_Stage"),
    Model("convnext", _convnext),
    Model("wan-decoder", _wan_decoder),
    Model("dit", _dit),
    Model("convnext-v2", _convnext_v2),
    Model("styletts2-block", _styletts2_block),
    Model("movq-decoder", _movq_decoder, block="ResnetBlockCondNorm2D"),
    Model("flux", _flux),
]

# These targets are for float32 on a CPU. A frozen model should reach "over_engines" times the
# faster engine's speed, and an unfrozen one the share "unfrozen" of the frozen speed. A training
# step should reach "training" times eager's speed, with a peak the share "less_peak" under eager's.
TARGETS = {
    name: targets
    for names, targets in [
        (
            "vae-decoder ddpm unet-2d unet-3d",
            {"over_engines": 2.0, "unfrozen": 0.8, "training": 2.0, "less_peak": 0.35},
        ),
        (
            "hifi-gan dac-decoder styletts2-block",
            {"over_engines": 2.5, "unfrozen": 0.8, "training": 1.6},
        ),
        ("resnet-18 resnet-18-gn", {"over_engines": 1.6, "training": 1.6}),
        ("resnet-50", {"over_engines": 1.2}),
        ("mobilenet-v2 efficientnet-b0 convnext dit wav2vec2 minilm", {"over_engines": 0.9}),
    ]
    for name in names.split()
}
