"""The forward passes of PyTorch's norm modules, for normkit's subclasses and for `patch`."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from normkit import _ops
from normkit._core.activations import Choice
from normkit.torch import functional
from normkit.torch._operators.arguments import ArgumentTypeError, ArgumentValueError
from normkit.torch._sharding import ranks


def group_norm(self: Any, input: Tensor, activation: Choice = None, **extras: Any) -> Tensor:
    return functional.group_norm(
        input, self.num_groups, self.weight, self.bias, self.eps, activation=activation, **extras
    )


def local_response_norm(self: Any, input: Tensor) -> Tensor:
    return functional.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


def layer_norm(self: Any, input: Tensor, axis: int | None = None, **extras: Any) -> Tensor:
    shape = self.normalized_shape
    return functional.layer_norm(
        input, shape, self.weight, self.bias, self.eps, channel_axis=axis, **extras
    )


def rms_norm(self: Any, x: Tensor, axis: int | None = None, **extras: Any) -> Tensor:
    return functional.rms_norm(
        x, self.normalized_shape, self.weight, self.eps, channel_axis=axis, **extras
    )


def batch_norm(
    self: Any,
    input: Tensor,
    activation: Choice = None,
    function: Any = functional.batch_norm,
    **extras: Any,
) -> Tensor:
    self._check_input_dim(input)
    running = self.running_mean, self.running_var
    batches = self.num_batches_tracked if self.training and self.track_running_stats else None
    if batches is not None:  # First, since checkpointing may stop its second run inside the call.
        batches.add_(1)
    momentum = self.momentum
    if momentum is None:  # a plain average
        momentum = 0.0 if batches is None else 1 / float(batches)
    if self.training and not self.track_running_stats:
        running = None, None
    training = self.training or (running[0] is None and running[1] is None)
    arguments = input, *running, self.weight, self.bias, training, momentum, self.eps
    try:
        return function(*arguments, activation=activation, **extras)
    except (ArgumentTypeError, ArgumentValueError):
        if batches is not None:  # A refused call is not counted.
            batches.sub_(1)
        raise


def sync_batch_norm(self: Any, input: Tensor, activation: Choice = None, **extras: Any) -> Tensor:
    if not (self.training and dist.is_available() and dist.is_initialized()):
        return batch_norm(self, input, activation, **extras)
    group = dist.group.WORLD if self.process_group is None else self.process_group
    if isinstance(group, dist.ProcessGroup) and group.size() == 1:
        return batch_norm(self, input, activation, **extras)

    def across_ranks(
        *arguments: Any,
        activation: Choice,
        shortcut: Any = None,
        inplace: Any = False,
        out_dtype: Any = None,
    ) -> Any:
        names = "x", "running_mean", "running_var", "weight", "bias"
        arrays = dict(zip(names, arguments, strict=False), shortcut=shortcut)
        attributes = *arguments[len(names) :], 1, activation, False
        return ranks.normalize(_ops.BatchNorm, arrays, attributes, [group], out_dtype, inplace)

    return batch_norm(self, input, activation, across_ranks, **extras)


def instance_norm(self: Any, input: Tensor, activation: Choice = None, **extras: Any) -> Tensor:
    self._check_input_dim(input)
    is_batched = input.dim() != self._get_no_batch_dim()
    if not is_batched and extras.get("shortcut") is not None:
        extras["shortcut"] = extras["shortcut"].unsqueeze(0)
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
        **extras,
    )
    return y if is_batched else y.squeeze(0)
