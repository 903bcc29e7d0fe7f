"""Arrays have names and roles. Checks, gradients, sharding and kernels all follow from those."""

from collections.abc import Mapping
from typing import NamedTuple

_FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
_INTEGER_BYTES = {f"{sign}int{8 * size}": size for sign in ("", "u") for size in (1, 2, 4, 8)}
ITEM_BYTES = _FLOAT_BYTES | _INTEGER_BYTES
FLOAT_DTYPES = tuple(_FLOAT_BYTES)
INTEGER_DTYPES = tuple(_INTEGER_BYTES)
"""CPU kernels read an input of these too. It counts as float32."""
WIDE_DTYPES = "float64", "int32", "uint32", "int64", "uint64"
"""Float32 cannot hold their values, so kernels compute in float64."""


def as_float(dtype: str) -> str:
    """Returns the float dtype that an input of this dtype counts as."""
    return "float32" if dtype in INTEGER_DTYPES else dtype


# A role says along which axes an array varies.
ELEMENTS = "elements"
CHANNELS = "channels"
SAMPLE_CHANNELS = "sample_channels"  # There is one value for each channel of each sample.
SAMPLES = "samples"
POSITIONS = "positions"  # There is one value for each position of each sample.
GROUPS = "groups"  # There is one value for each group of elements that share a statistic.


class Slot(NamedTuple):
    """An operator's declaration of one of its arrays."""

    role: str
    trained: bool = True  # A trained array gets a gradient.
    state: bool = False  # Training updates state in place, and backward never reads it.


class ArraySpec(NamedTuple):
    """An array without its data. A size is -1 where a static graph does not know it yet."""

    shape: tuple[int, ...]
    dtype: str
    device: str


Specs = Mapping[str, ArraySpec]
