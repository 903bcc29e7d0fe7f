"""Prints the tables of `normkit bench` for workloads, and has helpers for the other modes.

The project's speed targets are here too. Verdicts on them are printed only with `--targets`.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.table import Column, Table

from normkit._command.bench.contenders import FROM_PADDLE, PEERS
from normkit._command.bench.results import Row
from normkit._command.bench.workloads import BOTH, FORWARD, LARGE

# Ten times the elements may take this many times as long.
_SCALING_TARGET = 12
# A call on a tiny tensor may take this many microseconds more than PyTorch's own.
_OVERHEAD_TARGETS = {FORWARD: 1, BOTH: 10}
_TINY_ELEMENTS = 512
# In float32, the geometric mean of the time over the floor should stay within these. The second
# is for the workloads that `_HEAVY` matches by name, which arithmetic limits more than memory does.
_FLOOR_TARGET, _HEAVY_FLOOR_TARGET = 1.25, 1.8
_HEAVY = re.compile("act=|local_response|p=3")
# A 16-bit call may take this many times as long as in float32. In cache, fewer bytes gain nothing
# and rounding costs a little.
_16_BIT_TARGET, _16_BIT_CACHED_TARGET = 1, 1.2
_CACHED_BYTES = 16 << 20
# On a GPU, tensors of this size should reach this share of the copy's bandwidth.
_GPU_LARGE_BYTES, _GPU_SHARE = 32 << 20, 0.8
# A listed workload counts as a loss if it is this many times slower than a peer. A drawn one has
# the wider margin.
_NOISE, _RANDOM_MARGIN = 1.05, 1.1


def _speedup(row: Row, peer: str, ours: str = "normkit") -> float:
    return row["seconds"][peer] / row["seconds"][ours]


def _over_floor(row: Row) -> float:
    return row["seconds"]["normkit"] / row["floor"]


def _lead(row: Row) -> float:
    """Returns normkit's speed-up over the fastest peer."""
    return min(_speedup(row, peer) for peer in PEERS if peer in row["seconds"])


def table_of(title: str, first: str, *headers: str) -> Table:
    columns = (Column(header, justify="right") for header in headers)
    return Table(Column(first, overflow="fold"), *columns, title=title, box=box.SIMPLE_HEAD)


def judged(table: Table, with_targets: bool) -> Table:
    """Drops the columns whose header has "target", unless --targets was given."""
    table.columns = [c for c in table.columns if with_targets or "target" not in str(c.header)]
    return table


def verdict(target: str, is_met: bool) -> str:
    return f"{target} {'met' if is_met else 'missed'}"


def peak_verdict(peak: int, eager: int, less: float | None) -> str:
    """Says whether a peak is the share `less` under eager's, if there is such a target."""
    return verdict(f"{less:.0%} less", peak <= (1 - less) * eager) if less else ""


def times(value: float) -> str:
    return f"{value:.2f}×" if value < 10 else f"{value:.0f}×"


def _details(both_passes: Sequence[Row], name: str, on_gpu: bool) -> Table:
    """Returns the table with a line for each workload, in the pass of this name."""
    rows = [row for row in both_passes if row["pass"] == name]
    peers = [peer for peer in PEERS if any(peer in row["seconds"] for row in rows)]
    title = f"{name}: normkit beside a plain copy, and its speed-up over each peer"
    counted = ["instructions"] if any("instructions" in row for row in rows) else []
    floor = "of copy" if on_gpu else "floor"
    table = table_of(title, "workload", "ms", "GB/s", floor, *counted, *peers)
    for row in rows:
        count = f"{row['instructions']:.0f}" if "instructions" in row else ""
        table.add_row(
            row["workload"] + ("" if row["steady"] else " (unsteady)"),
            f"{row['seconds']['normkit'] * 1e3:.3f}",
            f"{row['moved'] / row['seconds']['normkit'] / 1e9:.0f}",
            f"{1 / _over_floor(row):.0%}" if on_gpu else times(_over_floor(row)),
            *([count] if counted else []),
            *(times(_speedup(row, peer)) if peer in row["seconds"] else "" for peer in peers),
        )
    return table


