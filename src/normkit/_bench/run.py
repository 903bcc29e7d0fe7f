"""Runs the benchmark and collects its results in the form that `--json` writes."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from normkit import _info
from normkit._bench import contenders, report, timing, workloads
from normkit._bench.contenders import BOTH, FORWARD
from normkit._bench.inputs import TOLERANCES, error, make_inputs
from normkit._bench.workloads import Workload

FORMAT_VERSION = 1
# Seconds per contender, workload and pass.
_QUICK_BUDGET, _FULL_BUDGET = 0.03, 0.2
# A reduction over more bytes than this does not stay in cache, so its inputs are read twice.
_CACHE_BYTES, _SECOND_READ = 32 << 20, 1.5


def _measure(workload: Workload, peers: list[str], budget: float) -> list[dict[str, Any]]:
    inputs = make_inputs(workload, "cpu")
    ours = contenders.normkit(workload, inputs)
    found = error(workload, inputs, ours[FORWARD](), ours[BOTH]())
    if not found <= TOLERANCES[workload.dtype]:
        raise SystemExit(f"{workload.name}: normkit is off by {found:.1e}, so it was not timed")
    field = {"normkit": ours, "copy": contenders.copy(workload, inputs)}
    field |= {peer: contenders.PEERS[peer](workload, inputs) for peer in peers}
    reads_twice = workload.reduction_size * inputs.x.itemsize > _CACHE_BYTES
    rows = []
    for name in FORWARD, BOTH:
        calls = {contender: calls[name] for contender, calls in field.items() if name in calls}
        seconds, steady = timing.medians(calls, timing.cpu_clock, budget)
        rows.append(
            {
                "workload": workload.name,
                "operator": workload.operator,
                "dtype": workload.dtype,
                "elements": workload.size,
                "pass": name,
                "seconds": seconds,
                "floor": seconds["copy"] * (_SECOND_READ if reads_twice else 1),
                "steady": steady,
                "error": found,
            }
        )
    return rows


def main(options: argparse.Namespace) -> None:
    console = Console()
    if options.threads:
        torch.set_num_threads(options.threads)
    if options.reuse_memory:
        timing.reuse_memory()
    selected = workloads.select(options.dtypes or ["float32", "bfloat16"], options.words)
    if not selected:
        raise SystemExit(f"normkit bench: no workload's name holds all of {options.words}")
    default_peers = list(contenders.PEERS) if options.full else ["eager", "onnxruntime"]
    wanted = default_peers if options.peers is None else options.peers
    peers = [peer for peer in wanted if contenders.is_installed(peer)]
    missing = [peer for peer in contenders.PEERS if not contenders.is_installed(peer)]
    if missing:
        console.print(f"Not installed: {', '.join(missing)}.")
    if skipped := [peer for peer in contenders.PEERS if peer not in wanted + missing]:
        console.print(f"Left out: {', '.join(skipped)}. --full runs every peer.")
    budget = _FULL_BUDGET if options.full else _QUICK_BUDGET
    results = {
        "format": FORMAT_VERSION,
        "machine": {**_info.describe(), "threads": str(torch.get_num_threads())},
        "reuse_memory": options.reuse_memory,
        "rows": [
            row
            for workload in track(selected, "Measuring", console=console, transient=True)
            for row in _measure(workload, peers, budget)
        ],
    }
    del results["machine"]["kernel cache"]
    if options.json:
        Path(options.json).write_text(json.dumps(results, indent=1) + "\n")
    report.show(results["rows"], console)
    if options.plot:
        from normkit._bench.plot import save_plot

        save_plot(results, options.plot)
