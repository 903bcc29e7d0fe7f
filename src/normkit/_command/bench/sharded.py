"""`normkit bench --ranks` times group norm on strips of an image, beside gathering the image."""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from rich.console import Console
from torch import Tensor

from normkit._command.bench.report import table_of, times
from normkit._command.bench.results import ShardedRow, save
from normkit.torch import functional
from normkit.torch._tools.memory import allocated
from normkit.torch._tools.timing import interleaved, medians

SHAPES = [(1, 128, 128, 128), (1, 128, 256, 256), (1, 128, 512, 512)]
_GROUPS = 32
_ROUNDS = 7


def _gathered(strip: Tensor) -> Tensor:
    strips = [torch.empty_like(strip) for _ in range(dist.get_world_size())]
    dist.all_gather(strips, strip)
    return torch.cat(strips, 2)


def _contenders(shape: Sequence[int], device: str) -> dict[str, Callable[[], Sequence[Tensor]]]:
    """Returns calls that give this rank's strip of the result and of the input's gradient."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    torch.manual_seed(rank)
    batch, channels, height, width = shape
    x, dy = torch.randn(2, batch, channels, height // ranks, width, device=device)
    weight, bias = (torch.ones(channels, device=device, requires_grad=True) for _ in range(2))

    def exchange() -> Sequence[Tensor]:
        leaf = x.detach().requires_grad_()
        y = functional.group_norm(leaf, _GROUPS, weight, bias, process_group=dist.group.WORLD)
        return y, torch.autograd.grad(y, (leaf, weight, bias), dy)[0]

    def gather() -> Sequence[Tensor]:
        whole = _gathered(x).requires_grad_()
        y = F.group_norm(whole, _GROUPS, weight, bias)
        dx = torch.autograd.grad(y, (whole, weight, bias), _gathered(dy))[0]
        return y.chunk(ranks, 2)[rank], dx.chunk(ranks, 2)[rank]

    return {"normkit": exchange, "gather": gather}


def _sent(call: Callable[[], object]) -> int:
    """Counts the bytes that this rank hands to collectives."""
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduces,
    ):
        call()
    # `all_gather` sends its second argument.
    sent = [each.args[1] for each in gathers.call_args_list]
    # `all_reduce` sends its first argument.
    sent += [each.args[0] for each in reduces.call_args_list]
    return sum(tensor.nbytes for tensor in sent)


def _measure(shape: Sequence[int], device: str) -> ShardedRow:
    calls = _contenders(shape, device)
    torch.testing.assert_close(calls["normkit"](), calls["gather"](), rtol=1e-4, atol=1e-4)
    # Without a budget, every rank makes the same number of calls.
    samples = interleaved(calls, _ROUNDS, budget=0, before_each=lambda name: dist.barrier())
    peak = {}
    for name, call in calls.items():
        _kept, peak[name] = allocated(call, device)
    return {
        "shape": shape,
        "ranks": dist.get_world_size(),
        "seconds": medians(samples),
        "sent": {name: _sent(call) for name, call in calls.items()},
        "peak": peak,
    }


def _rank(
    rank: int, ranks: int, threads: int, device: str, shapes: Sequence[Sequence[int]], folder: Path
) -> None:
    torch.set_num_threads(threads)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), rank=rank, world_size=ranks)
    rows = [_measure(shape, device) for shape in shapes]
    if rank == 0:
        (folder / "rows").write_text(json.dumps(rows))
    dist.destroy_process_group()


def main(options: argparse.Namespace, console: Console) -> None:
    threads = max(torch.get_num_threads() // options.ranks, 1)
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.ranks, threads, options.device, SHAPES, Path(folder)
        torch.multiprocessing.spawn(_rank, arguments, options.ranks)  # type: ignore[attr-defined]
        rows: list[ShardedRow] = json.loads(Path(folder, "rows").read_text())
    save(options, "sharded", rows)
    title = f"forward+backward on each of {options.ranks} ranks: normkit, and gathering the image"
    table = table_of(title, "image", "ms", "bytes sent", "peak MiB", "speed-up")
    for row in rows:
        table.add_row(
            "x".join(map(str, row["shape"])),
            " / ".join(f"{seconds * 1e3:.1f}" for seconds in row["seconds"].values()),
            " / ".join(f"{size:,}" for size in row["sent"].values()),
            " / ".join(f"{size / 2**20:.0f}" for size in row["peak"].values()),
            times(row["seconds"]["gather"] / row["seconds"]["normkit"]),
        )
    console.print(table)
