"""Takes several values from a mapping or a sequence in one step, as a cached call must."""

import operator
from collections.abc import Callable, Collection
from typing import Any


def picker(keys: Collection[str | int]) -> Callable[[Any], tuple[Any, ...]]:
    """Works as `operator.itemgetter` does, but its function returns a tuple for one key too."""
    pick = operator.itemgetter(*keys)
    return pick if len(keys) > 1 else lambda arrays: (pick(arrays),)
