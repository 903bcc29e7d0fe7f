"""The report."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table

from normkit._explain import timing

EAGER, PATCH = "eager", "patch"


class Kind(NamedTuple):
    """Norm calls that differ only in their data."""

    op: Any
    place: str
    shape: Sequence[int]
    dtype: str
    layout: str
    path: str
    calls: int
    seconds: Mapping[str, float]  # for all of them, "before" and "after"


def show(parts: Iterable[Any]) -> str:
    console = Console(file=(file := io.StringIO()), width=160, highlight=False, markup=False)
    console.print(*parts, sep="\n")
    print(text := "\n".join(line.rstrip() for line in file.getvalue().splitlines()))
    return text


def _table(*texts: str, numbers: Sequence[str]) -> Table:
    columns = (
        *(Column(header, overflow="fold") for header in texts),
        *(Column(header, justify="right") for header in numbers),
    )
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def whole_model(
    samples: Mapping[str, Sequence[float]], has_backward: bool, kept: Mapping[str, Sequence[int]]
) -> Iterator[Any]:
    """`kept` may have each way's bytes between the passes, and those with `recompute`."""
    yield f"The whole model, {'forward and backward' if has_backward else 'forward'}:"
    memory = ("MiB kept for backward", "with recompute()") * bool(kept)
    table = _table("way", numbers=("ms", "against eager", *memory))
    for way, seconds in timing.medians(samples).items():
        compared = "" if way == EAGER else timing.verdict(samples[EAGER], samples[way])
        sizes = (f"{size / 2**20:.1f}" for size in kept.get(way, ()))
        table.add_row(way, f"{seconds * 1e3:.2f}", compared, *sizes)
    yield table


def norms(
    kinds: Sequence[Kind], whole: float, left: Mapping[tuple[str, str], int]
) -> Iterator[Any]:
    """`left` counts the modules that `patch` leaves, by class and reason."""
    numbers = "calls", "before ms", "after ms", "share"
    table = _table("norm", "first in", "shape", "layout", "path", numbers=numbers)
    for kind in sorted(kinds, key=lambda kind: -kind.seconds["before"]):
        activation = getattr(kind.op, "activation", None)
        name = activation[0] if isinstance(activation, tuple) else activation
        table.add_row(
            kind.op.name + (f" + {name}" if name else ""),
            kind.place,
            f"{'x'.join(map(str, kind.shape))} {kind.dtype}",
            kind.layout,
            kind.path,
            str(kind.calls),
            *(f"{kind.seconds[when] * 1e3:.3f}" for when in ("before", "after")),
            f"{kind.seconds['before'] / whole:.1%}",
        )
    share = sum(kind.seconds["before"] for kind in kinds) / whole
    reached = (
        f"The norms that patch reaches are {share:.1%} of eager's time. Each kind, timed alone:"
    )
    yield from (reached, table) if kinds else ["patch reaches no norm call."]
    for (name, why), count in left.items():
        yield f"patch leaves {count} × {name}: {why}."
