"""The benchmark's tables."""

import itertools
import re
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from normkit._bench.contenders import BOTH, FORWARD, FROM_PADDLE, PEERS
from normkit._bench.workloads import LARGE

Row = dict[str, Any]

# The geometric mean to reach against PyTorch eager, forward plus backward.
_TARGETS = {
    "group_norm": 4,
    "local_response_norm": 50,
    "renorm": 30,
    "weight_norm": 3,
    "layer_norm": 2,
    "rms_norm": 15,
    "instance_norm": 3,
    "batch_norm": 3,
}
_PADDLE_TARGET, _LEAD_TARGET, _SCALING_TARGET, _REUSED_TARGET = 15, 3, 12, 1.3
# Microseconds that a call on a tiny tensor may take beyond PyTorch's own.
_OVERHEAD_TARGETS, _TINY = {FORWARD: 5, BOTH: 15}, 512
_HEAVY = re.compile("act=|local_response|p=3")
_FLOOR_TARGETS = ("plain", 1.5, 3), ("with an activation or a power", 2.5, 5)
_16_BIT_TARGETS, _CACHED_BYTES = (("out of cache", 1), ("in cache", 1.2)), 16 << 20
# On a GPU, tensors of this size should reach this share of the copy's bandwidth.
_GPU_LARGE_BYTES, _GPU_SHARE = 32 << 20, 0.8
_NOISE, _RANDOM_MARGIN = 1.05, 1.1


def _speedup(row: Row, peer: str, ours: str = "normkit") -> float:
    return float(row["seconds"][peer] / row["seconds"][ours])


def _over_floor(row: Row) -> float:
    return float(row["seconds"]["normkit"] / row["floor"])


def _lead(row: Row) -> float:
    """The speed-up over the fastest peer."""
    return min(_speedup(row, peer) for peer in PEERS if peer in row["seconds"])


def table_of(title: str, first: str, *headers: str) -> Table:
    columns = (Column(header, justify="right") for header in headers)
    return Table(Column(first, overflow="fold"), *columns, title=title, box=box.SIMPLE_HEAD)


def judged(table: Table, judges: bool) -> Table:
    """The columns whose header has "target" are shown only with --targets."""
    table.columns = [c for c in table.columns if judges or "target" not in str(c.header)]
    return table


def verdict(target: str, is_met: bool) -> str:
    return f"{target} {'met' if is_met else 'missed'}"


def times(value: float) -> str:
    return f"{value:.2f}×" if value < 10 else f"{value:.0f}×"


def _details(rows: Sequence[Row], name: str, on_gpu: bool) -> Table:
    peers = [peer for peer in PEERS if any(peer in row["seconds"] for row in rows)]
    title = f"{name}: normkit beside a plain copy, and its speed-up over each peer"
    table = table_of(title, "workload", "ms", "GB/s", "of copy" if on_gpu else "floor", *peers)
    for row in rows:
        table.add_row(
            row["workload"] + ("" if row["steady"] else " (unsteady)"),
            f"{row['seconds']['normkit'] * 1e3:.3f}",
            f"{row['moved'] / row['seconds']['normkit'] / 1e9:.0f}",
            f"{1 / _over_floor(row):.0%}" if on_gpu else times(_over_floor(row)),
            *(times(_speedup(row, peer)) if peer in row["seconds"] else "" for peer in peers),
        )
    return table


def _summary(rows: Sequence[Row], is_reused: bool) -> Table:
    title = f"{BOTH}: geometric means of the steady rows above {LARGE:,} elements"
    table = table_of(title, "operator", "rows", "floor", "fastest peer", "eager", "target")
    for operator, usual in _TARGETS.items():
        target = _REUSED_TARGET if is_reused else usual
        own = [r for r in rows if r["operator"] == operator and "eager" in r["seconds"]]
        if own:
            eager = geometric_mean(_speedup(row, "eager") for row in own)
            table.add_row(
                operator,
                str(len(own)),
                times(geometric_mean(map(_over_floor, own))),
                times(geometric_mean(map(_lead, own))),
                times(eager),
                verdict(f"{target}×", eager >= target),
            )
    return table


