"""Fuses a norm with the activation after it, deciding anew on each call.

Neither module changes its meaning, so an activation that serves other call sites stays safe.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from normkit._core.activations import Choice, recognized
from normkit.torch import _private
from normkit.torch._layers import modules
from normkit.torch._patching.norms import OURS, REFUSALS, is_genuine

NORMS = nn.GroupNorm, _private.BatchNorm, _private.InstanceNorm
_OWN = modules.GroupNorm.forward, modules._BatchNorm.forward, modules._InstanceNorm.forward


def activation(module: Any) -> Choice:
    """What the module computes, if a kernel can compute it."""
    cls = type(module)
    if not any(is_genuine(cls.forward, owner) for owner in cls.__mro__[:2]):
        return None
    if cls.__module__ == "transformers.activations":
        if cls.__name__ == "GELUActivation" and module.act is F.gelu:
            return "gelu"
        return "silu" if cls.__name__ == "SiLUActivation" else None
    is_moved = cls is nn.ReLU6 and (module.min_val, module.max_val) != (0, 6)
    if cls is not getattr(nn, cls.__name__, None) or is_moved:
        return None
    return recognized(cls.__name__, lambda name: getattr(module, name))


def _is_plain(following: nn.Module) -> bool:
    return not _private.is_watched(following) and "forward" not in vars(following)


def _fused(norm: Any, following: Any, x: Any) -> Tensor | None:
    """None where both modules must be called."""
    if (
        not isinstance(norm, NORMS)
        or not isinstance(x, Tensor)
        or isinstance(norm, nn.SyncBatchNorm)
    ):
        return None
    if (own := vars(norm).get("forward")) is not None:
        takes_one = getattr(own, "plain_norm", False)
    else:
        takes_one = type(norm).forward in _OWN and norm.activation is None
    if not takes_one or _private.is_watched(norm) or not isinstance(following, nn.Module):
        return None
    if (choice := activation(following)) is None or not _is_plain(following):
        return None
    try:
        return next(OURS[base] for base in NORMS if isinstance(norm, base))(norm, x, choice)
    except REFUSALS:
        return None


def pair(norm: Any, following: Any, x: Any) -> Any:
    """`following(norm(x))`."""
    y = _fused(norm, following, x)
    return following(norm(x)) if y is None else y


def forward(self: nn.Sequential, input: Any) -> Any:
    """That of a converted `nn.Sequential`."""
    layers, is_done = list(self), False
    for index, module in enumerate(layers):
        if is_done:
            is_done = False
            continue
        y = _fused(module, layers[index + 1], input) if index + 1 < len(layers) else None
        input, is_done = module(input) if y is None else y, y is not None
    return input


def own_group_norm(self: nn.GroupNorm, following: Any, x: Any) -> Any:
    """`following(F.group_norm(x, ...))`, in the `forward` of a subclass of `nn.GroupNorm`."""
    choice = activation(following) if isinstance(following, nn.Module) else None
    try:
        if choice and _is_plain(following):
            return OURS[nn.GroupNorm](self, x, choice)
        y = OURS[nn.GroupNorm](self, x)
    except REFUSALS:
        y = F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
    return following(y)
