"""`normkit bench --memory` measures a training process's peak, for each way to save memory.

A heap remembers what ran before, so each figure comes from a new process.
"""

import argparse
import contextlib
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console

from normkit._command.bench import models
from normkit._command.bench.architectures import MODELS, TARGETS, Model
from normkit._command.bench.report import judged, peak_verdict, table_of
from normkit._command.bench.results import PeakRow, collect
from normkit._command.bench.timing import in_new_process
from normkit._cpu import compiler
from normkit.torch import backend, patch, recompute
from normkit.torch._tools.memory import can_watch_process, process_peak

# At this multiple of each model's usual batch, eager PyTorch needs over 1 GiB.
_BATCHES = {"mobilenet-v2": 2, "unet-2d": 8, "unet-3d": 4, "ddpm": 1, "vae-decoder": 1}
_HEADERS = {
    "eager": "eager",
    "normkit+recompute": "patch, recompute",
    "backend": "back end",
    "recompute": "back end, recompute",
    "checkpoint": "checkpointing",
}
_STEPS = 2  # The second step meets the holes that the first has left in the heap.
_LESS_WITH_RECOMPUTE = 0.35


class _Trained(NamedTuple):
    peak: int
    has_compiled_kernels: bool


def _train(model: Model, way: str) -> _Trained:
    network, given = models.build(model, "float32", "cpu")
    inputs = [torch.cat([tensor] * _BATCHES[model.name]) for tensor in given]
    network.train()
    if way == "normkit+recompute":
        patch(network)
    elif way in ("backend", "recompute"):
        network = models.compiled(network, backend=backend)
    elif way == "checkpoint" and model.block:
        models.checkpointed(network, model.block)

    def steps() -> None:
        for _ in range(_STEPS):
            with recompute() if "recompute" in way else contextlib.nullcontext():
                models.step(network, inputs)

    return _Trained(process_peak(steps), has_compiled_kernels=compiler.waited > 0)


def _measure(model: Model) -> PeakRow:
    peaks = {}
    for way in _HEADERS:
        trained = in_new_process(_train, model, way)
        # Compiling takes memory too, so the model trains again with a warm cache.
        if trained.has_compiled_kernels:
            trained = in_new_process(_train, model, way)
        peaks[way] = trained.peak
    return {"model": model.name, "process_peak": peaks}


def main(options: argparse.Namespace, console: Console) -> None:
    if not can_watch_process(options.device):
        raise SystemExit("normkit bench: --memory measures a CPU process, and needs Linux")
    measurements = {m.name: partial(_measure, m) for m in MODELS if m.name in _BATCHES}
    rows = collect(options, console, "memory", measurements)
    title = "The process's peak in training, in MiB above what it held before"
    table = table_of(title, "model", *_HEADERS.values(), "target", "target with recompute")
    for row in rows:
        peaks = row["process_peak"]
        less = TARGETS.get(row["model"], {}).get("less_peak")
        sizes = (f"{peaks[way] / 2**20:.0f}" for way in _HEADERS)
        table.add_row(
            row["model"],
            *sizes,
            peak_verdict(peaks["backend"], peaks["eager"], less),
            peak_verdict(peaks["recompute"], peaks["eager"], _LESS_WITH_RECOMPUTE),
        )
    console.print(judged(table, options.targets))
