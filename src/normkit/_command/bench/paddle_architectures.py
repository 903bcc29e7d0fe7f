"""Builds Paddle models with random weights, which lean on LRN, group norm and weight norm."""

from collections.abc import Callable
from typing import NamedTuple

from paddle import Tensor, nn


class Model(NamedTuple):
    build: Callable[[], nn.Layer]
    input_shape: list[int]
    trains_compiled: bool = True
    """The unpatched model can train under `to_static`.

    Paddle's weight norm fails in its second step there.
    """


class _Residual(nn.Layer):
    def __init__(self, *layers: nn.Layer) -> None:
        super().__init__()
        self.branch = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def _alexnet() -> nn.Layer:
    """Builds AlexNet with the LRN that `paddle.vision` leaves out.

    It has no dropout, so that results can be compared.
    """
    return nn.Sequential(
        *(nn.Conv2D(3, 96, 11, 4), nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2D(3, 2)),
        *(nn.Conv2D(96, 256, 5, 1, 2), nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2D(3, 2)),
        *(nn.Conv2D(256, 384, 3, 1, 1), nn.ReLU(), nn.Conv2D(384, 384, 3, 1, 1), nn.ReLU()),
        *(nn.Conv2D(384, 256, 3, 1, 1), nn.ReLU(), nn.MaxPool2D(3, 2), nn.Flatten()),
        *(nn.Linear(256 * 6 * 6, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU()),
        nn.Linear(4096, 1000),
    )


def _decoder() -> nn.Layer:
    """Builds a narrow image decoder in the style of a latent diffusion model's."""

    def stage(channels: int, out_channels: int) -> list[nn.Layer]:
        return [nn.GroupNorm(32, channels), nn.Silu(), nn.Conv2D(channels, out_channels, 3, 1, 1)]

    layers: list[nn.Layer] = [nn.Conv2D(4, 128, 3, 1, 1)]
    for channels in 128, 64:
        layers.append(_Residual(*stage(channels, channels), *stage(channels, channels)))
        layers += nn.Conv2D(channels, channels // 2, 3, 1, 1), nn.Upsample(scale_factor=2)
    return nn.Sequential(*layers, _Residual(*stage(32, 32), *stage(32, 32)), *stage(32, 3))


def _vocoder() -> nn.Layer:
    """Builds a generator like MelGAN's, which turns each frame of 80 mel bands into 256 samples."""

    def convolution(channels: int, out_channels: int, size: int, dilation: int = 1) -> nn.Layer:
        layer = nn.Conv1D(channels, out_channels, size, 1, size // 2 * dilation, dilation)
        return nn.Sequential(nn.LeakyReLU(0.2), nn.utils.weight_norm(layer))

    layers = [convolution(80, 512, 7)]
    for wide, stride in (512, 8), (256, 8), (128, 2), (64, 2):
        narrow = wide // 2
        upsample = nn.Conv1DTranspose(wide, narrow, 2 * stride, stride, stride // 2)
        layers += nn.LeakyReLU(0.2), nn.utils.weight_norm(upsample)
        for dilation in 1, 3, 9:
            dilated = convolution(narrow, narrow, 3, dilation)
            layers.append(_Residual(dilated, convolution(narrow, narrow, 1)))
    return nn.Sequential(*layers, convolution(32, 1, 7), nn.Tanh())


MODELS = {
    "alexnet": Model(_alexnet, [2, 3, 227, 227]),
    "decoder": Model(_decoder, [1, 4, 32, 32]),
    "vocoder": Model(_vocoder, [1, 80, 32], trains_compiled=False),
}
