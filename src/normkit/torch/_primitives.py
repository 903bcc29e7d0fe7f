"""The namespace that operators' formulas are written in. Reductions keep their axes."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

where = torch.where
rsqrt = torch.rsqrt
power = torch.pow
sign = torch.sign
mv = torch.mv
zeros_like = torch.zeros_like
vector_norm = torch.linalg.vector_norm
count = torch.numel

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "mish": F.mish,
}


def activate(x: Tensor, name: str | None) -> Tensor:
    return x if name is None else _ACTIVATIONS[name](x)


def constant(x: Tensor) -> Tensor:
    return x.detach()


def cast_like(x: Tensor, model: Tensor) -> Tensor:
    return x.to(model.dtype)


def reshape_like(x: Tensor, model: Tensor) -> Tensor:
    return x.reshape(model.shape)


def split_axis(x: Tensor, axis: int, parts: int) -> Tensor:
    return torch.unflatten(x, axis, (parts, x.shape[axis] // parts))


def indices(x: Tensor, axis: int) -> Tensor:
    return torch.arange(x.shape[axis], device=x.device)


def pad(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    return F.pad(x, (0, 0) * (x.ndim - 1 - axis) + (before, after))


def trim(x: Tensor, axis: int, front: int, back: int) -> Tensor:
    return x.narrow(axis, front, x.shape[axis] - front - back)


# To PyTorch an empty list means every axis.
def sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True) if axes else x


def mean(x: Tensor, axes: list[int]) -> Tensor:
    return x.mean(axes, keepdim=True) if axes else x


def max(x: Tensor, axes: list[int]) -> Tensor:
    return x.amax(axes, keepdim=True) if axes else x
