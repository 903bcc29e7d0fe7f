"""`normkit bench --weights` times weight norm and renorm as training uses them.

That is all of a vocoder's weight norms in one step, and a max-norm constraint on a table in place.
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from rich.console import Console
from torch import Tensor, nn

from normkit._command.bench.report import table_of, times
from normkit._command.bench.results import WeightsRow, collect
from normkit._command.bench.workloads import Shape
from normkit.torch import functional
from normkit.torch._tools import timing

# Two versions of HiFi-GAN (Kong et al., 2020) have these channels after the first convolution.
VOCODERS = {"HiFi-GAN V1": 512, "HiFi-GAN V2": 128}
TABLE = 50_000, 300
_SHARE_OVER_THE_LIMIT = 0.01
_ROUNDS, _SECONDS = 12, 0.5

Calls = Mapping[str, Callable[[], object]]


def vocoder_shapes(channels: int) -> Iterator[Shape]:
    yield channels, 80, 7
    for upsampling in 16, 16, 4, 4:
        yield channels, channels // 2, upsampling
        channels //= 2
        yield from [(channels, channels, kernel) for kernel in (3, 7, 11) for _ in range(6)]
    yield 1, channels, 7


class _Layers(torch.autograd.Function):
    """Stands for the rest of the model, and gives each weight a gradient at no cost."""

    @staticmethod
    def forward(ctx: Any, upstream: Sequence[Tensor], *weights: Tensor) -> Tensor:
        ctx.upstream = upstream
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.upstream


def _weight_norms(channels: int, device: str) -> Calls:
    """Returns calls that run all weight norms of a vocoder, forward and backward."""
    shapes = list(vocoder_shapes(channels))
    directions = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    gains = [nn.Parameter(torch.randn(shape[0], 1, 1, device=device)) for shape in shapes]
    upstream = [torch.randn(shape, device=device) for shape in shapes]

    def step(norm: Callable[[Tensor, Tensor, int], Tensor]) -> Sequence[Tensor]:
        weights = [norm(v, g, 0) for v, g in zip(directions, gains, strict=True)]
        return torch.autograd.grad(_Layers.apply(upstream, *weights), [*directions, *gains])

    ours, eager = partial(step, functional.weight_norm), partial(step, torch._weight_norm)
    torch.testing.assert_close(ours(), eager(), rtol=1e-4, atol=1e-4)
    return {"eager": eager, "normkit": ours}


def _max_norm(device: str) -> Calls:
    """Returns calls that push some rows over the limit, as an optimizer would, and renorm them."""
    table = functional.renorm(torch.randn(TABLE, device=device), 2, 0, 0.9)
    pushed, copy = table[:: round(1 / _SHARE_OVER_THE_LIMIT)], torch.empty_like(table)

    def step(constrain: Callable[[], Tensor]) -> Tensor:
        pushed.mul_(2)
        return constrain()

    ours = partial(functional.renorm, table, 2, 0, 1.0, inplace=True)
    true = step(partial(table.renorm, 2, 0, 1.0))
    torch.testing.assert_close(ours(), true)
    return {
        "eager": partial(step, partial(table.renorm_, 2, 0, 1.0)),
        "normkit": partial(step, ours),
        "copy": partial(copy.copy_, table),
    }


def _measure(name: str, prepare: Callable[[], Calls]) -> WeightsRow:
    samples = timing.interleaved(prepare(), _ROUNDS, _SECONDS)
    return {"workload": name, "seconds": timing.medians(samples)}


def main(options: argparse.Namespace, console: Console) -> None:
    workloads = {
        f"the weight norms of {name}": partial(_weight_norms, channels, options.device)
        for name, channels in VOCODERS.items()
    }
    workloads["renorm in place"] = partial(_max_norm, options.device)
    measurements = {name: partial(_measure, name, prepare) for name, prepare in workloads.items()}
    table = table_of("Speed-up over eager", "workload", "eager ms", "normkit", "a copy")
    for row in collect(options, console, "weights", measurements):
        eager, seconds = row["seconds"]["eager"], row["seconds"]
        speedups = (times(eager / seconds[name]) for name in ("normkit", "copy") if name in seconds)
        table.add_row(row["workload"], f"{eager * 1e3:.2f}", *speedups)
    console.print(table)