def _verdicts(rows: Sequence[Row]) -> Table:
    """The targets that span operators."""
    table = table_of(
        f"Steady rows above {LARGE:,} elements, both passes", "measure", "found", "target"
    )

    def add(
        measure: str, summarize: Any, values: list[float], target: float, at_most: bool = True
    ) -> None:
        if values:
            found = summarize(values)
            is_met = found <= target if at_most else found >= target
            table.add_row(measure, times(found), verdict(f"{target}×", is_met))

    leads = [_lead(row) for row in rows if any(peer in row["seconds"] for peer in PEERS)]
    add("over the fastest peer, geometric mean", geometric_mean, leads, _LEAD_TARGET, at_most=False)
    wide = {(row["workload"], row["pass"]): row for row in rows if row["dtype"] == "float32"}
    for is_heavy, (kind, mean, worst) in enumerate(_FLOOR_TARGETS):
        floors = [
            _over_floor(r) for r in wide.values() if bool(_HEAVY.search(r["workload"])) == is_heavy
        ]
        add(f"float32 over the floor, {kind}, geometric mean", geometric_mean, floors, mean)
        add(f"float32 over the floor, {kind}, worst", max, floors, worst)
    for is_cached, (kind, target) in enumerate(_16_BIT_TARGETS):
        ratios = [
            row["seconds"]["normkit"] / twin["seconds"]["normkit"]
            for row in rows
            if "16" in row["dtype"]
            and (twin := wide.get((row["workload"].replace(row["dtype"], "float32"), row["pass"])))
            and (twin["bytes"] < _CACHED_BYTES) == is_cached
        ]
        add(f"16-bit time over float32's, {kind}, worst", max, ratios, target)
    return table


def _overheads(rows: Sequence[Row]) -> Table:
    table = table_of("Microseconds for a call", "workload", "pass", "normkit", "eager", "target")
    for row in rows:
        ours, eager = (row["seconds"][name] * 1e6 for name in ("normkit", "eager"))
        margin = _OVERHEAD_TARGETS[row["pass"]]
        judgement = verdict(f"+{margin}", ours <= eager + margin)
        table.add_row(row["workload"], row["pass"], f"{ours:.0f}", f"{eager:.0f}", judgement)
    return table


def _show_paddle(rows: Sequence[Row], console: Console, judges: bool) -> None:
    table = table_of(
        "Called from Paddle", "workload", "pass", "normkit ms", "Paddle ms", "speed-up"
    )
    both = []
    for row in rows:
        seconds, has_peer = row["seconds"], "paddle" in row["seconds"]
        gain = _speedup(row, "paddle", FROM_PADDLE) if has_peer else 0
        stock = [f"{seconds['paddle'] * 1e3:.3f}", times(gain)] if has_peer else []
        table.add_row(row["workload"], row["pass"], f"{seconds[FROM_PADDLE] * 1e3:.3f}", *stock)
        if has_peer and row["pass"] == BOTH and row["steady"] and row["elements"] > LARGE:
            both.append(gain)
    if both:
        mean = geometric_mean(both)
        judgement = f" (target {verdict(f'{_PADDLE_TARGET}×', mean >= _PADDLE_TARGET)})"
        table.caption = f"{BOTH}, geometric mean: {times(mean)}" + judgement * judges
    console.print(table)


def _chains(rows: Sequence[Row]) -> Table:
    table = table_of(f"Chains, {BOTH}", "workload", "eager", "compile", "target")
    for row in rows:
        gains = [
            _speedup(row, peer) if peer in row["seconds"] else None for peer in ("eager", "compile")
        ]
        is_met = (gains[0] or 0) >= row["target"] and (gains[1] or 1) * _NOISE >= 1
        cells = (times(gain) if gain else "" for gain in gains)
        table.add_row(row["workload"], *cells, verdict(f"{row['target']}×", is_met))
    return table


