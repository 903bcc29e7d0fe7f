"""`normkit bench --first-call` times a new process, with an empty kernel cache and a warm one."""

import argparse
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial

from rich.console import Console

from normkit._command.bench import contenders, workloads
from normkit._command.bench.inputs import make_inputs
from normkit._command.bench.report import judged, table_of, verdict
from normkit._command.bench.results import FirstCallRow, collect
from normkit._command.bench.timing import in_new_process
from normkit.torch import patch
from normkit.torch._tools.timing import seconds_of

_MODEL = "ddpm training step"
_BACK_END = "ddpm with the back end"
_DYNAMO = 'ddpm with backend="eager"'
_TINY = {w.operator: w for w in workloads.select(["float32"], ["1x32x4x4", "planar"])}
# A first call should take at most these seconds, by the state of the kernel cache.
_CALL_TARGETS = {"empty": 2, "warm": 0.1, "further": 0.3}
# With a warm cache, the back end's first call may take this many times as long as Dynamo's alone.
_BACK_END_TARGET = 1.3


def _prepare(name: str, device: str) -> list[Callable[[], object]]:
    """Returns the first call, and for an operator also calls in another dtype and layout."""
    if name in _TINY:
        first = _TINY[name]
        variants = first, first._replace(dtype="bfloat16"), first._replace(layout="channels_last")
        return [contenders.normkit(w, make_inputs(w, device))[workloads.FORWARD] for w in variants]
    from normkit._command.bench import architectures, models

    model, inputs = next(m for m in architectures.MODELS if m.name == "ddpm").build()
    # The step takes one sample, since a long step's noise would hide the first call's extra time.
    samples = [x[:1].to(device) for x in inputs]
    models.step(model.to(device).train(), samples)  # PyTorch has first-call costs of its own.
    if name == _MODEL:
        return [partial(models.step, patch(model), samples)]
    compiled = models.compiled(model, backend="normkit" if name == _BACK_END else "eager")
    return [partial(models.step, compiled, samples)]


def _extra_seconds(name: str, device: str, cache: str) -> list[float]:
    """Returns how much longer each variant's first call takes than its second."""
    os.environ.update(NORMKIT_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
    return [seconds_of(call) - seconds_of(call) for call in _prepare(name, device)]


def _measure(name: str, device: str) -> FirstCallRow:
    with tempfile.TemporaryDirectory() as cache:
        empty, *further = in_new_process(_extra_seconds, name, device, cache)
        warm, *_ = in_new_process(_extra_seconds, name, device, cache)
    return {"call": name, "seconds": {"empty": empty, "warm": warm}, "further": further}


def _targets(name: str, dynamo_seconds: float | None) -> Mapping[str, float]:
    if name in _TINY:
        return _CALL_TARGETS
    if name == _BACK_END and dynamo_seconds:
        return {"warm": round(_BACK_END_TARGET * dynamo_seconds, 1)}
    return {}


def main(options: argparse.Namespace, console: Console) -> None:
    names = *_TINY, _MODEL, _DYNAMO, _BACK_END
    measurements = {name: partial(_measure, name, options.device) for name in names}
    rows = collect(options, console, "first_calls", measurements)
    title = "Seconds that the first call takes beyond the second"
    table = table_of(title, "call", "empty cache", "warm cache", "a further variant", "targets")
    warm = {row["call"]: row["seconds"]["warm"] for row in rows}
    for row in rows:
        seconds = dict(row["seconds"])
        if row["further"]:
            seconds["further"] = max(row["further"])
        figures = [
            f"{seconds[state]:.2f}" if state in seconds else ""
            for state in ("empty", "warm", "further")
        ]
        targets = _targets(row["call"], warm.get(_DYNAMO))
        verdicts = [verdict(str(most), seconds[state] <= most) for state, most in targets.items()]
        table.add_row(row["call"], *figures, ", ".join(verdicts))
    console.print(judged(table, options.targets))
