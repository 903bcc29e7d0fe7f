"""Takes several values from a mapping in one step, which a call's hot path needs."""

import operator
from collections.abc import Callable, Collection, Mapping

from normkit._core.arrays import ArrayT


def picker(names: Collection[str]) -> Callable[[Mapping[str, ArrayT]], tuple[ArrayT, ...]]:
    """As `operator.itemgetter`, but it gives a tuple for one name too."""
    pick = operator.itemgetter(*names)
    return pick if len(names) > 1 else lambda arrays: (pick(arrays),)
