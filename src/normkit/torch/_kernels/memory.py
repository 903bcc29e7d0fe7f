"""Implements `Memory` for PyTorch: allocates, inspects and copies tensors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from normkit._core import layout
from normkit._core.layout import Shape
from normkit._core.slots import ArraySpec
from normkit.torch import _private
from normkit.torch._kernels import scratch
from normkit.torch._operators.arguments import DTYPES, describe

# These follow the loader's order, so a runtime in LD_PRELOAD serves normkit as it does PyTorch.
OPENMP_LIBRARIES = None, *map(str, Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"))


def has_data(tensor: Tensor) -> bool:
    """Returns False for an empty or freed storage, where the address is only the offset."""
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize


@dataclass(unsafe_hash=True)
class TorchMemory:
    _device: torch.device

    threads = staticmethod(torch.get_num_threads)
    openmp_libraries = OPENMP_LIBRARIES
    strides = staticmethod(Tensor.stride)
    address = staticmethod(Tensor.data_ptr)

    def __post_init__(self) -> None:
        self._is_cpu, self.index = self._device.type == "cpu", self._device.index or 0

    def describe(self, array: Tensor) -> ArraySpec:
        return describe("an array", array)

    def allocator(self, shape: Shape, strides: Shape, dtype: str) -> Callable[[], Tensor]:
        if self._is_cpu:
            return scratch.allocator(shape, strides, DTYPES[dtype])
        return partial(
            torch.empty_strided, shape, strides, dtype=DTYPES[dtype], device=self._device
        )

    def on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(-1 if self._is_cpu else self._device)  # -1 changes nothing.

    def hosting_triton(self) -> AbstractContextManager[object]:
        return nullcontext()

    def stream(self) -> int:
        return _private.current_stream(self.index)

    def is_capturing(self) -> bool:
        return not self._is_cpu and torch.cuda.is_current_stream_capturing()

    def from_numpy(self, values: NDArray[np.float64]) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def to_host(self, array: Tensor) -> Tensor:
        return array.detach().to("cpu", copy=True)

    def full(self, shape: Shape, value: float, dtype: str) -> Tensor:
        return torch.full(shape, value, dtype=DTYPES[dtype], device=self._device)

    def assign(self, array: Tensor, values: Tensor) -> None:
        array.detach().copy_(values)

    def is_readable(self, array: Tensor, shape: Shape, strides: Shape, dtype: str) -> bool:
        return (
            array.shape == shape
            and array.dtype is DTYPES[dtype]
            and ((found := array.stride()) == strides or layout.same_layout(shape, found, strides))
            and array.is_cpu == self._is_cpu
            and has_data(array)
            and not array.is_neg()
        )

    def copy(self, array: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        if not (has_data(array) or 0 in shape or _private.is_zero_tensor(array)):
            raise RuntimeError(f"a tensor of shape {shape} has had its storage freed")
        return self.allocator(shape, strides, dtype)().copy_(array.detach())
