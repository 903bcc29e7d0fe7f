"""These networks of `normkit bench --models` are in neither transformers nor diffusers."""

import itertools
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

# A U-Net has these layers for each number of spatial axes.
_CONVOLUTIONS = {2: nn.Conv2d, 3: nn.Conv3d}
_TRANSPOSED = {2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}
_NORMS = {2: nn.InstanceNorm2d, 3: nn.InstanceNorm3d}


def alexnet() -> nn.Module:
    """Builds the network of Krizhevsky et al. (2012), without dropout."""
    return nn.Sequential(
        *(nn.Conv2d(3, 96, 11, 4), nn.ReLU(), nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU()),
        *(nn.LocalResponseNorm(5, k=2), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Flatten()),
        *(nn.Linear(9216, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()),
        nn.Linear(4096, 1000),
    )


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


class StyleTtsBlock(nn.Module):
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


class _Stage(nn.Sequential):
    def __init__(self, axes: int, before: int, after: int, stride: int = 1) -> None:
        super().__init__()
        for channels, step in (before, stride), (after, 1):
            self.append(_CONVOLUTIONS[axes](channels, after, 3, step, 1))
            self.append(_NORMS[axes](after, affine=True))
            self.append(nn.LeakyReLU(inplace=True))


class UNet(nn.Module):
    """A U-Net with a level for each width, as nnU-Net builds it (Isensee et al., 2021)."""

    def __init__(self, axes: int, widths: tuple[int, ...]) -> None:
        super().__init__()
        stage, pairs = partial(_Stage, axes), list(itertools.pairwise(widths))
        self.down = nn.ModuleList([stage(1, widths[0]), *(stage(a, b, 2) for a, b in pairs)])
        self.widen = nn.ModuleList(_TRANSPOSED[axes](b, a, 2, 2) for a, b in reversed(pairs))
        self.up = nn.ModuleList(stage(2 * a, a) for a, _ in reversed(pairs))
        self.head = _CONVOLUTIONS[axes](widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        for widen, stage, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([widen(x), skip], 1))
        return self.head(x)