def _summary(rows: Sequence[Row]) -> Table:
    title = f"{BOTH}: geometric means of the steady rows above {LARGE:,} elements"
    table = table_of(title, "operator", "rows", "floor", "fastest peer", "eager")
    compared = [row for row in rows if row["pass"] == BOTH and "eager" in row["seconds"]]
    for operator in dict.fromkeys(row["operator"] for row in compared):
        own = [row for row in compared if row["operator"] == operator]
        table.add_row(
            operator,
            str(len(own)),
            times(geometric_mean(map(_over_floor, own))),
            times(geometric_mean(map(_lead, own))),
            times(geometric_mean(_speedup(row, "eager") for row in own)),
        )
    return table


def _verdicts(rows: Sequence[Row]) -> Table:
    """Returns the table of the targets that span all operators."""
    float32 = {(row["workload"], row["pass"]): row for row in rows if row["dtype"] == "float32"}
    plain: list[float] = []
    heavy: list[float] = []
    for row in float32.values():
        (heavy if _HEAVY.search(row["workload"]) else plain).append(_over_floor(row))
    cached: list[float] = []
    uncached: list[float] = []
    for row in rows:
        twin = float32.get((row["workload"].replace(row["dtype"], "float32"), row["pass"]))
        if "16" in row["dtype"] and twin is not None:
            ratio = row["seconds"]["normkit"] / twin["seconds"]["normkit"]
            (cached if twin["bytes"] < _CACHED_BYTES else uncached).append(ratio)
    title = f"Steady rows above {LARGE:,} elements, both passes"
    table = table_of(title, "measure", "found", "target")
    measures: list[tuple[str, Callable[[list[float]], float], list[float], float]] = [
        ("float32 over the floor, geometric mean", geometric_mean, plain, _FLOOR_TARGET),
        ("the same, with an activation or a power", geometric_mean, heavy, _HEAVY_FLOOR_TARGET),
        ("16-bit time over float32's, out of cache, worst", max, uncached, _16_BIT_TARGET),
        ("16-bit time over float32's, in cache, worst", max, cached, _16_BIT_CACHED_TARGET),
    ]
    for measure, summarize, values, target in measures:
        if values:
            found = summarize(values)
            table.add_row(measure, times(found), verdict(f"{target}×", found <= target))
    return table


def _overheads(rows: Sequence[Row]) -> Table:
    table = table_of("Microseconds for a call", "workload", "pass", "normkit", "eager", "target")
    for row in rows:
        ours, eager = (row["seconds"][name] * 1e6 for name in ("normkit", "eager"))
        margin = _OVERHEAD_TARGETS[row["pass"]]
        judgement = verdict(f"+{margin}", ours <= eager + margin)
        table.add_row(row["workload"], row["pass"], f"{ours:.0f}", f"{eager:.0f}", judgement)
    return table


def _from_paddle(rows: Sequence[Row]) -> Table:
    table = table_of(
        "Called from Paddle", "workload", "pass", "normkit ms", "Paddle ms", "speed-up"
    )
    counted = []
    for row in rows:
        seconds = row["seconds"]
        figures = [f"{seconds[FROM_PADDLE] * 1e3:.3f}"]
        if "paddle" in seconds:
            speedup = _speedup(row, "paddle", FROM_PADDLE)
            figures += [f"{seconds['paddle'] * 1e3:.3f}", times(speedup)]
            if row["pass"] == BOTH and row["steady"] and row["elements"] > LARGE:
                counted.append(speedup)
        table.add_row(row["workload"], row["pass"], *figures)
    if counted:
        table.caption = f"{BOTH}, geometric mean: {times(geometric_mean(counted))}"
    return table


def _chains(rows: Sequence[Row]) -> Table:
    """A chain should reach its target over eager, and be no slower than `torch.compile`."""
    peers = "eager", "compile"
    table = table_of(f"Chains, {BOTH}", "workload", *peers, "target")
    for row in rows:
        target = row["target"]
        assert target is not None
        speedups = {peer: _speedup(row, peer) for peer in peers if peer in row["seconds"]}
        reaches_target = "eager" in speedups and speedups["eager"] >= target
        loses_to_compile = "compile" in speedups and speedups["compile"] * _NOISE < 1
        figures = (times(speedups[peer]) if peer in speedups else "" for peer in peers)
        judgement = verdict(f"{target}×", reaches_target and not loses_to_compile)
        table.add_row(row["workload"], *figures, judgement)
    return table


def _short_name(workload: str) -> str:
    """Shortens a workload's name to its operator, steps and shape."""
    operator, shape, *details, _dtype, _layout = workload.removesuffix(" chain").split()
    # A detail is an attribute with its value, or a step's name.
    steps = [word for word in details if word.startswith("act=") or "=" not in word]
    parts = [operator, *(step.removeprefix("act=") for step in steps)]
    return f"{' + '.join(parts)} {shape}"


