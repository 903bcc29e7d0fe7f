"""`normkit bench --convolutions` times a convolution with the norm and the steps around it."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from normkit._command.bench import timing
from normkit._command.bench.report import table_of, times
from normkit._command.bench.results import ConvolutionRow, collect
from normkit._command.bench.workloads import Shape
from normkit._reference import CONVOLUTION_TOLERANCE
from normkit.torch import backend
from normkit.torch._tools.memory import quiet_profile

# Each contender gets these seconds for each layer.
_BRIEF_BUDGET, _FULL_BUDGET = 0.4, 2.0
# "fused" times the kernel also on a processor where the default leaves it off.
_BACK_ENDS: dict[str, dict[str, Any]] = {
    "native": {"convolutions": "native", "freeze": True},
    "backend": {"convolutions": "fused"},
    "freeze": {"convolutions": "fused", "freeze": True},
}
_HEADERS = {"alone": "alone", "native": "native", "backend": "back end", "freeze": "frozen"}
_LEGEND = """\
eager: the faster of channels-last and planar. The others are channels-last.
alone: oneDNN's convolution, frozen, and nothing else: a separate norm's limit.
native: the back end, frozen, with "convolutions": "native".
back end, frozen: normkit's kernel, with "convolutions": "fused"."""


class Layer(NamedTuple):
    source: str
    steps: str  # These words are in the order in which they run.
    shape: Shape
    filter_shape: Shape
    dilation: int = 1

    @property
    def name(self) -> str:
        shape, lengths = ("x".join(map(str, sizes)) for sizes in (self.shape, self.filter_shape))
        dilation = f" dilation={self.dilation}" if self.dilation > 1 else ""
        return f"{self.source} {len(self.filter_shape)}d {shape} filter={lengths}{dilation}"


LAYERS = [
    Layer("hifi-gan", "leaky_relu weight_norm conv add", (1, 256, 4096), (3,)),
    Layer("hifi-gan", "leaky_relu weight_norm conv", (1, 64, 65536), (11,), dilation=5),
    Layer("dac", "snake weight_norm conv", (1, 192, 22016), (7,), dilation=9),
    Layer("styletts2", "instance_norm snake weight_norm conv add", (1, 128, 24000), (7,)),
    Layer("vae", "group_norm silu conv add", (1, 128, 192, 192), (3, 3)),
    Layer("vae", "group_norm silu conv", (1, 256, 128, 128), (3, 3)),
    Layer("vae", "group_norm silu conv", (1, 512, 64, 64), (3, 3)),
    Layer("ddpm", "group_norm silu conv add", (16, 128, 32, 32), (3, 3)),
    Layer("resnet", "conv batch_norm add relu", (8, 64, 56, 56), (3, 3)),
    Layer("resnet", "conv batch_norm relu", (8, 256, 14, 14), (3, 3)),
    Layer("resnet", "conv batch_norm relu", (8, 512, 7, 7), (3, 3)),
    Layer("nnu-net", "instance_norm leaky_relu conv", (1, 64, 32, 32, 32), (3, 3, 3)),
    Layer("nnu-net", "instance_norm leaky_relu conv", (1, 32, 16, 128, 128), (1, 3, 3)),
]


