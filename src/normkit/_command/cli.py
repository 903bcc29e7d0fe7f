"""Parses the arguments of the `normkit` command, and calls the `main` of the chosen module.

Each subcommand is imported only when it runs, so that `--help` is quick and needs no framework.
"""

import argparse
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from normkit._core.slots import FLOAT_DTYPES

_PEERS = "eager", "compile", "paddle", "onnxruntime"
_MODEL_PEERS = "channels_last", "openvino"


def _check_convolution_options(options: argparse.Namespace) -> None:
    problems = {
        "runs only with --device cpu": options.device != "cpu",
        "runs only with --dtypes float32": set(options.dtypes or ()) - {"float32"},
        "has fixed contenders, so it takes no --peers": options.peers is not None,
        "has no --targets": options.targets,
        "has no --plot": options.plot,
    }
    for problem, applies in problems.items():
        if applies:
            raise SystemExit(f"normkit bench: --convolutions {problem}")


def _check_bench_options(options: argparse.Namespace) -> None:
    """Ends `normkit bench` before it measures anything, if it could not finish."""
    if options.plot and (options.memory or options.first_call or options.ranks or options.weights):
        raise SystemExit("normkit bench: --plot draws only workloads and --models")
    if options.convolutions:
        _check_convolution_options(options)
    for peer in options.peers or ():
        if peer in _MODEL_PEERS and not options.models:
            raise SystemExit(f"normkit bench: {peer} is a peer only with --models")
    packages = ["torch"]
    if options.plot:
        packages.append("matplotlib")
    if options.models or options.memory or options.first_call:
        packages += ["transformers", "diffusers"]
    for package in packages:
        if not importlib.util.find_spec(package):
            raise SystemExit(f"normkit bench needs {package}: install the 'bench' extra")


def _output_file(text: str) -> str:
    if not Path(text).parent.is_dir() or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in an existing folder")
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive integer")
    return int(text)


def _add_bench_arguments(bench: argparse.ArgumentParser) -> None:
    add = bench.add_argument
    add("words", nargs="*", help="run the workloads whose name holds all of these")
    mode = bench.add_mutually_exclusive_group().add_argument
    mode("--quick", action="store_true", help="each operator once, on one screen, in a minute")
    mode("--random", type=_count, metavar="N", help="draw N workloads in place of the listed ones")
    mode("--models", action="store_true", help="time whole models, with patch and the back end")
    mode("--convolutions", action="store_true", help="time a norm inside a convolution, on a CPU")
    mode("--weights", action="store_true", help="time many weight norms, and renorm in place")
    mode("--memory", action="store_true", help="measure the peak of a process that trains a model")
    mode("--ranks", type=_count, metavar="N", help="time group norm sharded over N processes")
    mode("--scaling", action="store_true", help="time each operator at two sizes, tenfold apart")
    mode("--first-call", action="store_true", help="time compiling, and loading from the cache")
    add("--seed", type=int, default=0, help="for --random")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add(
        "--dtypes",
        nargs="+",
        choices=FLOAT_DTYPES,
        help="default: float32, bfloat16; on a GPU float16 too",
    )
    add("--peers", nargs="*", choices=_PEERS + _MODEL_PEERS)
    add("--full", action="store_true", help="add the slow peers and take more samples")
    add("--targets", action="store_true", help="add verdicts on the project's own targets")
    add("--threads", type=_count, help="default: PyTorch's")
    add("--reuse-memory", action="store_true", help="keep freed memory (needs glibc)")
    add("--json", type=_output_file, metavar="FILE", help="write every measurement")
    add("--plot", type=_output_file, metavar="FILE", help="draw the workloads or the models")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("normkit", description="Fast normalization operators.")
    commands = parser.add_subparsers(required=True, dest="command", metavar="command")
    commands.add_parser("info", help="show versions, vector width, threads and cache")

    check = commands.add_parser("check", help="compare each device's results with the reference")
    check.add_argument("--accuracy", action="store_true", help="show peers' errors at large means")

    warm = commands.add_parser("warm", help="compile CPU kernels ahead of time")
    warm.add_argument("words", nargs="*", help="only the operators whose name holds one of these")
    warm.add_argument(
        "--dtypes",
        nargs="+",
        choices=FLOAT_DTYPES,
        default=["float32", "bfloat16"],
        help="default: float32, bfloat16",
    )

    bench = commands.add_parser("bench", help="time normkit beside its peers and a plain copy")
    _add_bench_arguments(bench)

    options = parser.parse_args(arguments)
    # ONNX Runtime, a peer of `bench` and `check`, would report its use and write a device ID.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    module = options.command
    if module == "bench":
        _check_bench_options(options)
        module = "bench.run"
    importlib.import_module(f"normkit._command.{module}").main(options)
