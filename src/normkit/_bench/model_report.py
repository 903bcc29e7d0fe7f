"""The tables of `normkit bench --models`."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from normkit._bench.report import Row, judged, table_of, times, verdict
from normkit.torch._tools import timing

_SHOWN = {
    "normkit": "patch",
    "backend": "back end",
    "recompute": "with recompute",
    "checkpoint": "checkpointing",
    "compile": "Inductor",
    "backend+inductor": "both",
}
_CONVOLUTIONAL = (
    "ddpm",
    "vae-decoder",
    "bit",
    "resnet-50",
    "mobilenet-v2",
    "unet-3d",
    "convnext",
    "wan-decoder",
)
_OUTSIDE_GONE = 2 / 3
_BFLOAT16_INFERENCE = {"resnet-50": 1.35, "mobilenet-v2": 1.6, "unet-3d": 1.8, "ddpm": 1.12}
# How much less `recompute` should keep for backward.
_MEMORY_GONE = {"vae-decoder": 0.55, "ddpm": 0.45, "mobilenet-v2": 0.5, "unet-3d": 0.25}


def _is_slower(row: Row, name: str, than: str = "eager") -> bool:
    return "slower" in timing.verdict(row["samples"][than], row["samples"][name])


def _speedup(row: Row, name: str) -> str:
    if name not in row["seconds"]:
        return ""
    is_noise = timing.verdict(row["samples"]["eager"], row["samples"][name]) == "no difference"
    return "≈ " * is_noise + times(row["seconds"]["eager"] / row["seconds"][name])


def _gone(row: Row, key: str, name: str) -> float:
    return float(1 - row[key][name] / row[key]["eager"])


def _verdicts(row: Row) -> Iterator[str]:
    model, seconds = row["model"], row["seconds"]
    yield verdict("none left", not row["left"])
    yield verdict("not slower", not _is_slower(row, "backend"))
    if model in _CONVOLUTIONAL and row["outside"]:
        yield verdict(
            f"{_OUTSIDE_GONE:.0%} gone", _gone(row, "outside", "backend") >= _OUTSIDE_GONE
        )
    if "compile" in seconds:
        yield verdict(
            "not slower than Inductor", not _is_slower(row, "backend+inductor", "compile")
        )
    if (row["mode"], row["dtype"]) == ("inference", "bfloat16") and model in _BFLOAT16_INFERENCE:
        target = _BFLOAT16_INFERENCE[model]
        yield verdict(f"{target}×", seconds["eager"] / seconds["backend"] >= target)
    if "recompute" in seconds and model in _MEMORY_GONE:
        is_met = _gone(row, "kept", "recompute") >= _MEMORY_GONE[model]
        yield verdict(
            f"{_MEMORY_GONE[model]:.0%} less kept", is_met and not _is_slower(row, "recompute")
        )


def show(rows: Sequence[Row], console: Console, judges: bool) -> None:
    ways = [way for way in _SHOWN if any(way in row["seconds"] for row in rows)]
    headers = [_SHOWN[way] for way in ways]
    speed = table_of("Speed-up over eager", "model", "eager ms", *headers, "difference")
    title = (
        "The back end: norms, and time outside convolutions, matrix products, attention and pooling"
    )
    reach = table_of(title, "model", "fused", "left", "eager's share", "of that gone", "targets")
    memory = table_of("MiB kept for backward (and at the peak)", "model", "eager", *headers)
    for row in rows:
        name = f"{row['model']}{'' if row['pretrained'] else '*'}, {row['mode']}, {row['dtype']}"
        eager, outside = row["seconds"]["eager"], row.get("outside")
        speed.add_row(
            name,
            f"{eager * 1e3:.0f}",
            *(_speedup(row, way) for way in ways),
            f"{row['difference']:.0e}",
        )
        if outside is None:  # Paddle has no back end.
            continue
        shares = (outside["eager"] / eager, _gone(row, "outside", "backend")) if outside else ()
        cells = [f"{share:.0%}" for share in shares] or ["", ""]
        reach.add_row(name, str(row["fused"]), str(row["left"]), *cells, ", ".join(_verdicts(row)))
        if row["mode"] == "training":
            sizes = {
                way: f"{kept / 2**20:.0f} ({row['peak'][way] / 2**20:.0f})"
                for way, kept in row["kept"].items()
            }
            memory.add_row(name, *(sizes.get(way, "") for way in ("eager", *ways)))
    console.print(*(judged(table, judges) for table in (speed, reach, memory) if table.rows))
    console.print("* seeded random weights; ≈ no difference beyond the noise")
