"""Prints the tables of `normkit bench --models`: speed, what the back end reaches, and memory."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from normkit._command.bench.report import judged, peak_verdict, table_of, times, verdict
from normkit._command.bench.results import ModelRow
from normkit._command.bench.serving import ENGINES
from normkit.torch._tools import timing

_HEADERS = {
    "normkit": "patch",
    "backend": "back end",
    "freeze": "frozen",
    "recompute": "with recompute",
    "checkpoint": "checkpointing",
    "channels_last": "channels-last",
    "compile": "Inductor",
    "backend+inductor": "both",
    "compile+freezing": "frozen Inductor",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "to_static": "to_static",
    "normkit+to_static": "patch, to_static",
}


def _name(row: ModelRow) -> str:
    return f"{row['model']}{'' if row['pretrained'] else '*'}, {row['mode']}, {row['dtype']}"


def _comparison(row: ModelRow, name: str) -> str:
    return timing.verdict(row["samples"]["eager"], row["samples"][name])


def _speedup(row: ModelRow, name: str) -> str:
    if name not in row["seconds"]:
        return ""
    speedup = times(row["seconds"]["eager"] / row["seconds"][name])
    return f"≈ {speedup}" if _comparison(row, name) == "no difference" else speedup


def _ratio_cells(ratio: float, target: float | None) -> tuple[str, str]:
    return times(ratio), verdict(f"{target:g}×", ratio >= target) if target else ""


def _inference(rows: Sequence[ModelRow]) -> Table:
    headers = "faster engine", "frozen over it", "target", "unfrozen over frozen", "target"
    peaks = "MiB eager", "MiB back end", "MiB frozen"
    table = table_of(
        "Inference: speed, and the peak of a call's tensors", "model", *headers, *peaks
    )
    for row in rows:
        seconds, targets, peak = row["seconds"], row.get("targets", {}), row.get("peak", {})
        if "freeze" not in seconds:
            continue
        against_engine = "", "", ""
        if engines := [engine for engine in ENGINES if engine in seconds]:
            faster = min(engines, key=lambda engine: seconds[engine])
            lead = seconds[faster] / seconds["freeze"]
            against_engine = _HEADERS[faster], *_ratio_cells(lead, targets.get("over_engines"))
        unfrozen = _ratio_cells(seconds["freeze"] / seconds["backend"], targets.get("unfrozen"))
        sizes = (f"{peak[way] / 2**20:.1f}" for way in ("eager", "backend", "freeze") if peak)
        table.add_row(_name(row), *against_engine, *unfrozen, *sizes)
    return table


def _training(rows: Sequence[ModelRow]) -> Table:
    title = "Training with the back end: speed, and the peak of a step's tensors"
    table = table_of(title, "model", "over eager", "target", "peak of eager's", "target")
    for row in rows:
        seconds, targets, peak = row["seconds"], row.get("targets", {}), row.get("peak", {})
        if row["mode"] != "training" or "backend" not in peak:
            continue
        table.add_row(
            _name(row),
            *_ratio_cells(seconds["eager"] / seconds["backend"], targets.get("training")),
            f"{peak['backend'] / peak['eager']:.0%}",
            peak_verdict(peak["backend"], peak["eager"], targets.get("less_peak")),
        )
    return table


def show(rows: Sequence[ModelRow], console: Console, with_targets: bool) -> None:
    ways = [way for way in _HEADERS if any(way in row["seconds"] for row in rows)]
    headers = [_HEADERS[way] for way in ways]
    speed = table_of("Speed-up over eager", "model", "eager ms", *headers, "difference")
    title = (
        "The back end: norms, and time outside convolutions, matrix products, attention and pooling"
    )
    reach = table_of(title, "model", "fused", "left", "eager's share", "of that gone", "target")
    memory = table_of(
        "MiB of tensors kept for backward (and at the peak)", "model", "eager", *headers
    )
    for row in rows:
        name = _name(row)
        eager = row["seconds"]["eager"]
        speed.add_row(
            name,
            f"{eager * 1e3:.0f}",
            *(_speedup(row, way) for way in ways),
            f"{row['difference']:.0e}",
        )
        if "outside" not in row:  # Paddle has no back end.
            continue
        share = gone = ""
        if row["outside"]:  # The time outside convolutions is measured only on the CPU.
            share = f"{row['outside']['eager'] / eager:.0%}"
            gone = f"{1 - row['outside']['backend'] / row['outside']['eager']:.0%}"
        judgement = verdict("not slower", "slower" not in _comparison(row, "backend"))
        reach.add_row(name, str(row["fused"]), str(row["left"]), share, gone, judgement)
        if row["mode"] == "training":
            sizes = {
                way: f"{kept / 2**20:.0f} ({row['peak'][way] / 2**20:.0f})"
                for way, kept in row["kept"].items()
            }
            memory.add_row(name, *(sizes.get(way, "") for way in ("eager", *ways)))
    tables = speed, _inference(rows), _training(rows), reach, memory
    console.print(*(judged(table, with_targets) for table in tables if table.rows))
    console.print("* seeded random weights; ≈ no difference beyond the noise")
