"""The operators as functions, with the signatures of Paddle's own."""

from typing import Any as _Any

from normkit._ops.group_norm import GroupNorm as _GroupNorm
from normkit._ops.local_response_norm import LocalResponseNorm as _LocalResponseNorm
from normkit._ops.renorm import Renorm as _Renorm
from normkit._ops.weight_norm import WeightNorm as _WeightNorm
from normkit._ops.weight_norm import axis_for_dim as _axis_for_dim
from normkit.paddle._bridge import apply as _apply
from normkit.paddle._conventions import channel_axis as _channel_axis
from normkit.paddle._memory import Tensor as _Tensor

__all__ = ["group_norm", "local_response_norm", "renorm", "weight_norm"]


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
) -> _Tensor:
    axis = _channel_axis("group_norm", data_format)
    return _apply(_GroupNorm, (x, weight, bias), num_groups, epsilon, axis, activation)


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
