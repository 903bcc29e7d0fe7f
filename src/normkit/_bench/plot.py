"""Each contender's distance from the floor."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from normkit._bench.contenders import BOTH, FORWARD, PEERS


def save_plot(results: dict[str, Any], path: str) -> None:
    names = list(dict.fromkeys(row["workload"] for row in results["rows"]))
    figure = Figure(figsize=(12, 1.6 + 0.15 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), (FORWARD, BOTH), strict=True):
        for index, contender in enumerate(["normkit", *PEERS]):
            rows = [r for r in results["rows"] if r["pass"] == name and contender in r["seconds"]]
            if rows:
                distances = [row["seconds"][contender] / row["floor"] for row in rows]
                places = [names.index(row["workload"]) for row in rows]
                style = {"color": f"C{index}", "marker": "osD^v"[index], "s": 14}
                axes.scatter(distances, places, label=contender, **style)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=name, xlabel="time over the copy floor (lower is better)")
        axes.set_yticks(range(len(names)), names, fontsize=7)
        axes.set_ylim(len(names), -1)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
        axes.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper right", ncols=5)
    figure.savefig(path, dpi=110)
