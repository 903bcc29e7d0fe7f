"""The models of `normkit bench --models`, each with an input."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d
from diffusers.models.autoencoders.vae import Decoder
from torch import Tensor, nn

Built = tuple[nn.Module, tuple[Tensor, ...]]


class Model(NamedTuple):
    name: str
    is_pretrained: bool  # or else its weights are seeded and random
    build: Callable[[], Built]
    modes: tuple[str, ...] = ("inference", "training")
    block: str | None = None  # the class that activation checkpointing wraps
    has_16_bits_on_cpu: bool = True  # in PyTorch itself, whose LRN has not


def _wav2vec2() -> Built:
    # Without these every training step would be a different function.
    kinds = "attention", "hidden", "activation", "feat_proj", "final"
    steady: dict[str, Any] = {f"{kind}_dropout": 0.0 for kind in kinds}
    model = transformers.Wav2Vec2ForCTC.from_pretrained(
        "facebook/wav2vec2-base-960h", layerdrop=0.0, mask_time_prob=0.0, **steady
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


def _hifi_gan() -> Built:
    model = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig())
    model.apply_weight_norm()
    return model, (torch.randn(4, 32, 80),)


def _bit() -> Built:
    config = transformers.BitConfig()
    return transformers.BitForImageClassification(config), (torch.randn(8, 3, 224, 224),)


def _alexnet() -> Built:
    """The network of Krizhevsky et al. (2012), without dropout."""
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


class _Stage(nn.Sequential):
    def __init__(self, before: int, after: int, stride: int = 1) -> None:
        super().__init__()
        for convolution in nn.Conv3d(before, after, 3, stride, 1), nn.Conv3d(after, after, 3, 1, 1):
            self.extend(
                [convolution, nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU(inplace=True)]
            )


class _UNet3d(nn.Module):
    """As nnU-Net builds them (Isensee et al., 2021), with four levels."""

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


def _wan_decoder() -> Built:
    decoder = WanDecoder3d(96, 16, temperal_upsample=[True, True, False])
    return decoder, (torch.randn(1, 16, 1, 12, 12),)


def _dit() -> Built:
    model: Any = diffusers.DiTTransformer2DModel(
        num_attention_heads=12, attention_head_dim=64, num_layers=12
    )
    for block in model.transformer_blocks:  # Or every training step would be a different function.
        block.norm1.emb.class_embedder.dropout_prob = 0.0
    return model, (torch.randn(2, 4, 32, 32), torch.randint(1000, (2,)), torch.randint(1000, (2,)))


MODELS = [
    Model("wav2vec2", True, _wav2vec2),
    Model("ddpm", True, _ddpm, block="ResnetBlock2D"),
    Model("smollm2", True, _smollm),
    Model("vae-decoder", False, _vae_decoder, block="ResnetBlock2D"),
    Model("hifi-gan", False, _hifi_gan, ("training",)),
    Model("bit", False, _bit),
    Model("alexnet", False, _alexnet, has_16_bits_on_cpu=False),
    Model("resnet-50", False, _resnet, block="ResNetBottleNeckLayer"),
    Model("mobilenet-v2", False, _mobilenet, block="MobileNetV2InvertedResidual"),
    Model("unet-3d", False, lambda: (_UNet3d(), (torch.randn(1, 1, 64, 64, 64),)), block="_Stage"),
    Model("convnext", False, _convnext),
    Model("wan-decoder", False, _wan_decoder),
    Model("dit", False, _dit),
]
