"""The tables that `explain` prints: one for the whole model, and one for its norms.

A front end measures, and passes plain numbers here, so that both frameworks print the same report.
"""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

from normkit._explain import timing

EAGER = "eager"
PATCH = "patch"
# A norm is timed alone, on data in the cache. In a model it may take this many times as long.
_COLD_CACHES = 1.5


class _Operator(Protocol):
    """A checked operator. It may also have an `activation`."""

    name: ClassVar[str]


class Kind(NamedTuple):
    """Norm calls that differ only in their data.

    `place` names the module that makes the first. `path` says what runs them: a kernel, a formula
    or the framework's operator. `seconds` is for all of them, "before" and "after" patching.
    """

    op: _Operator
    place: str
    shape: Sequence[int]
    dtype: str
    layout: str
    path: str
    calls: int
    seconds: Mapping[str, float]


class Footprint(NamedTuple):
    """The bytes that one way of training keeps between the two passes, and needs at most."""

    kept: int
    peak: int


def show(parts: Iterable[object]) -> str:
    """Prints the parts of a report, and returns the text."""
    file = io.StringIO()
    console = Console(file=file, width=160, highlight=False, markup=False, emoji=False)
    for part in parts:  # A line of code must stay in one piece.
        console.print(part, soft_wrap=isinstance(part, str))
    text = "\n".join(line.rstrip() for line in file.getvalue().splitlines())
    print(text)
    return text


def _table(*texts: str, numbers: Sequence[str]) -> Table:
    columns = (
        *(Column(header, overflow="fold") for header in texts),
        *(Column(header, justify="right") for header in numbers),
    )
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)


def whole_model(
    samples: Mapping[str, Sequence[float]],
    has_backward: bool,
    kinds: Sequence[Kind] | None = None,
    first_calls: Mapping[str, float] | None = None,
) -> Iterator[RenderableType]:
    """Yields the table of each way's time.

    `kinds` may have all the norms that `patch` changes, whose time then bounds its gain.
    `first_calls` may have the seconds of the first call in some ways.
    """
    yield f"The whole model, {'forward and backward' if has_backward else 'forward'}:"
    first = {way: [f"{seconds:.2f}"] for way, seconds in (first_calls or {}).items()}
    table = _table("way", numbers=["ms", "against eager", *(["first call, s"] if first else [])])
    for way, seconds in timing.medians(samples).items():
        compared = "" if way == EAGER else timing.verdict(samples[EAGER], samples[way])
        if way == PATCH and kinds is not None and _is_beyond_the_norms(samples, kinds):
            compared = "noise: more than the norms take"
        table.add_row(way, f"{seconds * 1e3:.2f}", compared, *first.get(way, ()))
    yield table


def memory(ways: Mapping[str, Footprint], is_of_process: bool) -> Iterator[RenderableType]:
    yield "Memory in training, in MiB above what was held before:"
    peak = "peak of the process" if is_of_process else "peak of the tensors"
    table = _table("way", numbers=["kept for backward", peak])
    for way, sizes in ways.items():
        table.add_row(way, *(f"{size / 2**20:.1f}" for size in sizes))
    yield table


def _is_beyond_the_norms(samples: Mapping[str, Sequence[float]], kinds: Sequence[Kind]) -> bool:
    """Returns whether `patch` seems to save more time than the norms took."""
    seconds = timing.medians(samples)
    is_faster = "faster" in timing.verdict(samples[EAGER], samples[PATCH])
    in_norms = sum(kind.seconds["before"] for kind in kinds)
    return is_faster and seconds[EAGER] - seconds[PATCH] > _COLD_CACHES * in_norms


def _label(op: _Operator) -> str:
    return " + ".join([op.name, *getattr(op, "activations", ())])


def norms(
    kinds: Sequence[Kind], whole: float, left: Mapping[tuple[str, str], int]
) -> Iterator[RenderableType]:
    """Yields the table of the norm calls, and a sentence for each class that `patch` leaves.

    `whole` is the eager model's seconds. `left` counts the modules by class and reason.
    """
    numbers = "calls", "before ms", "after ms", "share"
    table = _table("norm", "first in", "shape", "layout", "path", numbers=numbers)
    for kind in sorted(kinds, key=lambda kind: -kind.seconds["before"]):
        table.add_row(
            _label(kind.op),
            kind.place,
            f"{'x'.join(map(str, kind.shape))} {kind.dtype}",
            kind.layout,
            kind.path,
            str(kind.calls),
            *(f"{kind.seconds[when] * 1e3:.3f}" for when in ("before", "after")),
            f"{kind.seconds['before'] / whole:.1%}",
        )
    if kinds:
        share = sum(kind.seconds["before"] for kind in kinds) / whole
        yield (
            f"The norms that patch reaches are {share:.1%} of eager's time. Each kind, timed alone:"
        )
        yield table
    else:
        yield "patch reaches no norm call."
    for (name, why), count in left.items():
        yield f"patch leaves {count} × {name}: {why}."
