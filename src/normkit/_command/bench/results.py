"""Defines the rows that the benchmark measures, and writes the file of `--json`.

The rows' keys are the file's format, which other programs read, so they must not be renamed.
"""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from typing import NotRequired, TypedDict, TypeVar

import torch
from rich.console import Console

from normkit import _files
from normkit._command import info
from normkit._command.bench.workloads import matches

FORMAT_VERSION = 1

RowT = TypeVar("RowT", bound=Mapping[str, object])

# A row is one workload in one pass. It is not a class, since "pass" is a keyword.
Row = TypedDict(
    "Row",
    {
        "workload": str,
        "source": str,
        "operator": str,
        "dtype": str,
        "elements": int,
        "bytes": int,  # This is the input's size.
        "pass": str,
        "moved": int,  # Any implementation must read and write this many bytes.
        "seconds": dict[str, float],  # The keys are the contenders.
        "floor": float,  # A copy takes these seconds for the bytes moved.
        "steady": bool,
        "error": float,
        "target": float | None,  # A chain should reach this speed-up over eager.
        "instructions": NotRequired[float],  # A GPU's forward pass runs this many for each element.
    },
)


class ModelRow(TypedDict):
    """A row measures one model in one mode and dtype. Paddle's rows have only the required keys."""

    model: str
    pretrained: bool
    mode: str
    dtype: str
    seconds: dict[str, float]  # Each contender has the median of its samples.
    samples: dict[str, list[float]]
    difference: float  # This is the largest difference from eager's output, over its largest value.
    # The norms take these seconds "before" and "after" `patch`.
    norms: NotRequired[dict[str, float]]
    outside: NotRequired[dict[str, float]]  # These seconds pass outside convolutions and the like.
    fused: NotRequired[int]  # The back end made this many calls and layers.
    left: NotRequired[int]  # The back end left this many norms to PyTorch.
    kept: NotRequired[dict[str, int]]  # These bytes are held between the two passes.
    peak: NotRequired[dict[str, int]]  # A step's tensors take these bytes at most.
    targets: NotRequired[dict[str, float]]  # These are the model's, if they apply to this row.


class PeakRow(TypedDict):
    """The peak memory of training one model."""

    model: str
    process_peak: dict[str, int]  # Each contender adds these bytes to what the process held.


class WeightsRow(TypedDict):
    workload: str
    seconds: dict[str, float]  # The keys are the contenders.


class ConvolutionRow(TypedDict):
    """One convolution with the steps around it. Each dict has the contenders as keys."""

    workload: str
    steps: list[str]
    seconds: dict[str, float]
    steady: bool
    errors: dict[str, float]  # This is the largest error, over the largest value in float64.


class ShardedRow(TypedDict):
    """The first rank's measurements at one image size. Each dict has the contenders as keys."""

    shape: Sequence[int]
    ranks: int
    seconds: dict[str, float]
    sent: dict[str, int]  # A rank hands this many bytes to collectives.
    peak: dict[str, int]


class FirstCallRow(TypedDict):
    call: str
    seconds: dict[str, float]  # The keys are the states of the kernel cache, "empty" and "warm".
    further: list[float]  # Each further variant takes these seconds.


def machine(device: str) -> dict[str, str]:
    if device == "cuda":
        return {**info.versions(), "processor": torch.cuda.get_device_name()}
    return {**info.versions(), **info.processor(), "threads": str(torch.get_num_threads())}


def save(options: argparse.Namespace, key: str, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes the rows under `key`, if `--json` names a file."""
    if not options.json:
        return
    results = {
        "format": FORMAT_VERSION,
        "device": options.device,
        "machine": machine(options.device),
        "reuse_memory": options.reuse_memory,
        key: rows,
    }
    _files.save_output(options.json, f"{json.dumps(results, indent=1)}\n".encode())


def collect(
    options: argparse.Namespace,
    console: Console,
    key: str,
    measurements: Mapping[str, Callable[[], RowT]],
) -> list[RowT]:
    """Takes the measurements whose names hold all of the command's words, and returns their rows.

    The rows are saved after each measurement, so that a long run that is cut short leaves them.
    """
    rows = []
    for name, measure in measurements.items():
        if matches(name, options.words):
            console.print(f"Measuring {name}", highlight=False)
            rows.append(measure())
            save(options, key, rows)
    if not rows:
        raise SystemExit(
            f"normkit bench: no name holds all of {options.words}: {list(measurements)}"
        )
    return rows
