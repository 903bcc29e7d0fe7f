"""`normkit bench` picks the mode, and in the usual one checks and times each workload."""

import argparse
import importlib

import torch
from rich.console import Console
from rich.progress import track

import normkit
from normkit._command.bench import contenders, report, timing, workloads
from normkit._command.bench.inputs import Calls, Inputs, error, make_inputs
from normkit._command.bench.results import Row, machine, save
from normkit._command.bench.workloads import BOTH, FORWARD, Workload
from normkit._reference import TOLERANCES

# Each contender gets these seconds for each workload and pass.
_BRIEF_BUDGET = 0.03
_FULL_BUDGET = 0.2
# A reduction over more bytes than this fits in no cache or GPU core, so is read twice.
_CACHE_BYTES = {"cpu": 32 << 20, "cuda": 256 << 10}
_SECOND_READ = 1.5
# A pass reads or writes this many input-sized arrays, and a shortcut or a gate adds more.
_ARRAYS_MOVED = {FORWARD: 2, BOTH: 5}
_ARRAYS_PER_STEP = {FORWARD: 1, BOTH: 3}
_ARRAYS_PER_SUM = {FORWARD: 1, BOTH: 2}  # A residual sum adds a second result and its gradient.
# Each of these options is a mode of its own, in the module that it maps to.
_MODES = {
    "models": "models",
    "memory": "peaks",
    "ranks": "sharded",
    "first_call": "first_call",
    "weights": "weights",
    "convolutions": "convolutions",
}


def _require_accuracy(workload: Workload, inputs: Inputs, calls: Calls) -> float:
    found = error(workload, inputs, calls[FORWARD](), calls[BOTH]())
    tolerance = TOLERANCES[workload.dtype]
    if workload.written and inputs.x.itemsize == 2:  # The back end rounds where the lines do.
        eager = contenders.PEERS["eager"](workload, inputs)
        tolerance += error(workload, inputs, eager[FORWARD](), eager[BOTH]())
    if not found <= tolerance:
        raise SystemExit(f"{workload.name}: normkit is off by {found:.1e}, so it was not timed")
    return found


def _traffic_over_copy(workload: Workload, pass_name: str, itemsize: int, device: str) -> float:
    """Returns how many times the plain copy's bytes any implementation must move."""
    full_size_steps = sum(step in workloads.FULL_SIZE for step in workload.steps)
    further = full_size_steps * _ARRAYS_PER_STEP[pass_name]
    if written := workload.written:
        further += written.operand_shapes.count(workload.shape) * _ARRAYS_PER_STEP[pass_name]
        if written.returns_sum:
            further += _ARRAYS_PER_SUM[pass_name]
    ratio = 1 + further / _ARRAYS_MOVED[pass_name]
    if workload.reduction_size * itemsize > _CACHE_BYTES[device]:
        ratio *= _SECOND_READ
    return ratio


def _measure(workload: Workload, peers: list[str], budget: float, device: str) -> list[Row]:
    if workload.written or "compile" in peers:
        torch.compiler.reset()  # Dynamo stops compiling a function after a few shapes.
    inputs = make_inputs(workload, device)
    ours = contenders.normkit(workload, inputs)
    found = _require_accuracy(workload, inputs, ours)
    by_contender = {"normkit": ours, "copy": contenders.copy(workload, inputs)}
    by_contender |= {peer: contenders.PEERS[peer](workload, inputs) for peer in peers}
    if "paddle" in peers:
        from normkit._command.bench import paddle_peer

        if from_paddle := paddle_peer.normkit(workload, inputs):
            by_contender[contenders.FROM_PADDLE] = from_paddle
            _require_accuracy(workload, inputs, paddle_peer.as_torch(from_paddle, workload))
    input_bytes = workload.size * inputs.x.itemsize
    clock = timing.cpu_clock if device == "cpu" else timing.cuda_clock
    rows: list[Row] = []
    for name in FORWARD, BOTH:
        calls = {contender: own[name] for contender, own in by_contender.items() if name in own}
        seconds, steady = timing.medians(calls, clock, budget)
        traffic = _traffic_over_copy(workload, name, inputs.x.itemsize, device)
        rows.append(
            {
                "workload": workload.name,
                "source": workload.source,
                "operator": workload.operator,
                "dtype": workload.dtype,
                "elements": workload.size,
                "bytes": input_bytes,
                "pass": name,
                "moved": round(input_bytes * _ARRAYS_MOVED[name] * traffic),
                "seconds": seconds,
                "floor": seconds["copy"] * traffic,
                "steady": steady,
                "error": found,
                "target": workload.target,
            }
        )
    is_one_gpu_call = device == "cuda" and not workload.written
    if is_one_gpu_call and (count := contenders.instructions(ours[FORWARD])) is not None:
        rows[0]["instructions"] = count
    return rows


def _choose_peers(options: argparse.Namespace, console: Console) -> list[str]:
    known = list(contenders.PEERS) if options.device == "cpu" else ["eager", "compile"]
    if options.peers is not None:
        wanted = options.peers
    elif options.full:
        wanted = known
    elif options.random or options.quick:
        wanted = ["eager"]
    elif options.scaling:
        wanted = []
    elif options.device == "cpu":
        wanted = ["eager", "onnxruntime"]
    else:
        wanted = known
    missing = [peer for peer in known if not contenders.is_installed(peer)]
    if missing and not options.quick:
        console.print(f"Not installed: {', '.join(missing)}.")
    skipped = [peer for peer in known if peer not in wanted + missing]
    if skipped and not options.quick:
        console.print(f"Left out: {', '.join(skipped)}. --full runs every peer.")
    return [peer for peer in known if peer in wanted and peer not in missing]


def _choose_workloads(options: argparse.Namespace) -> list[Workload]:
    on_gpu_too = ["float16"] if options.device == "cuda" else []
    dtypes = options.dtypes or ["float32", "bfloat16", *on_gpu_too]
    if options.random:
        candidates = workloads.draw(options.random, options.seed, dtypes)
    elif options.quick:
        candidates = workloads.one_each(dtypes[0])
    elif options.scaling:
        candidates = workloads.tenfold(dtypes)
    else:
        return workloads.select(dtypes, options.words)
    return [each for each in candidates if workloads.matches(each.name, options.words)]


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
    for option, module in _MODES.items():
        if getattr(options, option):
            importlib.import_module(f"normkit._command.bench.{module}").main(options, console)
            return
    selected = _choose_workloads(options)
    if not selected:
        raise SystemExit(f"normkit bench: no workload's name holds all of {options.words}")
    peers = _choose_peers(options, console)
    budget = _FULL_BUDGET if options.full or options.quick else _BRIEF_BUDGET
    rows: list[Row] = []
    for workload in track(selected, "Measuring", console=console, transient=True):
        rows += _measure(workload, peers, budget, options.device)
        save(options, "rows", rows)  # A long run that is cut short leaves its rows.
    if options.random:
        report.show_random(rows, console, on_gpu)
    elif options.quick:
        report.show_quick(rows, console, machine(options.device))
    elif options.scaling:
        report.show_scaling(rows, console, options.targets)
    else:
        report.show(rows, console, on_gpu, options.targets)
    if options.plot:
        from normkit._command.bench.plot import save_plot

        save_plot(rows, options.plot)