class _Steps(nn.Module):
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.steps, channels, rank = layer.steps.split(), layer.shape[1], len(layer.filter_shape)
        self.group_norm = nn.GroupNorm(32, channels)
        self.instance_norm = getattr(nn, f"InstanceNorm{rank}d")(channels, affine=True)
        self.batch_norm = getattr(nn, f"BatchNorm{rank}d")(channels)
        self.relu, self.leaky_relu, self.silu = nn.ReLU(), nn.LeakyReLU(), nn.SiLU()
        self.alpha = nn.Parameter(torch.empty(1, channels, 1))
        # The usual ones and zeros would hide a forgotten weight or bias from the check.
        for vector in *self.parameters(), self.batch_norm.running_mean, self.batch_norm.running_var:
            nn.init.uniform_(vector, 0.5, 1.5)
        padding = [layer.dilation * (length // 2) for length in layer.filter_shape]
        kind = getattr(nn, f"Conv{rank}d")
        self.conv = kind(channels, channels, layer.filter_shape, 1, padding, layer.dilation)
        if rank > 1:
            self.conv.weight.data = _channels_last(self.conv.weight.data)
        if "weight_norm" in self.steps:
            self.steps.remove("weight_norm")
            weight_norm(self.conv)

    def snake(self, x: Tensor) -> Tensor:
        return x + (1 / self.alpha) * torch.sin(self.alpha * x) ** 2

    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        for step in self.steps:
            x = shortcut + x if step == "add" else getattr(self, step)(x)
        return x


def _channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _compiled(model: nn.Module, way: str, *inputs: Tensor) -> Callable[[], Tensor]:
    options = _BACK_ENDS[way]
    return partial(torch.compile(model, backend=backend, options=options, dynamic=False), *inputs)


def _alone(layer: Layer, x: Tensor) -> Callable[[], Tensor]:
    if x.ndim == 3:  # PyTorch would make a sequence planar, but not an image of one row.
        x, layer = x[:, :, None], layer._replace(filter_shape=(1, *layer.filter_shape))
    return _compiled(_Steps(layer._replace(steps="conv")), "native", x, x)


def _runs_the_kernel(call: Callable[[], Tensor]) -> bool:
    """Watches a call, since a layer that the back end has taken may still go step by step."""
    with quiet_profile() as profile:
        call()
    names = {event.name for event in profile.events() if "convolution" in event.name}
    return names == {"normkit::convolution"}


@torch.no_grad()
def _measure(layer: Layer, budget: float) -> ConvolutionRow:
    torch.compiler.reset()  # Dynamo stops compiling a function after a few shapes.
    torch.manual_seed(0)
    model = _Steps(layer).eval()
    x, shortcut = (_channels_last(torch.randn(layer.shape)) for _ in range(2))
    ours = {way: _compiled(model, way, x, shortcut) for way in _BACK_ENDS}
    true = copy.deepcopy(model).double()(x.double(), shortcut.double())
    errors = {way: float((ours[way]() - true).abs().max() / true.abs().max()) for way in ours}
    for way, error in errors.items():
        if not error <= CONVOLUTION_TOLERANCE:
            raise SystemExit(f"{layer.name}: {way} is off by {error:.1e}, so it was not timed")
        if way != "native" and not _runs_the_kernel(ours[way]):
            raise SystemExit(f"{layer.name}: {way} did not run the kernel, so it was not timed")
    # Eager mode copies a channels-last input for a sequence's convolution and for instance norm.
    planar = copy.deepcopy(model)
    for parameter in planar.parameters():
        parameter.data = parameter.data.contiguous()
    calls: dict[str, Callable[[], Tensor]] = {
        "eager": partial(model, x, shortcut),
        "eager_planar": partial(planar, x.contiguous(), shortcut.contiguous()),
        "alone": _alone(layer, x),
        **ours,
        "copy": partial(torch.empty_like(x).copy_, x),
    }
    seconds, steady = timing.medians(calls, timing.cpu_clock, budget)
    return {
        "workload": layer.name,
        "steps": layer.steps.split(),
        "seconds": seconds,
        "steady": steady,
        "errors": errors,
    }


def main(options: argparse.Namespace, console: Console) -> None:
    budget = _FULL_BUDGET if options.full else _BRIEF_BUDGET
    measurements = {layer.name: partial(_measure, layer, budget) for layer in LAYERS}
    title = "Speed-up over eager, in float32 without gradients"
    table = table_of(title, "layer", "eager ms", *_HEADERS.values(), "error")
    for row in collect(options, console, "convolutions", measurements):
        seconds, mark = row["seconds"], "" if row["steady"] else " (unsteady)"
        eager = min(seconds["eager"], seconds["eager_planar"])
        table.add_row(
            f"{row['workload']}{mark}\n{' + '.join(row['steps'])}",
            f"{eager * 1e3:.1f}",
            *(times(eager / seconds[way]) for way in _HEADERS),
            f"{max(row['errors']['backend'], row['errors']['freeze']):.0e}",
        )
    console.print(table, _LEGEND, highlight=False)
