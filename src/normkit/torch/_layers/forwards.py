"""The forward passes of PyTorch's norm modules, for `patch` and for normkit's subclasses.

`patch` passes a call's keywords on, so the input has the name that PyTorch gives it.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from normkit import _ops
from normkit._core.activations import Choice
from normkit.torch import _private, functional
from normkit.torch._layers.guard import eps_of
from normkit.torch._operators.aliases import Lengths, Modulation, ProcessGroup
from normkit.torch._operators.arguments import ArgumentTypeError, ArgumentValueError
from normkit.torch._sharding import ranks

_AFFINE = "weight", "bias"
_AFFINE_AND_RUNNING = *_AFFINE, "running_mean", "running_var"


def group_norm(module: nn.GroupNorm, input: Tensor, activation: Choice = None) -> Tensor:
    weight, bias = _private.tensors_of(module, _AFFINE)
    return functional.group_norm(
        input, module.num_groups, weight, bias, eps_of(module), activation=activation
    )


def local_response_norm(module: nn.LocalResponseNorm, input: Tensor) -> Tensor:
    return functional.local_response_norm(input, module.size, module.alpha, module.beta, module.k)


def layer_norm(module: nn.LayerNorm, input: Tensor) -> Tensor:
    weight, bias = _private.tensors_of(module, _AFFINE)
    return functional.layer_norm(input, module.normalized_shape, weight, bias, eps_of(module))


def rms_norm(module: nn.RMSNorm, x: Tensor) -> Tensor:
    return functional.rms_norm(x, module.normalized_shape, module.weight, eps_of(module))


def batch_norm(
    module: _private.NormBase,
    input: Tensor,
    activation: Choice = None,
    *,
    shortcut: Tensor | None = None,
    inplace: bool = False,
    out_dtype: torch.dtype | None = None,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """Runs a batch norm module. With `process_group`, the batch is spread over its ranks."""
    _private.check_rank(module, input)
    weight, bias, mean, variance = _private.tensors_of(module, _AFFINE_AND_RUNNING)
    batches = module.num_batches_tracked if module.training and module.track_running_stats else None
    if batches is not None:  # Checkpointing may stop its second run inside the call.
        batches.add_(1)
    momentum = module.momentum
    if momentum is None:  # The running statistics are then a plain average.
        momentum = 0.0 if batches is None else 1 / float(batches)
    if module.training and not module.track_running_stats:
        mean = variance = None
    training = module.training or (mean is None and variance is None)
    eps = eps_of(module)
    try:
        if process_group is None:
            return functional.batch_norm(
                input,
                mean,
                variance,
                weight,
                bias,
                training,
                momentum,
                eps,
                activation=activation,
                shortcut=shortcut,
                inplace=inplace,
                out_dtype=out_dtype,
            )
        arrays = {
            "x": input,
            "running_mean": mean,
            "running_var": variance,
            "weight": weight,
            "bias": bias,
            "shortcut": shortcut,
        }
        attributes = {
            "training": training,
            "momentum": momentum,
            "eps": eps,
            "activation": activation,
            "unbiased": False,
        }
        return ranks.normalize(
            _ops.BatchNorm, arrays, attributes, [process_group], out_dtype, inplace
        )
    except (ArgumentTypeError, ArgumentValueError):
        if batches is not None:  # A call with an argument error is not counted.
            batches.sub_(1)
        raise


def sync_batch_norm(module: nn.SyncBatchNorm, input: Tensor) -> Tensor:
    return batch_norm(module, input, process_group=group_to_sync(module, module.process_group))


def group_to_sync(module: nn.Module, group: ProcessGroup | None) -> ProcessGroup | None:
    """Returns the ranks that share a synchronized batch norm's statistics, if there are others."""
    if not (module.training and dist.is_available() and dist.is_initialized()):
        return None
    if group is None:
        group = dist.group.WORLD
    is_alone = isinstance(group, dist.ProcessGroup) and group.size() == 1
    return None if is_alone else group


def instance_norm(
    module: _private.NormBase,
    input: Tensor,
    activation: Choice = None,
    *,
    lengths: Lengths | None = None,
    modulation: Modulation | None = None,
    offset: Tensor | None = None,
    shortcut: Tensor | None = None,
    inplace: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    _private.check_rank(module, input)
    is_batched = input.dim() != _private.unbatched_rank(module)
    if not is_batched and shortcut is not None:
        shortcut = shortcut.unsqueeze(0)
    y = functional.instance_norm(
        input if is_batched else input.unsqueeze(0),
        module.running_mean,
        module.running_var,
        module.weight,
        module.bias,
        module.training or not module.track_running_stats,
        module.momentum or 0.0,
        eps_of(module),
        activation=activation,
        lengths=lengths,
        modulation=modulation,
        offset=offset,
        shortcut=shortcut,
        inplace=inplace,
        out_dtype=out_dtype,
    )
    return y if is_batched else y.squeeze(0)
