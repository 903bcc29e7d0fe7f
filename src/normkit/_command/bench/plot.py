"""`--plot` draws the workloads' distances from the floor, or the models' speed-ups over eager."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, mode

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from normkit import _files
from normkit._command.bench.contenders import PEERS
from normkit._command.bench.results import ModelRow, Row
from normkit._command.bench.workloads import BOTH, FORWARD, LARGE

_CONTENDERS = "normkit", *PEERS
_MARKERS = "osD^v"
# Each contender has a label and a colour.
_MODEL_WAYS = {
    "backend": ("normkit", "#1f5fa8"),
    "freeze": ("normkit, frozen", "#7fb2e5"),
    "channels_last": ("eager, channels-last", "#7fb685"),
    "compile": ("Inductor", "#e08a1e"),
    "compile+freezing": ("Inductor, frozen", "#f3c98b"),
    "onnxruntime": ("ONNX Runtime", "#8c8c8c"),
    "openvino": ("OpenVINO", "#404040"),
}


def save_plot(rows: Sequence[Row], path: str) -> None:
    """Draws each contender's time over the floor: a dot for each workload, a bar for the mean."""
    rows = [row for row in rows if row["elements"] > LARGE] or rows
    operators = list(dict.fromkeys(row["operator"] for row in rows))
    figure = Figure(figsize=(10, 1.4 + 0.6 * len(operators)), layout="constrained")
    handles = {}
    for axes, name in zip(figure.subplots(1, 2, sharey=True), (FORWARD, BOTH), strict=True):
        for band, operator in enumerate(operators):
            axes.axhspan(band - 0.5, band + 0.5, color="0.95" if band % 2 else "1", zorder=0)
            own = [row for row in rows if (row["operator"], row["pass"]) == (operator, name)]
            for index, contender in enumerate(_CONTENDERS):
                timed = [row for row in own if contender in row["seconds"]]
                if distances := [row["seconds"][contender] / row["floor"] for row in timed]:
                    place = band + (index + 1) / (len(_CONTENDERS) + 1) - 0.5
                    handles[contender] = axes.scatter(
                        distances,
                        [place] * len(timed),
                        color=f"C{index}",
                        marker=_MARKERS[index],
                        s=12,
                        alpha=0.7,
                    )
                    axes.scatter(geometric_mean(distances), place, color="black", marker="|", s=70)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=name, xlabel="time over the copy floor (lower is better)")
        axes.set_yticks(range(len(operators)), [name.replace("_", " ") for name in operators])
        axes.set_ylim(len(operators) - 0.5, -0.5)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    figure.legend(handles.values(), handles, loc="outside upper right", ncols=len(handles))
    _save(figure, path)


def save_model_plot(rows: Sequence[ModelRow], machine: Mapping[str, str], path: str) -> None:
    """Draws a group of bars for each row. The rows that gain the most come first."""
    rows = [row for row in rows if "backend" in row["seconds"]]  # Paddle has no back end.
    if not rows:
        raise SystemExit("normkit bench: --plot draws only PyTorch's models")
    rows.sort(key=lambda row: row["seconds"]["backend"] / row["seconds"]["eager"])
    ways = [way for way in _MODEL_WAYS if any(way in row["seconds"] for row in rows)]
    figure = Figure(figsize=(max(2 + 0.6 * len(rows), 7), 4.2), layout="constrained")
    axes = figure.subplots()
    for index, way in enumerate(ways):
        width = 0.8 / len(ways)
        heights = {
            place - 0.4 + (index + 0.5) * width: row["seconds"]["eager"] / row["seconds"][way]
            for place, row in enumerate(rows)
            if way in row["seconds"]
        }
        label, color = _MODEL_WAYS[way]
        axes.bar(list(heights), list(heights.values()), width, label=label, color=color)
    # The title has the commonest mode and dtype, and a name has only what differs from them.
    usual = [mode(row["mode"] for row in rows), mode(row["dtype"] for row in rows)]
    names = [
        ", ".join([row["model"], *(own for own in (row["mode"], row["dtype"]) if own not in usual)])
        for row in rows
    ]
    title = [*usual, machine["processor"]]
    if "threads" in machine:
        title.append(f"{machine['threads']} threads")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), names, rotation=35, horizontalalignment="right")
    axes.set(
        title=", ".join(title), ylabel="speed-up over eager PyTorch", xlim=(-0.6, len(rows) - 0.4)
    )
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside lower center", ncols=min(len(ways), 4))
    _save(figure, path)


def _save(figure: Figure, path: str) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=Path(path).suffix[1:] or None, dpi=110)
    _files.save_output(path, image.getvalue())
