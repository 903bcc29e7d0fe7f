"""`normkit bench`: picks a mode, and times workloads."""

import argparse
import importlib
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

import normkit
from normkit._bench import contenders, report, timing, workloads
from normkit._bench.contenders import BOTH, FORWARD, FROM_PADDLE, Calls
from normkit._bench.inputs import Inputs, error, make_inputs
from normkit._bench.results import save
from normkit._bench.workloads import Workload
from normkit._reference import TOLERANCES

# Seconds per contender, workload and pass.
_BRIEF_BUDGET, _FULL_BUDGET = 0.03, 0.2
# A reduction over more bytes than this fits in no cache or GPU core, so is read twice.
_CACHE_BYTES, _SECOND_READ = {"cpu": 32 << 20, "cuda": 256 << 10}, 1.5
# The input-sized arrays that a pass reads or writes, and those that each further one adds.
_ARRAYS_MOVED, _FURTHER = {FORWARD: 2, BOTH: 5}, {FORWARD: 1, BOTH: 3}
_OWN_MODULES = {"models": "models", "ranks": "sharded", "first_call": "first_call"}


def _require_accuracy(workload: Workload, inputs: Inputs, calls: Calls) -> float:
    found = error(workload, inputs, calls[FORWARD](), calls[BOTH]())
    if not found <= TOLERANCES[workload.dtype]:
        raise SystemExit(f"{workload.name}: normkit is off by {found:.1e}, so it was not timed")
    return found


def _measure(
    workload: Workload, peers: list[str], budget: float, device: str
) -> list[dict[str, Any]]:
    inputs = make_inputs(workload, device)
    ours = contenders.normkit(workload, inputs)
    found = _require_accuracy(workload, inputs, ours)
    field = {"normkit": ours, "copy": contenders.copy(workload, inputs)}
    field |= {peer: contenders.PEERS[peer](workload, inputs) for peer in peers}
    if "paddle" in peers and (from_paddle := contenders.normkit_from_paddle(workload, inputs)):
        field[FROM_PADDLE] = from_paddle
        _require_accuracy(workload, inputs, contenders.as_torch(from_paddle, workload))
    reads_twice = workload.reduction_size * inputs.x.itemsize > _CACHE_BYTES[device]
    further = sum(step in workloads.FULL_SIZE for step in workload.steps)
    clock = timing.cpu_clock if device == "cpu" else timing.cuda_clock
    rows = []
    for name in FORWARD, BOTH:
        calls = {contender: calls[name] for contender, calls in field.items() if name in calls}
        seconds, steady = timing.medians(calls, clock, budget)
        passes = (_SECOND_READ if reads_twice else 1) * (
            1 + further * _FURTHER[name] / _ARRAYS_MOVED[name]
        )
        rows.append(
            {
                "workload": workload.name,
                "source": workload.source,
                "operator": workload.operator,
                "dtype": workload.dtype,
                "elements": workload.size,
                "bytes": workload.size * inputs.x.itemsize,
                "pass": name,
                "moved": round(workload.size * inputs.x.itemsize * _ARRAYS_MOVED[name] * passes),
                "seconds": seconds,
                "floor": seconds["copy"] * passes,
                "steady": steady,
                "error": found,
                "target": workload.target,
            }
        )
    return rows


def _choose_peers(options: argparse.Namespace, console: Console) -> list[str]:
    known = list(contenders.PEERS) if options.device == "cpu" else ["eager", "compile"]
    quick = ["eager", "onnxruntime"] if options.device == "cpu" else known
    quick = ["eager"] if options.random or options.quick else [] if options.scaling else quick
    wanted = (known if options.full else quick) if options.peers is None else options.peers
    missing = [peer for peer in known if not contenders.is_installed(peer)]
    if missing and not options.quick:
        console.print(f"Not installed: {', '.join(missing)}.")
    if not options.quick and (skipped := [peer for peer in known if peer not in wanted + missing]):
        console.print(f"Left out: {', '.join(skipped)}. --full runs every peer.")
    return [peer for peer in known if peer in wanted and peer not in missing]


def main(options: argparse.Namespace) -> None:
    console = Console()
    if options.threads:
        torch.set_num_threads(options.threads)
    normkit.set_num_threads(torch.get_num_threads())
    if options.reuse_memory:
        timing.reuse_memory()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("normkit bench: --device is cuda, but PyTorch finds no GPU")
    for option, module in _OWN_MODULES.items():
        if getattr(options, option):
            importlib.import_module(f"normkit._bench.{module}").main(options, console)
            return
    dtypes = options.dtypes or ["float32", "bfloat16", "float16"][: 3 if on_gpu else 2]
    if options.random:
        drawn = workloads.draw(options.random, options.seed, dtypes)
        selected = workloads.matching(drawn, options.words)
    elif options.quick:
        selected = workloads.matching(workloads.one_each(dtypes[0]), options.words)
    elif options.scaling:
        selected = workloads.matching(workloads.tenfold(dtypes), options.words)
    else:
        selected = workloads.select(dtypes, options.words)
    if not selected:
        raise SystemExit(f"normkit bench: no workload's name holds all of {options.words}")
    peers = _choose_peers(options, console)
    budget = _FULL_BUDGET if options.full or options.quick else _BRIEF_BUDGET
    rows: list[dict[str, Any]] = []
    for workload in track(selected, "Measuring", console=console, transient=True):
        rows += _measure(workload, peers, budget, options.device)
        results = save(options, "rows", rows)  # A long run that is cut short leaves its rows.
    if options.random:
        report.show_random(rows, console, on_gpu)
    elif options.quick:
        report.show_quick(rows, console, results["machine"])
    elif options.scaling:
        report.show_scaling(rows, console, options.targets)
    else:
        report.show(rows, console, on_gpu, options.targets, options.reuse_memory)
    if options.plot:
        from normkit._bench.plot import save_plot

        save_plot(results, options.plot)
