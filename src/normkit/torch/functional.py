"""The operators as functions, with the signatures of PyTorch's own."""

from torch import Tensor

from normkit._ops.group_norm import GroupNorm as _GroupNorm
from normkit._ops.local_response_norm import LocalResponseNorm as _LocalResponseNorm
from normkit._ops.renorm import Renorm as _Renorm
from normkit._ops.weight_norm import WeightNorm as _WeightNorm
from normkit._ops.weight_norm import axis_for_dim as _axis_for_dim
from normkit.torch._bridge import apply as _apply

__all__ = ["group_norm", "local_response_norm", "renorm", "weight_norm"]

# PyTorch's renorm divides by the norm plus this.
_RENORM_EPS = 1e-7


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, and then `activation` in the same pass."""
    return _apply(_GroupNorm, (input, weight, bias), num_groups, eps, 1, activation)


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`torch.nn.functional.local_response_norm`."""
    return _apply(_LocalResponseNorm, (input,), size, alpha, beta, k, 1, "torch")


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`torch.renorm`: scale each slice along `dim` whose p-norm exceeds `maxnorm` down to it."""
    return _apply(_Renorm, (input,), p, dim, maxnorm, _RENORM_EPS)


def weight_norm(v: Tensor, g: Tensor, dim: int | None = 0) -> Tensor:
    """`g * v / norm(v)`, with the norm over every axis but `dim`, or over all for None and -1."""
    return _apply(_WeightNorm, (v, g), _axis_for_dim(dim))
