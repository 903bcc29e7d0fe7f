"""Implements `Memory` for Paddle: allocates, inspects and copies tensors, on the CPU or a GPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, _C_ops

from normkit._core import layout
from normkit._core.layout import Shape
from normkit._core.slots import ArraySpec
from normkit._threads import get_num_threads
from normkit.paddle._operators.dtypes import DTYPES, dtype_name

_CPU = paddle.CPUPlace()
HAS_ONLY_A_CPU = not (
    paddle.device.is_compiled_with_cuda()
    or paddle.device.is_compiled_with_xpu()
    or paddle.device.is_compiled_with_ipu()
    or paddle.device.get_all_custom_device_type()
)
"""Such a build need not compare places, which takes as long as a small kernel."""


def _as_numpy(tensor: Tensor) -> NDArray[np.generic]:
    """Returns a view. Unlike Paddle's CPU kernels, NumPy copies any strides and 16-bit floats."""
    name = dtype_name(tensor.dtype)
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    interface = {
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.strides),
        "typestr": f"=u{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


class PaddleMemory:
    place: Any = _CPU  # Paddle's type hints give its places no common class.
    index = 0
    threads = staticmethod(get_num_threads)
    openmp_libraries: tuple[str | None, ...] = paddle.base.libpaddle.__file__, None
    address = staticmethod(paddle.Tensor.data_ptr)

    def describe(self, array: Tensor) -> ArraySpec:
        return ArraySpec(tuple(array.shape), dtype_name(array.dtype), str(self.place))

    def strides(self, array: Tensor) -> Shape:
        return tuple(array.strides)

    def allocator(self, shape: Shape, strides: Shape, dtype: str) -> Callable[[], Tensor]:
        dense = partial(_C_ops.empty, list(shape), DTYPES[dtype], self.place)
        if 0 in shape or layout.is_dense(shape, strides, layout.contiguous_order(shape)):
            return dense
        return lambda: dense().as_strided(shape, strides)

    def full(self, shape: Shape, value: float, dtype: str) -> Tensor:
        return _C_ops.full(list(shape), value, DTYPES[dtype], self.place)

    def assign(self, array: Tensor, values: Tensor) -> None:
        _as_numpy(array)[...] = _as_numpy(values)

    def is_readable(self, array: Tensor, shape: Shape, strides: Shape, dtype: str) -> bool:
        if tuple(array.shape) != shape or array.dtype is not DTYPES[dtype]:
            return False
        found = array.strides
        if tuple(found) != strides and not layout.same_layout(shape, found, strides):
            return False
        return self._has_data(array)

    def _has_data(self, array: Any) -> bool:
        return bool(array._is_initialized() and (HAS_ONLY_A_CPU or array.place._equals(self.place)))

    def copy(self, array: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        if 0 in shape:
            return self.allocator(shape, strides, dtype)()
        if not self._has_data(array):
            raise RuntimeError(f"a tensor of shape {shape} holds no data on {self.place}")
        copy = self.allocator(shape, strides, dtype)()
        self.assign(copy, array)
        return copy

    @cached_property
    def _ones(self) -> dict[int, Tensor]:
        """A tensor of one element for each dtype. The key is the id, as a dtype hashes slowly."""
        return {id(each): _C_ops.full([1], 1.0, each, self.place) for each in DTYPES.values()}

    def one(self, dtype: paddle.dtype) -> Tensor:
        """Returns a tensor of one element, for the stand-ins of `nodes.py`."""
        return self._ones[id(dtype)]

    def borrow(self, owner: NDArray[np.float32]) -> Tensor:
        """Returns a tensor whose memory keeps this array of one float32 alive."""
        tensor: Any = _C_ops.empty([1], paddle.float32, _CPU)
        tensor.get_tensor().set(owner, _CPU, True)  # Paddle's `Tensor(...)` leaks on each call.
        return tensor  # type: ignore[no-any-return]


class PaddleGpuMemory(PaddleMemory):
    def __init__(self, index: int) -> None:
        self.place = paddle.CUDAPlace(index)
        self.index = index

    def on_device(self) -> AbstractContextManager[object]:
        return paddle.device.device_guard(f"gpu:{self.index}")

    def hosting_triton(self) -> AbstractContextManager[object]:
        """Lets Paddle stand in for PyTorch. Triton's driver keeps the functions that it finds."""
        return paddle.compat.use_torch_proxy_guard(silent=True)

    def stream(self) -> int:
        return int(paddle._C._cuda_getCurrentRawStream(self.index))

    def is_capturing(self) -> bool:
        return paddle.device.is_current_stream_capturing()

    def from_numpy(self, values: NDArray[np.float64]) -> Tensor:
        return paddle.to_tensor(values, place=self.place)

    def to_host(self, array: Tensor) -> Tensor:
        return array.detach().cpu()

    def assign(self, array: Tensor, values: Tensor) -> None:
        array.detach()[...] = values.detach().astype(array.dtype)

    def borrow(self, owner: NDArray[np.float32]) -> Tensor:
        address = self.one(paddle.float32).data_ptr()
        interface = {"shape": (1,), "typestr": "<f4", "data": (address, False), "version": 2}
        lender = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
        return paddle.Tensor(paddle.base.core.tensor_from_cuda_array_interface(lender))


@cache
def memory_of(gpu: int | None) -> PaddleMemory:
    return PaddleMemory() if gpu is None else PaddleGpuMemory(gpu)
