"""The operators as functions, with the signatures of PyTorch's own."""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from torch import Tensor

from normkit._ops.batch_norm import BatchNorm as _BatchNorm
from normkit._ops.batch_norm import InstanceNorm as _InstanceNorm
from normkit._ops.group_norm import GroupNorm as _GroupNorm
from normkit._ops.layer_norm import LayerNorm as _LayerNorm
from normkit._ops.layer_norm import RMSNorm as _RMSNorm
from normkit._ops.layer_norm import as_shape as _as_shape
from normkit._ops.local_response_norm import LocalResponseNorm as _LocalResponseNorm
from normkit._ops.renorm import Renorm as _Renorm
from normkit._ops.tiles import GroupStatistics
from normkit._ops.weight_norm import WeightNorm as _WeightNorm
from normkit._ops.weight_norm import axis_for_dim as _axis_for_dim
from normkit.torch import _distributed, _extras, _halves
from normkit.torch._bridge import apply as _apply

__all__ = [
    "GroupStatistics",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "group_norm",
    "group_statistics",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "renorm",
    "rms_norm",
    "weight_norm",
]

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
    lengths: Tensor | _Sequence[int] | None = None,
    modulation: tuple[Tensor, Tensor] | None = None,
    process_group: _Any = None,
    statistics: GroupStatistics | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm`, and then `activation` in the same pass.

    With `lengths`, each sample of `(N, C, T)` counts only that many positions, and the rest become
    zero. `modulation=(scale, shift)`, each `(N, C)`, gives `norm * (1 + scale) + shift` first.
    Where the input is one part of an image, the other parts are on the ranks of `process_group`,
    or `statistics` are those of the whole, from `group_statistics`.
    """
    scale, shift = (None, None) if modulation is None else _extras.modulation(modulation)
    lengths = lengths if lengths is None else _extras.lengths("group_norm", lengths, input)
    tensors = input, weight, bias, scale, shift, lengths
    if process_group is None and statistics is None:
        return _apply(_GroupNorm, tensors, num_groups, eps, 1, activation)
    _extras.exclusive(process_group=process_group, statistics=statistics, lengths=lengths)
    if statistics is not None:
        return _halves.normalize(tensors, (num_groups, eps, 1, activation), statistics)
    return _distributed.group_norm(tensors, (num_groups, eps, 1, activation), [process_group])


def group_statistics(
    input: Tensor, num_groups: int, previous: GroupStatistics | None = None
) -> GroupStatistics:
    """A tile's statistics, merged with those of the tiles before, for `group_norm(statistics=)`."""
    return _halves.accumulate(input, num_groups, previous)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    lengths: Tensor | _Sequence[int] | None = None,
) -> Tensor:
    """`torch.nn.functional.instance_norm`, with `group_norm`'s `activation` and `lengths`."""
    lengths = lengths if lengths is None else _extras.lengths("instance_norm", lengths, input)
    tensors = input, weight, bias, lengths, running_mean, running_var
    return _apply(_InstanceNorm, tensors, use_input_stats, momentum, eps, 1, activation, True)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, and then `activation` in the same pass."""
    tensors = input, weight, bias, None, running_mean, running_var
    return _apply(_BatchNorm, tensors, training, momentum, eps, 1, activation, True)


def layer_norm(
    input: Tensor,
    normalized_shape: int | _Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`. With `channel_axis`, over that axis and not the last."""
    tensors = input, weight, bias, None
    return _apply(_LayerNorm, tensors, _as_shape(normalized_shape), eps, channel_axis)


def rms_norm(
    input: Tensor,
    normalized_shape: int | _Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`. With `channel_axis`, over that axis and not the last."""
    tensors = input, weight, None, None
    return _apply(_RMSNorm, tensors, _as_shape(normalized_shape), eps, channel_axis)


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | _Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    channel_axis: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`layer_norm(input + residual)` and `input + residual`, in one pass."""
    tensors = input, weight, bias, _extras.residual("add_layer_norm", residual)
    return _apply(_LayerNorm, tensors, _as_shape(normalized_shape), eps, channel_axis)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | _Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    channel_axis: int | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(input + residual)` and `input + residual`, in one pass."""
    tensors = input, weight, None, _extras.residual("add_rms_norm", residual)
    return _apply(_RMSNorm, tensors, _as_shape(normalized_shape), eps, channel_axis)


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