def show_quick(rows: Sequence[Row], console: Console, machine: dict[str, str]) -> None:
    title = "Milliseconds for a forward and a backward pass"
    table = table_of(title, "operator and shape", "normkit", "PyTorch", "a copy", "speed-up")
    for row in (row for row in rows if row["pass"] == BOTH):
        seconds, words = row["seconds"], row["workload"].split()
        steps = [w.removeprefix("act=") for w in words[2:-2] if w.startswith("act=") or w.isalpha()]
        name = " + ".join([words[0], *(step for step in steps if step != "planar")])
        eager = (
            [f"{seconds['eager'] * 1e3:.1f}", times(_speedup(row, "eager"))]
            if "eager" in seconds
            else ["", ""]
        )
        table.add_row(
            f"{name} {words[1]}",
            f"{seconds['normkit'] * 1e3:.1f}",
            eager[0],
            f"{row['floor'] * 1e3:.1f}",
            eager[1],
        )
    shown = (f"{name} {machine[name]}" for name in ("torch", "threads") if name in machine)
    console.print(table, "A copy moves the same bytes and computes nothing: that is the limit.")
    console.print(", ".join([rows[0]["dtype"], machine["processor"], *shown]), highlight=False)


def show(
    rows: Sequence[Row],
    console: Console,
    on_gpu: bool,
    judges: bool = False,
    is_reused: bool = False,
) -> None:
    for name in FORWARD, BOTH:
        console.print(_details([row for row in rows if row["pass"] == name], name, on_gpu))
    if from_paddle := [row for row in rows if FROM_PADDLE in row["seconds"]]:
        _show_paddle(from_paddle, console, judges)
    steady = [row for row in rows if row["steady"] and row["elements"] > LARGE]
    plain = [row for row in steady if not row.get("target")]
    if judges and (chains := [row for row in steady if row.get("target") and row["pass"] == BOTH]):
        console.print(_chains(chains))
    if on_gpu and judges:
        large = [row for row in steady if row["bytes"] >= _GPU_LARGE_BYTES]
        met = sum(1 / _over_floor(row) >= _GPU_SHARE for row in large)
        console.print(f"{met} of {len(large)} large rows reach {_GPU_SHARE:.0%} of copy bandwidth.")
    if not on_gpu:
        tables = [
            _summary([row for row in plain if row["pass"] == BOTH], is_reused),
            _verdicts(plain),
        ]
        tables.append(
            _overheads([r for r in rows if r["elements"] <= _TINY and "eager" in r["seconds"]])
        )
        console.print(*(judged(table, judges) for table in tables if table.rows))
    for row in steady:
        if any(peer in row["seconds"] for peer in PEERS) and _lead(row) * _NOISE < 1:
            console.print(
                f"Slower than a peer ({_lead(row):.2f}×): {row['workload']}, {row['pass']}"
            )
    if unsteady := sum(not row["steady"] for row in rows):
        console.print(f"No verdict on {unsteady} rows: the copy's own timing was unsteady.")


def show_random(rows: Sequence[Row], console: Console, on_gpu: bool) -> None:
    for name in FORWARD, BOTH:
        console.print(_details([row for row in rows if row["pass"] == name], name, on_gpu))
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


def show_scaling(rows: Sequence[Row], console: Console, judges: bool) -> None:
    title = "The time for ten times the elements"
    table = table_of(title, "larger workload", "pass", "normkit", "copy", "target")
    for name in FORWARD, BOTH:
        for small, large in itertools.pairwise(row for row in rows if row["pass"] == name):
            if large["elements"] == 10 * small["elements"]:
                ours, copy = (
                    large["seconds"][c] / small["seconds"][c] for c in ("normkit", "copy")
                )
                judgement = verdict(f"{_SCALING_TARGET}×", ours <= _SCALING_TARGET)
                is_steady = small["steady"] and large["steady"]
                cells = f"{ours:.1f}×", f"{copy:.1f}×", judgement if is_steady else "unsteady"
                table.add_row(large["workload"], name, *cells)
    console.print(judged(table, judges))
