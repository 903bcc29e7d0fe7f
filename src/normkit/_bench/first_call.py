"""`normkit bench --first-call`: what a new process pays, with an empty kernel cache and a warm one.

Run as a module, this prints one case's seconds, and those of each further variant.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console

from normkit._bench import contenders, workloads
from normkit._bench.inputs import make_inputs
from normkit._bench.report import judged, table_of, verdict
from normkit._bench.results import save
from normkit.torch import patch
from normkit.torch._tools.timing import seconds_of

_MODEL, _BACK_END, _DYNAMO = (
    "ddpm training step",
    "ddpm with the back end",
    'ddpm with backend="eager"',
)
_TINY = {w.operator: w for w in workloads.select(["float32"], ["1x32x4x4", "planar"])}
# Seconds with an empty cache, with a warm one, and for a further variant.
_CALL_TARGETS, _MODEL_TARGETS = (2, 0.5, 0.6), (6, 1)
# The back end's first call with a warm cache, over that of Dynamo alone.
_BACK_END_TARGET = 1.3


def _prepare(name: str, device: str) -> list[Callable[[], Any]]:
    """The first call, and then further variants: another dtype, and another layout."""
    if name in _TINY:
        first = _TINY[name]
        variants = first, first._replace(dtype="bfloat16"), first._replace(layout="channels_last")
        return [contenders.normkit(w, make_inputs(w, device))[contenders.FORWARD] for w in variants]
    from normkit._bench import architectures, models

    model, inputs = next(m for m in architectures.MODELS if m.name == "ddpm").build()
    # One sample, since a long step's noise would hide the difference between two.
    samples = [x[:1].to(device) for x in inputs]
    models.step(model.to(device).train(), samples)  # PyTorch has first-call costs of its own.
    backend = "normkit" if name == _BACK_END else "eager"
    ours = patch(model) if name == _MODEL else torch.compile(model, backend=backend)
    return [partial(models.step, ours, samples)]


def _in_new_process(name: str, device: str, cache: str) -> list[float]:
    command = [sys.executable, "-m", __name__, name, device]
    environment = os.environ | dict.fromkeys(("NORMKIT_CACHE_DIR", "TRITON_CACHE_DIR"), cache)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main(options: argparse.Namespace, console: Console) -> None:
    names = [
        name
        for name in (*_TINY, _MODEL, _DYNAMO, _BACK_END)
        if all(word in name for word in options.words)
    ]
    if not names:
        raise SystemExit(f"normkit bench: no first call's name holds all of {options.words}")
    title = "Seconds that the first call takes beyond the second"
    table, rows = (
        table_of(title, "call", "empty cache", "warm cache", "a further variant", "targets"),
        [],
    )
    alone = None
    for name in names:
        with tempfile.TemporaryDirectory() as cache:
            (empty, *further), (warm, *_) = (
                _in_new_process(name, options.device, cache) for _ in range(2)
            )
        rows.append({"call": name, "seconds": {"empty": empty, "warm": warm}, "further": further})
        found = [empty, warm, *([max(further)] if further else [])]
        pairs = list(zip(found, _CALL_TARGETS if further else _MODEL_TARGETS, strict=True))
        if name in (_DYNAMO, _BACK_END):
            pairs, alone = [(warm, round(_BACK_END_TARGET * alone, 1))] if alone else [], warm
        verdicts = ", ".join(verdict(str(target), seconds <= target) for seconds, target in pairs)
        table.add_row(
            name, *(f"{seconds:.2f}" for seconds in found), *[""] * (not further), verdicts
        )
    save(options, "first_calls", rows)
    console.print(judged(table, options.targets))


if __name__ == "__main__":
    print([seconds_of(call) - seconds_of(call) for call in _prepare(*sys.argv[1:])])
