"""Builds the models of `normkit bench --models`, each with an input. Three are downloaded."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d
from diffusers.models.autoencoders.vae import Decoder
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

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


def _bit() -> Built:
    config = transformers.BitConfig()
    return transformers.BitForImageClassification(config), (torch.randn(8, 3, 224, 224),)


def _alexnet() -> Built:
    """Builds the network of Krizhevsky et al. (2012), without dropout."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 96, 11, 4), nn.ReLU(), nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU()),
        *(nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Flatten()),
        *(nn.Linear(9216, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()),
        nn.Linear(4096, 1000),
    )
    return model, (torch.randn(16, 3, 227, 227),)


def _resnet() -> Built:
    return transformers.ResNetModel(transformers.ResNetConfig()), (torch.randn(8, 3, 224, 224),)


def _mobilenet() -> Built:
    config = transformers.MobileNetV2Config(tf_padding=False)
    return transformers.MobileNetV2Model(config), (torch.randn(8, 3, 224, 224),)


def _convnext() -> Built:
    return transformers.ConvNextModel(transformers.ConvNextConfig()), (torch.randn(4, 3, 224, 224),)


def _convnext_v2() -> Built:
    model = transformers.ConvNextV2Model(transformers.ConvNextV2Config())
    for name, parameter in model.named_parameters():
        # These parameters start at zero, which would hide the norm from the check.
        if ".grn." in name:
            nn.init.normal_(parameter, std=0.5)
    return model, (torch.randn(4, 3, 224, 224),)


class _StyledConvolution(nn.Module):
    """Applies adaptive instance norm, Snake and a convolution."""

    def __init__(self, channels: int, style_size: int, kernel: int, dilation: int) -> None:
        super().__init__()
        self.norm = nn.InstanceNorm1d(channels)
        self.modulation = nn.Linear(style_size, 2 * channels)
        self.alpha = nn.Parameter(torch.ones(1, channels, 1))
        padding = dilation * (kernel // 2)
        self.convolution = weight_norm(nn.Conv1d(channels, channels, kernel, 1, padding, dilation))

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        scale, shift = self.modulation(style)[..., None].chunk(2, 1)
        h = (1 + scale) * self.norm(x) + shift
        return self.convolution(h + (1 / self.alpha) * torch.sin(self.alpha * h) ** 2)


class _StyleTtsBlock(nn.Module):
    """A residual block of StyleTTS 2's decoder (Li et al., 2023), of the middle kernel size."""

    def __init__(self, channels: int = 128, style_size: int = 128, kernel: int = 7) -> None:
        super().__init__()
        layer = partial(_StyledConvolution, channels, style_size, kernel)
        self.dilated = nn.ModuleList(layer(dilation) for dilation in (1, 3, 5))
        self.dense = nn.ModuleList(layer(1) for _ in self.dilated)

    def forward(self, x: Tensor, style: Tensor) -> Tensor:
        for dilated, dense in zip(self.dilated, self.dense, strict=True):
            x = dense(dilated(x, style), style) + x
        return x


def _styletts2_block() -> Built:
    return _StyleTtsBlock(), (torch.randn(1, 128, 24000), torch.randn(1, 128))


class _Stage(nn.Sequential):
    def __init__(self, before: int, after: int, stride: int = 1) -> None:
        super().__init__()
        for convolution in nn.Conv3d(before, after, 3, stride, 1), nn.Conv3d(after, after, 3, 1, 1):
            self.extend(
                [convolution, nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU(inplace=True)]
            )


class _UNet3d(nn.Module):
    """A 3-D U-Net of four levels, as nnU-Net builds it (Isensee et al., 2021)."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([_Stage(1, widths[0]), *(_Stage(a, b, 2) for a, b in pairs)])
        self.widen = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in reversed(pairs))
        self.up = nn.ModuleList(_Stage(2 * a, a) for a, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for widen, stage, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([widen(x), skip], 1))
        return self.head(x)


def _unet_3d() -> Built:
    return _UNet3d(), (torch.randn(1, 1, 64, 64, 64),)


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
    Model("vae-decoder", _vae_decoder, block="ResnetBlock2D"),
    Model("hifi-gan", _hifi_gan, modes=("training",)),
    Model("bit", _bit),
    Model("alexnet", _alexnet, has_16_bits_on_cpu=False),
    Model("resnet-50", _resnet, modes=_SERVED, block="ResNetBottleNeckLayer"),
    Model("mobilenet-v2", _mobilenet, modes=_SERVED, block="MobileNetV2InvertedResidual"),
    Model("unet-3d", _unet_3d, block="_Stage"),
    Model("convnext", _convnext),
    Model("wan-decoder", _wan_decoder),
    Model("dit", _dit),
    Model("convnext-v2", _convnext_v2),
    Model("styletts2-block", _styletts2_block),
    Model("movq-decoder", _movq_decoder, block="ResnetBlockCondNorm2D"),
    Model("flux", _flux),
]
