"""The tables of `normkit bench --models`: speed, what the back end reaches, and memory."""

from collections.abc import Iterator, Mapping, Sequence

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
# The share of the time outside convolutions that the back end should save.
_OUTSIDE_GONE = 2 / 3
# The back end's speed-up over eager in inference, by dtype.
_INFERENCE = {"float32": {"convnext-v2": 1.5, "styletts2-block": 1.25}}
# Frozen, these should beat frozen Inductor, and take at most this much of ONNX Runtime's time.
_SERVED, _OF_ONNX_RUNTIME = ("resnet-50", "mobilenet-v2"), 1.1


def _is_slower(row: ModelRow, name: str, than: str = "eager") -> bool:
    return "slower" in timing.verdict(row["samples"][than], row["samples"][name])


def _speedup(row: ModelRow, name: str) -> str:
    if name not in row["seconds"]:
        return ""
    is_noise = timing.verdict(row["samples"]["eager"], row["samples"][name]) == "no difference"
    speedup = times(row["seconds"]["eager"] / row["seconds"][name])
    return f"≈ {speedup}" if is_noise else speedup


def _gone(amounts: Mapping[str, float], name: str) -> float:
    """The share of eager's time or memory that this contender saves."""
    return 1 - amounts[name] / amounts["eager"]


def _verdicts(row: ModelRow) -> Iterator[str]:
    model, seconds = row["model"], row["seconds"]
    yield verdict("none left", not row["left"])
    yield verdict("not slower", not _is_slower(row, "backend"))
    if row["outside"]:
        yield verdict(
            f"{_OUTSIDE_GONE:.0%} gone", _gone(row["outside"], "backend") >= _OUTSIDE_GONE
        )
    if "compile" in seconds:
        yield verdict("not slower than Inductor", not _is_slower(row, "backend", "compile"))
    if row["mode"] == "inference" and (target := _INFERENCE.get(row["dtype"], {}).get(model)):
        yield verdict(f"{target}×", seconds["eager"] / seconds["backend"] >= target)
    if model in _SERVED and "compile+freezing" in seconds:
        yield verdict("ahead of frozen Inductor", seconds["freeze"] < seconds["compile+freezing"])
    if model in _SERVED and "onnxruntime" in seconds:
        is_near = seconds["freeze"] <= _OF_ONNX_RUNTIME * seconds["onnxruntime"]
        yield verdict("near ONNX Runtime", is_near)
    if "recompute" in seconds:
        yield verdict("not slower with recompute", not _is_slower(row, "recompute"))


def show(rows: Sequence[ModelRow], console: Console, with_targets: bool) -> None:
    ways = [way for way in _HEADERS if any(way in row["seconds"] for row in rows)]
    headers = [_HEADERS[way] for way in ways]
    speed = table_of("Speed-up over eager", "model", "eager ms", *headers, "difference")
    title = (
        "The back end: norms, and time outside convolutions, matrix products, attention and pooling"
    )
    reach = table_of(title, "model", "fused", "left", "eager's share", "of that gone", "targets")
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
        if row["outside"]:  # It is measured only on the CPU.
            share = f"{row['outside']['eager'] / eager:.0%}"
            gone = f"{_gone(row['outside'], 'backend'):.0%}"
        verdicts = ", ".join(_verdicts(row))
        reach.add_row(name, str(row["fused"]), str(row["left"]), share, gone, verdicts)
        if row["mode"] == "training":
            sizes = {
                way: f"{kept / 2**20:.0f} ({row['peak'][way] / 2**20:.0f})"
                for way, kept in row["kept"].items()
            }
            memory.add_row(name, *(sizes.get(way, "") for way in ("eager", *ways)))
    console.print(*(judged(table, with_targets) for table in (speed, reach, memory) if table.rows))
    console.print("* seeded random weights; ≈ no difference beyond the noise")
