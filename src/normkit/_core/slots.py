"""Arrays have names and roles. Checks, gradients, sharding and kernels all follow from those."""

from collections.abc import Mapping
from typing import Any, NamedTuple

Array = Any
"""A framework's tensor."""

Arrays = Mapping[str, Array]
"""A call's arrays by name. The input is always "x"."""

Namespace = Any
"""The primitives that a formula is written in: a framework's, or a device's."""

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
FLOAT_DTYPES = tuple(ITEM_BYTES)

# The roles: an array has one value for each...
ELEMENTS = "elements"  # of the input
CHANNELS = "channels"
CELLS = "cells"  # pair of a sample and a channel
SAMPLES = "samples"
POSITIONS = "positions"
GROUPS = "groups"  # of values that share a statistic


class Slot(NamedTuple):
    """What an operator declares about one of its arrays."""

    role: str
    trained: bool = True  # whether it gets a gradient
    state: bool = False  # whether training updates it in place; backward never reads it


class ArraySpec(NamedTuple):
    """An array without its data. A size is -1 where a static graph does not know it yet."""

    shape: tuple[int, ...]
    dtype: str
    device: str


Specs = Mapping[str, ArraySpec]


def present(arrays: Arrays) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if array is not None}
