"""NumPy's `Memory`: how a call allocates, inspects and copies arrays."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from normkit._core import layout
from normkit._core.layout import Shape
from normkit._core.slots import INTEGER_DTYPES, ArraySpec
from normkit._threads import get_num_threads

Array = NDArray[np.generic]

DTYPES: dict[str, np.dtype[np.generic]] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
    **{name: np.dtype(name) for name in INTEGER_DTYPES},
}


class NumpyMemory:
    threads = staticmethod(get_num_threads)
    openmp_libraries: tuple[str | None, ...] = (None,)  # NumPy has none, but PyTorch may be here.

    def describe(self, array: Array) -> ArraySpec:
        return ArraySpec(array.shape, array.dtype.name, "cpu")

    def allocator(self, shape: Shape, strides: Shape, dtype: str) -> Callable[[], Array]:
        size = math.prod(shape)
        element = DTYPES[dtype]
        byte_strides = [stride * element.itemsize for stride in strides] if size else None
        return lambda: np.ndarray(shape, element, np.empty(size, element), 0, byte_strides)

    def full(self, shape: Shape, value: float, dtype: str) -> Array:
        return np.full(shape, value, DTYPES[dtype])

    def assign(self, array: Array, values: Array) -> None:
        array[...] = values

    def is_readable(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> bool:
        byte_strides = tuple(stride * array.itemsize for stride in strides)
        has_form = array.shape == shape and array.dtype == DTYPES[dtype] and array.flags.aligned
        return bool(has_form and layout.same_layout(shape, array.strides, byte_strides))

    def copy(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> Array:
        copy = self.allocator(shape, strides, dtype)()
        copy[...] = array
        return copy

    def strides(self, array: Array) -> Shape:
        return tuple(stride // array.itemsize for stride in array.strides)

    def address(self, array: Array) -> int:
        return array.ctypes.data
