"""The operators as functions, with the signatures of Paddle's own."""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from paddle.utils.decorator_utils import param_two_alias as _aliases

from normkit._ops.batch_norm import BatchNorm as _BatchNorm
from normkit._ops.batch_norm import InstanceNorm as _InstanceNorm
from normkit._ops.group_norm import GroupNorm as _GroupNorm
from normkit._ops.layer_norm import LayerNorm as _LayerNorm
from normkit._ops.layer_norm import RMSNorm as _RMSNorm
from normkit._ops.local_response_norm import LocalResponseNorm as _LocalResponseNorm
from normkit._ops.renorm import Renorm as _Renorm
from normkit._ops.weight_norm import WeightNorm as _WeightNorm
from normkit._ops.weight_norm import axis_for_dim as _axis_for_dim
from normkit.paddle import _extras
from normkit.paddle._bridge import apply as _apply
from normkit.paddle._conventions import channel_axis as _channel_axis
from normkit.paddle._memory import Tensor as _Tensor

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "renorm",
    "rms_norm",
    "weight_norm",
]


def group_norm(*args: _Any, **kwargs: _Any) -> _Tensor:
    """`paddle.nn.functional.group_norm`, and then `activation` in the same pass.

    Like Paddle's, it takes either of two orders:

        group_norm(x, num_groups, epsilon=1e-5, weight=None, bias=None, data_format="NCHW", ...)
        group_norm(input, num_groups, weight=None, bias=None, eps=1e-5)
    """
    named: dict[str, _Any] = {}
    if len(args) > 2 and (args[2] is None or hasattr(args[2], "stop_gradient")):
        if len(args) > 5:
            raise TypeError(f"group_norm: got {len(args)} arguments in PyTorch's order, expected 5")
        args, named = args[:2], dict(zip(("weight", "bias", "epsilon"), args[2:], strict=False))
    aliased = {name: kwargs.pop(alias) for alias, name in _ALIASES if alias in kwargs}
    return _group_norm(*args, **named, **aliased, **kwargs)  # type: ignore[misc]


_ALIASES = ("input", "x"), ("eps", "epsilon")


def _group_norm(
    x: _Tensor,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    data_format: str = "NCHW",
    name: str | None = None,
    *,
    activation: str | None = None,
    lengths: _Tensor | None = None,
    modulation: tuple[_Tensor, _Tensor] | None = None,
) -> _Tensor:
    axis = _channel_axis("group_norm", data_format)
    lengths = _extras.lengths("group_norm", lengths, x, axis)
    tensors = x, weight, bias, *_extras.modulation(modulation), lengths
    return _apply(_GroupNorm, tensors, num_groups, epsilon, axis, activation)


def instance_norm(
    x: _Tensor,
    running_mean: _Tensor | None = None,
    running_var: _Tensor | None = None,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    name: str | None = None,
    *,
    activation: str | None = None,
    lengths: _Tensor | None = None,
) -> _Tensor:
    """`paddle.nn.functional.instance_norm`, which keeps no running statistics either."""
    axis = _channel_axis("instance_norm", data_format)
    tensors = x, weight, bias, _extras.lengths("instance_norm", lengths, x, axis), None, None
    return _apply(_InstanceNorm, tensors, True, 0.0, eps, axis, activation, False)


def batch_norm(
    x: _Tensor,
    running_mean: _Tensor,
    running_var: _Tensor,
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    name: str | None = None,
    *,
    activation: str | None = None,
) -> _Tensor:
    """`paddle.nn.functional.batch_norm`, and then `activation` in the same pass."""
    axis = _channel_axis("batch_norm", data_format)
    mode = _extras.batch_mode(training, use_global_stats, momentum)
    tensors = x, weight, bias, None, running_mean, running_var
    return _apply(_BatchNorm, tensors, *mode, epsilon, axis, activation, False)


@_aliases(["x", "input"], ["epsilon", "eps"])
def layer_norm(
    x: _Tensor,
    normalized_shape: int | _Sequence[int],
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    *,
    channel_axis: int | None = None,
) -> _Tensor:
    """`paddle.nn.functional.layer_norm`. With `channel_axis`, over that axis and not the last."""
    shape, *parameters = _extras.shaped(normalized_shape, weight, bias)
    return _apply(_LayerNorm, (x, *parameters, None), shape, epsilon, channel_axis)


def rms_norm(
    input: _Tensor,
    normalized_shape: int | _Sequence[int],
    weight: _Tensor | None = None,
    eps: float = 1e-5,
    name: str | None = None,
    *,
    channel_axis: int | None = None,
) -> _Tensor:
    """`paddle.nn.functional.rms_norm`. With `channel_axis`, over that axis and not the last."""
    shape, *parameters = _extras.shaped(normalized_shape, weight, None)
    return _apply(_RMSNorm, (input, *parameters, None), shape, eps, channel_axis)


def add_layer_norm(
    x: _Tensor,
    residual: _Tensor,
    normalized_shape: int | _Sequence[int],
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
    *,
    channel_axis: int | None = None,
) -> tuple[_Tensor, _Tensor]:
    """`layer_norm(x + residual)` and `x + residual`, in one pass."""
    shape, *parameters = _extras.shaped(normalized_shape, weight, bias)
    tensors = x, *parameters, _extras.residual("add_layer_norm", residual)
    return _apply(_LayerNorm, tensors, shape, epsilon, channel_axis)


def add_rms_norm(
    input: _Tensor,
    residual: _Tensor,
    normalized_shape: int | _Sequence[int],
    weight: _Tensor | None = None,
    eps: float = 1e-5,
    name: str | None = None,
    *,
    channel_axis: int | None = None,
) -> tuple[_Tensor, _Tensor]:
    """`rms_norm(input + residual)` and `input + residual`, in one pass."""
    shape, *parameters = _extras.shaped(normalized_shape, weight, None)
    tensors = input, *parameters, _extras.residual("add_rms_norm", residual)
    return _apply(_RMSNorm, tensors, shape, eps, channel_axis)


def local_response_norm(
    x: _Tensor,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    data_format: str = "NCHW",
    name: str | None = None,
) -> _Tensor:
    """`paddle.nn.functional.local_response_norm`."""
    axis = _channel_axis("local_response_norm", data_format)
    return _apply(_LocalResponseNorm, (x,), size, alpha, beta, k, axis, "torch")


def renorm(x: _Tensor, p: float, axis: int, max_norm: float) -> _Tensor:
    """`paddle.renorm`: scale each slice along `axis` whose p-norm exceeds `max_norm` down to it."""
    return _apply(_Renorm, (x,), p, axis, max_norm)


def weight_norm(v: _Tensor, g: _Tensor, dim: int | None = 0) -> _Tensor:
    """`g * v / norm(v)`, with the norm over every axis but `dim`, or over all for None and -1."""
    return _apply(_WeightNorm, (v, g), _axis_for_dim(dim))
