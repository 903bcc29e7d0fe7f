"""PyTorch's tensors, as plans and kernels need them."""

import torch
from torch import Tensor

from normkit._ops import layout
from normkit._ops.checks import FLOAT_DTYPES
from normkit._ops.layout import Shape

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in FLOAT_DTYPES}


class TorchMemory:
    threads = staticmethod(torch.get_num_threads)
    address = staticmethod(Tensor.data_ptr)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def empty(self, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device=self._device)

    def full(self, shape: Shape, value: float, dtype: str) -> Tensor:
        return torch.full(shape, value, dtype=DTYPES[dtype], device=self._device)

    def conform(self, array: Tensor, strides: Shape, dtype: str) -> Tensor:
        found = array.stride()
        has_data = array.data_ptr() != 0
        if (
            has_data
            and array.dtype is DTYPES[dtype]
            and (found == strides or layout.same_layout(array.shape, found, strides))
            and not array.is_neg()
        ):
            return array
        if not has_data and array.numel() and not array._is_zerotensor():
            raise RuntimeError(f"a tensor of shape {tuple(array.shape)} has had its storage freed")
        return self.empty(array.shape, strides, dtype).copy_(array.detach())
