"""NumPy's arrays, as plans and kernels need them."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from normkit._core import layout
from normkit._core.layout import Shape
from normkit._threads import get_num_threads

Array = NDArray[np.generic]

DTYPES: dict[str, np.dtype[np.generic]] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
}


class NumpyMemory:
    threads = staticmethod(get_num_threads)
    threaded_library: str | None = None

    def allocator(self, shape: Shape, strides: Shape, dtype: str) -> Callable[[], Array]:
        size, element = math.prod(shape), DTYPES[dtype]
        byte_strides = [stride * element.itemsize for stride in strides] if size else None
        return lambda: np.ndarray(shape, element, np.empty(size, element), 0, byte_strides)

    def full(self, shape: Shape, value: float, dtype: str) -> Array:
        return np.full(shape, value, DTYPES[dtype])

    def assign(self, array: Array, values: Array) -> None:
        array[...] = values

    def is_readable(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> bool:
        byte_strides = tuple(stride * array.itemsize for stride in strides)
        is_native = array.shape == shape and array.dtype == DTYPES[dtype] and array.flags.aligned
        return bool(is_native and layout.same_layout(shape, array.strides, byte_strides))

    def copy(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> Array:
        copy = self.allocator(shape, strides, dtype)()
        copy[...] = array
        return copy

    def strides(self, array: Array) -> Shape:
        return tuple(stride // array.itemsize for stride in array.strides)

    def address(self, array: Array) -> int:
        return array.ctypes.data
