"""Counts the reorders that oneDNN runs for frozen convolutions, on drawn sizes.

oneDNN prints from native code, so `report` is meant for a child process.
"""

import random

import torch
from graphs import compiled
from torch import nn


class Layers(nn.Module):
    """Has each kind of packed convolution, and both ways to add a shortcut."""

    def __init__(self, convolution):
        super().__init__()
        is_image = convolution is nn.Conv2d
        self.stem = convolution(16, 256, 3, 2, 1)
        self.depthwise = convolution(256, 256, 3, padding=1, groups=256) if is_image else nn.ReLU()
        self.grouped = convolution(256, 256, 3, padding=1, groups=32) if is_image else nn.ReLU()
        self.widening, self.beside = convolution(256, 512, 1), convolution(256, 512, 1, bias=False)
        self.last = convolution(512, 512, 1)

    def forward(self, x):
        x = self.grouped(self.depthwise(self.stem(x)))
        x = self.widening(x) + self.beside(x)
        return self.last(x) + x


def report(rank, dtype, count):
    """Prints what oneDNN runs in the second call with each size and thread count."""
    model = Layers(getattr(nn, f"Conv{rank}d")).to(dtype)
    served = compiled(model, dynamic=True, freeze=True, convolutions="native")
    draws = random.Random(0)
    for _ in range(count):
        torch.set_num_threads(draws.choice([1, 2, 4]))
        # A smaller input would take the planar convolution, which reorders as in eager mode.
        sides = [draws.randint(5, 40 if rank == 2 else 12) for _ in range(rank)]
        x = torch.randn(draws.randint(2, 5), 16, *sides).to(dtype)
        with torch.inference_mode():
            served(x)
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                served(x)
