"""Small models learn through the convolution's kernel as they do in eager mode."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from convolved import products
from graphs import compiled
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

STEPS = 200


class Residual(nn.Module):
    def __init__(self, channels, out_channels):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(4, each) for each in (channels, out_channels))
        self.first = nn.Conv2d(channels, out_channels, 3, padding=1)
        self.second = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.shortcut = nn.Conv2d(channels, out_channels, 1)
        self.embedding = nn.Linear(1, out_channels)

    def forward(self, x, level):
        h = self.first(F.silu(self.norms[0](x))) + self.embedding(level)[:, :, None, None]
        return self.second(F.silu(self.norms[1](h))) + self.shortcut(x)


class UNet(nn.Module):
    """Takes the noise off smooth images."""

    def __init__(self):
        super().__init__()
        self.start, self.down = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 16, 4, 2, 1)
        self.encoder, self.middle, self.decoder = (Residual(n, 16) for n in (16, 16, 32))
        self.end = nn.Sequential(nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 1, 3, padding=1))

    def forward(self, x, level):
        skip = self.encoder(self.start(x), level)
        h = F.interpolate(self.middle(self.down(skip), level), scale_factor=2)
        return self.end(self.decoder(torch.cat([h, skip], 1), level))

    @staticmethod
    def batch():
        clean = F.interpolate(torch.randn(4, 1, 4, 4), size=(24, 24), mode="bicubic")
        level = torch.rand(4, 1) / 2
        return clean + level[:, :, None, None] * torch.randn_like(clean), level, clean


class Vocoder(nn.Module):
    """Turns the amplitudes of each frame's harmonics into their wave."""

    def __init__(self):
        super().__init__()
        self.start = weight_norm(nn.Conv1d(3, 32, 7, padding=3))
        self.up = weight_norm(nn.ConvTranspose1d(32, 16, 16, 8, 4))
        self.dilated = nn.ModuleList(
            weight_norm(nn.Conv1d(16, 16, 7, padding=3 * n, dilation=n)) for n in (1, 3, 5)
        )
        self.alphas = nn.ParameterList(torch.ones(1, 16, 1) for _ in self.dilated)
        self.end = weight_norm(nn.Conv1d(16, 1, 7, padding=3))

    def forward(self, frames):
        h = self.up(F.silu(self.start(frames)))
        for alpha, layer in zip(self.alphas, self.dilated, strict=True):
            h = h + layer(h + torch.sin(alpha * h) ** 2 / alpha)
        return self.end(F.silu(h)).tanh()

    @staticmethod
    def batch():
        frames = torch.randn(4, 3, 32)
        harmonics = torch.sin(torch.arange(1, 4)[:, None] * torch.arange(256) * math.pi / 4)
        amplitudes = F.interpolate(frames, scale_factor=8, mode="linear")
        return frames, (amplitudes * harmonics).mean(1, keepdim=True)


def losses(model, batches, dtype):
    optimizer, found = torch.optim.Adam(model.parameters(), 1e-3), []
    for batch in batches:
        *inputs, target = (each.to(dtype) for each in batch)
        loss = F.mse_loss(model(*inputs), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return torch.tensor(found, dtype=torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layers"), [(UNet, 12), (Vocoder, 6)])
def test_the_loss_falls_as_it_does_in_eager_mode(kind, layers, launches):
    model, batches = kind(), [kind.batch() for _ in range(STEPS)]
    true = losses(copy.deepcopy(model).double(), batches, torch.float64)
    eager = losses(copy.deepcopy(model), batches, torch.float32)
    ours = losses(compiled(model, convolutions="fused"), batches, torch.float32)
    assert products(launches)[1] >= layers * STEPS
    assert ours[-10:].mean() < ours[0] / 10
    our_error, eagers_error = ((each / true - 1).abs().max() for each in (ours, eager))
    print(f"loss {ours[0]:.4g} -> {ours[-10:].mean():.4g}, off by {our_error:.1e}", end="")
    print(f" where eager float32 is off by {eagers_error:.1e}")
    # Each transform rounds a few times as much as a direct sum does.
    assert our_error <= 5 * eagers_error
