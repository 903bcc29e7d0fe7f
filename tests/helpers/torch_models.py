"""A small PyTorch model, and a way to see which norms a model calls."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from written_norms import C

from normkit.torch._tools.observing import observe


class Block(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d, breaks=False, checkpoints=False):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(C, C, 3, padding=1), norm(C), nn.ReLU6(True))
        self.second = nn.Sequential(nn.Conv2d(C, C, 1), norm(C))
        self.head, self.breaks, self.checkpoints = nn.Conv2d(C, 3, 1), breaks, checkpoints

    def forward(self, x):
        h = checkpoint(self.first, x, use_reentrant=False) if self.checkpoints else self.first(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.head(F.relu(self.second(h) + x))


def groups(channels):
    return nn.GroupNorm(2, channels)


def calls(model, *inputs):
    sites = observe(lambda: model(*inputs))
    return [" ".join([site.op.name, *getattr(site.op, "activations", ())]) for site in sites]