def show_quick(rows: Sequence[Row], console: Console, machine: dict[str, str]) -> None:
    title = "Milliseconds for a forward and a backward pass"
    table = table_of(title, "operator and shape", "normkit", "PyTorch", "a copy", "speed-up")
    for row in rows:
        if row["pass"] != BOTH:
            continue
        seconds = row["seconds"]
        has_eager = "eager" in seconds
        table.add_row(
            _short_name(row["workload"]),
            f"{seconds['normkit'] * 1e3:.1f}",
            f"{seconds['eager'] * 1e3:.1f}" if has_eager else "",
            f"{row['floor'] * 1e3:.1f}",
            times(_speedup(row, "eager")) if has_eager else "",
        )
    shown = (f"{name} {machine[name]}" for name in ("torch", "threads") if name in machine)
    console.print(table, "A copy moves the same bytes and computes nothing: that is the limit.")
    console.print(", ".join([rows[0]["dtype"], machine["processor"], *shown]), highlight=False)


def show(rows: Sequence[Row], console: Console, on_gpu: bool, with_targets: bool) -> None:
    console.print(_details(rows, FORWARD, on_gpu), _details(rows, BOTH, on_gpu))
    if from_paddle := [row for row in rows if FROM_PADDLE in row["seconds"]]:
        console.print(_from_paddle(from_paddle))
    steady = [row for row in rows if row["steady"] and row["elements"] > LARGE]
    plain = [row for row in steady if not row.get("target")]
    chains = [row for row in steady if row.get("target") and row["pass"] == BOTH]
    if with_targets and chains:
        console.print(_chains(chains))
    if on_gpu and with_targets:
        large = [row for row in steady if row["bytes"] >= _GPU_LARGE_BYTES]
        met = sum(1 / _over_floor(row) >= _GPU_SHARE for row in large)
        console.print(f"{met} of {len(large)} large rows reach {_GPU_SHARE:.0%} of copy bandwidth.")
    if not on_gpu:
        tiny = [r for r in rows if r["elements"] <= _TINY_ELEMENTS and "eager" in r["seconds"]]
        tables = _summary(plain), _verdicts(plain), _overheads(tiny)
        console.print(*(judged(table, with_targets) for table in tables if table.rows))
    for row in steady:
        if any(peer in row["seconds"] for peer in PEERS) and _lead(row) * _NOISE < 1:
            console.print(
                f"Slower than a peer ({_lead(row):.2f}×): {row['workload']}, {row['pass']}"
            )
    if unsteady := sum(not row["steady"] for row in rows):
        console.print(f"No verdict on {unsteady} rows: the copy's own timing was unsteady.")


def show_random(rows: Sequence[Row], console: Console, on_gpu: bool) -> None:
    console.print(_details(rows, FORWARD, on_gpu), _details(rows, BOTH, on_gpu))
    steady = [r for r in rows if r["steady"] and r["elements"] > LARGE and "eager" in r["seconds"]]
    losses = [row for row in steady if _speedup(row, "eager") * _RANDOM_MARGIN < 1]
    for row in losses:
        console.print(
            f"Slower than eager ({_speedup(row, 'eager'):.2f}×): {row['workload']}, {row['pass']}"
        )
    if steady:
        console.print(
            f"{len(losses)} of {len(steady)} steady rows above {LARGE:,} elements are more than "
            f"{_RANDOM_MARGIN - 1:.0%} slower than eager. The geometric mean is "
            f"{times(geometric_mean(_speedup(row, 'eager') for row in steady))}."
        )


def show_scaling(rows: Sequence[Row], console: Console, with_targets: bool) -> None:
    title = "The time for ten times the elements"
    table = table_of(title, "larger workload", "pass", "normkit", "copy", "target")
    for name in FORWARD, BOTH:
        for small, large in itertools.pairwise(row for row in rows if row["pass"] == name):
            if large["elements"] == 10 * small["elements"]:
                ours = large["seconds"]["normkit"] / small["seconds"]["normkit"]
                copy = large["seconds"]["copy"] / small["seconds"]["copy"]
                judgement = verdict(f"{_SCALING_TARGET}×", ours <= _SCALING_TARGET)
                if not (small["steady"] and large["steady"]):
                    judgement = "unsteady"
                table.add_row(large["workload"], name, f"{ours:.1f}×", f"{copy:.1f}×", judgement)
    console.print(judged(table, with_targets))
