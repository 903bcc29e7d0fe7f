"""The namespace that operators' formulas are written in. Reductions keep their axes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._core.activations import by_function
from normkit.torch._operators import arguments
from normkit.torch._operators.arguments import DTYPES

sqrt = torch.sqrt
exp = torch.exp
exp2 = torch.exp2
log = torch.log
sin = torch.sin
cos = torch.cos
tanh = torch.tanh
sigmoid = torch.sigmoid
erf = torch.erf
normal_cdf = torch.special.ndtr
pow = fixed_power = torch.pow
divide = torch.div
maximum = torch.maximum
minimum = torch.minimum
at_least = torch.clamp_min
at_most = torch.clamp_max
rsqrt = torch.rsqrt
power = torch.pow
sign = torch.sign
mv = torch.mv
zeros_like = torch.zeros_like
vector_norm = torch.linalg.vector_norm
count = torch.numel


def activate(name: str, z: Tensor, *parameter: Tensor | float) -> Tensor:
    return by_function(F, name, z, *parameter)


def multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.addcmul(c, a, b)


def where(condition: Tensor, chosen: Tensor | float, otherwise: Tensor | float) -> Tensor:
    return torch.where(condition, chosen, otherwise)


def number_like(model: Tensor, number: float) -> Tensor:
    return torch.full((), number, dtype=model.dtype, device=model.device)


def dtype_name(x: Tensor) -> str:
    return arguments.dtype_name(x.dtype)


def cast(x: Tensor, dtype: str) -> Tensor:
    wanted = DTYPES.get(dtype, torch.int64)
    return x if x.dtype == wanted else x.to(wanted)


def rounded(x: Tensor, dtype: str) -> Tensor:
    """Rounds x as a cast to `dtype` and back would, but does not round its gradient."""
    if dtype_name(x) == dtype:
        return x
    error = (x - cast_like(cast(x, dtype), x)).detach()
    return x - error.nan_to_num(0, math.inf, -math.inf)


def assign(target: Tensor, values: Tensor) -> None:
    target.detach().copy_(values.detach())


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
