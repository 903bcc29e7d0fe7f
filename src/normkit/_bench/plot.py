"""Each contender's distance from the floor: a dot for each workload, and a bar at their mean."""

from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from normkit._bench.contenders import BOTH, FORWARD, PEERS
from normkit._bench.workloads import LARGE

_CONTENDERS = "normkit", *PEERS


def save_plot(results: dict[str, Any], path: str) -> None:
    rows = [row for row in results["rows"] if row["elements"] > LARGE] or results["rows"]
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
                    style = {"color": f"C{index}", "marker": "osD^v"[index], "s": 12, "alpha": 0.7}
                    handles[contender] = axes.scatter(distances, [place] * len(timed), **style)
                    axes.scatter(geometric_mean(distances), place, color="black", marker="|", s=70)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=name, xlabel="time over the copy floor (lower is better)")
        axes.set_yticks(range(len(operators)), [name.replace("_", " ") for name in operators])
        axes.set_ylim(len(operators) - 0.5, -0.5)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    figure.legend(handles.values(), handles, loc="outside upper right", ncols=len(handles))
    figure.savefig(path, dpi=110)
