"""Prints the tables of `normkit bench --models`: speed, what the back end reaches, and memory."""

from collections.abc import Sequence

from rich.console import Console

from normkit._command.bench.report import judged, table_of, times, verdict
from normkit._command.bench.results import ModelRow
from normkit.torch._tools import timing

_HEADERS = {
    "normkit": "patch",
    "backend": "back end",
    "freeze": "frozen",
    "recompute": "with recompute",
    "checkpoint": "checkpointing",
    "compile": "Inductor",
    "backend+inductor": "both",
    "compile+freezing": "frozen Inductor",
    "onnxruntime": "ONNX Runtime",
    "to_static": "to_static",
    "normkit+to_static": "patch, to_static",
}


def _comparison(row: ModelRow, name: str) -> str:
    return timing.verdict(row["samples"]["eager"], row["samples"][name])


def _speedup(row: ModelRow, name: str) -> str:
    if name not in row["seconds"]:
        return ""
    speedup = times(row["seconds"]["eager"] / row["seconds"][name])
    return f"≈ {speedup}" if _comparison(row, name) == "no difference" else speedup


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
        name = f"{row['model']}{'' if row['pretrained'] else '*'}, {row['mode']}, {row['dtype']}"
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
    console.print(*(judged(table, with_targets) for table in (speed, reach, memory) if table.rows))
    console.print("* seeded random weights; ≈ no difference beyond the noise")
