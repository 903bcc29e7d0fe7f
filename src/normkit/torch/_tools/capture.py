"""Says why norms have not reached the back end: what Dynamo could not capture, or never saw."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse

from torch import nn

from normkit.torch._tools.naming import Names

_MOST_SHOWN = 3
_BREAKS_LOG = "torch._dynamo.symbolic_convert.__graph_breaks"
_BREAK = re.compile(r"user code at (?P<place>.+)\n.*?Reason: (?:.*:\n\n)*(?P<reason>.+)")
_FRAMES_LOG = "torch._dynamo.convert_frame"
_LIMIT = re.compile(r"recompile_limit.*\s+function: (?P<function>.+)")


@dataclass
class Troubles:
    breaks: dict[str, str] = field(default_factory=dict)
    """This maps the place of each graph break to its reason."""
    over_limit: list[str] = field(default_factory=list)
    """These are the functions that have used up their graphs."""

    def sentences(self) -> Iterator[str]:
        if self.breaks:
            places = _some([f"{place}: {why}" for place, why in self.breaks.items()], "\n  ")
            yield f"The graph breaks here, and the norms nearby may stay in PyTorch:\n  {places}"
        for function in self.over_limit:
            yield (
                f"Dynamo has reached its recompile limit in {function}, whose other cases run in "
                "PyTorch. Raise torch.compiler.config.recompile_limit."
            )


@contextlib.contextmanager
def troubles() -> Iterator[Troubles]:
    """Collects what keeps Dynamo from capturing code. If its logs change, nothing is found."""
    found = Troubles()
    with _overheard(_BREAKS_LOG) as breaks, _overheard(_FRAMES_LOG) as frames:
        yield found
    for match in filter(None, map(_BREAK.search, breaks)):
        found.breaks.setdefault(os.path.basename(match["place"]), match["reason"])
    found.over_limit += [match["function"] for match in map(_LIMIT.search, frames) if match]


@contextlib.contextmanager
def _overheard(name: str) -> Iterator[list[str]]:
    """Collects all of a logger's messages, and shows only those that it would have shown."""
    log, messages = logging.getLogger(name), []
    own_level, shown_from = log.level, log.getEffectiveLevel()

    def note(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return record.levelno >= shown_from

    log.addFilter(note)
    log.setLevel(logging.DEBUG)
    try:
        yield messages
    finally:
        log.setLevel(own_level)
        log.removeFilter(note)


def is_compiled(thing: object) -> bool:
    """Returns whether `torch.compile` has made this callable, or a module's own `forward`."""
    held = filter(callable, vars(thing).values()) if isinstance(thing, nn.Module) else ()
    return any(hasattr(each, "get_compiler_config") for each in (thing, *held))


def not_compiled(model: object, called: Iterable[nn.Module], names: Names) -> list[str]:
    """Names the modules with norms that the model runs outside everything that is compiled."""
    parts = [] if is_compiled(model) else list(map(names.of, _outside(called)))
    return [f"These hold norms and were not compiled: {_some(parts, ', ')}."] if parts else []


def _outside(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    for module in filterfalse(is_compiled, modules):
        if any(map(is_compiled, module.modules())):
            yield from _outside(module.children())
        elif has_norms(module):
            yield module


def has_norms(module: nn.Module) -> bool:
    return any("norm" in type(each).__name__.lower() for each in module.modules())


def _some(items: Sequence[str], separator: str) -> str:
    more = len(items) - _MOST_SHOWN
    return separator.join([*items[:_MOST_SHOWN], *([f"and {more} more"] if more > 0 else [])])
