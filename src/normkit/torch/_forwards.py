"""The forward passes of PyTorch's norm modules, for normkit's subclasses and for `patch`."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from normkit.torch import _distributed, functional


def group_norm(self: Any, input: Tensor, activation: str | None = None, **extras: Any) -> Tensor:
    return functional.group_norm(
        input, self.num_groups, self.weight, self.bias, self.eps, activation=activation, **extras
    )


def local_response_norm(self: Any, input: Tensor) -> Tensor:
    return functional.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


def layer_norm(self: Any, input: Tensor, axis: int | None = None) -> Tensor:
    shape = self.normalized_shape
    return functional.layer_norm(input, shape, self.weight, self.bias, self.eps, channel_axis=axis)


def rms_norm(self: Any, x: Tensor, axis: int | None = None) -> Tensor:
    return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps, channel_axis=axis)


def batch_norm(
    self: Any, input: Tensor, activation: str | None = None, function: Any = functional.batch_norm
) -> Tensor:
    self._check_input_dim(input)
    running = self.running_mean, self.running_var
    batches = self.num_batches_tracked if self.training and self.track_running_stats else None
    momentum = self.momentum
    if momentum is None:  # a plain average
        momentum = 0.0 if batches is None else 1 / (float(batches) + 1)
    if self.training and not self.track_running_stats:
        running = None, None
    training = self.training or (running[0] is None and running[1] is None)
    y: Tensor = function(
        input, *running, self.weight, self.bias, training, momentum, self.eps, activation=activation
    )
    if batches is not None:  # Only now, so that a refused call is not counted.
        batches.add_(1)
    return y


def sync_batch_norm(self: Any, input: Tensor, activation: str | None = None) -> Tensor:
    if not (self.training and dist.is_available() and dist.is_initialized()):
        return batch_norm(self, input, activation)
    group = dist.group.WORLD if self.process_group is None else self.process_group

    def across_ranks(x: Tensor, *arguments: Any, activation: str | None) -> Any:
        mean, variance, weight, bias, _, momentum, eps = arguments
        tensors = x, weight, bias, None, mean, variance
        return _distributed.batch_norm(tensors, momentum, eps, activation, [group])

    return batch_norm(self, input, activation, across_ranks)


def instance_norm(
    self: Any, input: Tensor, activation: str | None = None, lengths: Any = None
) -> Tensor:
    self._check_input_dim(input)
    is_batched = input.dim() != self._get_no_batch_dim()
    y = functional.instance_norm(
        input if is_batched else input.unsqueeze(0),
        self.running_mean,
        self.running_var,
        self.weight,
        self.bias,
        self.training or not self.track_running_stats,
        self.momentum or 0.0,
        self.eps,
        activation=activation,
        lengths=lengths,
    )
    return y if is_batched else y.squeeze(0)
