"""Paddle's tensors, as calls and kernels need them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle import _C_ops

from normkit._core import layout
from normkit._core.layout import Shape
from normkit._core.slots import FLOAT_DTYPES
from normkit._threads import get_num_threads

Tensor = Any
DTYPES = {name: getattr(paddle, name) for name in FLOAT_DTYPES}
_CPU = paddle.CPUPlace()


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def _as_numpy(tensor: Tensor) -> Any:
    """A view. NumPy copies any strides and 16-bit floats, which Paddle's CPU kernels do not."""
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
    place, index = _CPU, 0
    threads = staticmethod(get_num_threads)
    threaded_library: str | None = paddle.base.libpaddle.__file__
    address = staticmethod(paddle.Tensor.data_ptr)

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
        return bool(
            tuple(array.shape) == shape
            and array.dtype is DTYPES[dtype]
            and (
                tuple(found := array.strides) == strides
                or layout.same_layout(shape, found, strides)
            )
            and array._is_initialized()
            and array.place._equals(self.place)
        )

    def copy(self, array: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        if 0 in shape:
            return self.allocator(shape, strides, dtype)()
        if not array._is_initialized() or not array.place._equals(self.place):
            raise RuntimeError(f"a tensor of shape {shape} holds no data on {self.place}")
        copy = self.allocator(shape, strides, dtype)()
        self.assign(copy, array)
        return copy

    @cache  # noqa: B019 (there is one memory for each device)
    def one(self, dtype: Any) -> Tensor:
        return _C_ops.full([1], 1.0, dtype, self.place)

    def borrow(self, owner: Any) -> Tensor:
        """A tensor whose memory keeps this array of one float32 alive."""
        return paddle.base.core.eager.Tensor(owner, _CPU, False, True)


class PaddleGpuMemory(PaddleMemory):
    def __init__(self, index: int) -> None:
        self.place, self.index = paddle.CUDAPlace(index), index  # type: ignore[assignment]

    def on_device(self) -> AbstractContextManager[Any]:
        return paddle.device.device_guard(f"gpu:{self.index}")

    def stream(self) -> int:
        return int(paddle._C._cuda_getCurrentRawStream(self.index))

    def assign(self, array: Tensor, values: Tensor) -> None:
        array.detach()[...] = values.detach().astype(array.dtype)

    def borrow(self, owner: Any) -> Tensor:
        address = self.one(paddle.float32).data_ptr(), False
        interface = {"shape": (1,), "typestr": "<f4", "data": address, "version": 2}
        lender = SimpleNamespace(__cuda_array_interface__=interface, owner=owner)
        return paddle.Tensor(paddle.base.core.tensor_from_cuda_array_interface(lender))


@cache
def memory_of(gpu: int | None) -> PaddleMemory:
    return PaddleMemory() if gpu is None else PaddleGpuMemory(gpu)
