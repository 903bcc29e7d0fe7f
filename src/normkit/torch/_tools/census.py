"""Counts the norms that one call runs, from the operators in its profile."""

import math
from collections.abc import Callable
from typing import NamedTuple

from normkit.torch._graph.patterns import FUNCTIONS
from normkit.torch._tools.memory import events_of

_ROOTS, _LENGTHS = ("sqrt", "rsqrt"), ("norm", "linalg_vector_norm", "std")
# A hand-written norm applies its root to a larger tensor within this many products.
_PRODUCTS_FROM_ROOT = 3


class Census(NamedTuple):
    native: int
    """This counts the norms that PyTorch's operators computed."""
    own: int
    """This counts normkit's calls. A folded norm has none, and a call may be no norm."""
    has_inductor: bool


def take_census(call: Callable[[], object]) -> Census:
    events = events_of(call)
    native = own = busy_until = root_size = products_left = 0
    for event in sorted(events, key=lambda event: (event.start_ns(), -event.end_ns())):
        if event.start_ns() < busy_until:  # It is a part of the operator before it.
            continue
        home, _, name = event.name().partition("::")
        name, shapes = name.strip("_"), event.shapes()
        if home == "normkit":
            own += 1
        elif home != "aten":
            continue
        elif name in FUNCTIONS:
            native, products_left = native + 1, 0
        elif name in (*_ROOTS, *_LENGTHS) and shapes[0]:
            # A profile has no result's shape, but a length is smaller than its input.
            root_size = math.prod(shapes[0]) - (name in _LENGTHS)
            products_left = _PRODUCTS_FROM_ROOT
        elif name in ("mul", "div") and products_left:
            applies_root = max(map(math.prod, shapes)) > root_size
            native += applies_root
            products_left = 0 if applies_root else products_left - 1
        else:
            continue
        busy_until = event.end_ns()
    return Census(native, own, any("CompiledFxGraph" in event.name() for event in events))
