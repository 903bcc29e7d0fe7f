"""Fuses a norm with the activation after it, deciding anew on each call.

Neither module changes its meaning, so an activation that serves other call sites stays safe.
"""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from normkit._core.activations import Choice, recognized
from normkit.torch import _private
from normkit.torch._layers import modules
from normkit.torch._patching.norms import ARGUMENT_ERRORS, OURS, Function, is_genuine

NORMS = nn.GroupNorm, _private.BatchNorm, _private.InstanceNorm
_OWN_FORWARDS = modules.GroupNorm.forward, modules._BatchNorm.forward, modules._InstanceNorm.forward


def activation(module: nn.Module) -> Choice:
    """What the module computes, if a kernel can compute it."""
    cls = type(module)
    if not _is_as_written(cls, cls.forward):  # type: ignore[arg-type]  # Classes are hashable.
        return None
    if cls.__module__ == "transformers.activations":
        if cls.__name__ == "GELUActivation" and module.act is F.gelu:
            return "gelu"
        return "silu" if cls.__name__ == "SiLUActivation" else None
    has_other_bounds = isinstance(module, nn.ReLU6) and (module.min_val, module.max_val) != (0, 6)
    if cls is not getattr(nn, cls.__name__, None) or has_other_bounds:
        return None
    return recognized(cls.__name__, lambda name: getattr(module, name))


@functools.cache
def _is_as_written(cls: type[nn.Module], forward: Function) -> bool:
    return any(is_genuine(forward, owner) for owner in cls.__mro__[:2])


@functools.cache
def _forward_for(cls: type[nn.Module]) -> Callable[..., Tensor]:
    return next(OURS[base] for base in NORMS if issubclass(cls, base))


def _is_plain(following: nn.Module) -> bool:
    return not _private.is_watched(following) and "forward" not in vars(following)


def _fused(norm: object, following: object, x: object) -> Tensor | None:
    """None where both modules must be called."""
    if (
        not isinstance(norm, NORMS)
        or not isinstance(x, Tensor)
        or isinstance(norm, nn.SyncBatchNorm)
    ):
        return None
    if (own := vars(norm).get("forward")) is not None:
        takes_activation = getattr(own, "plain_norm", False)
    else:
        takes_activation = type(norm).forward in _OWN_FORWARDS and norm.activation is None
    if not takes_activation or _private.is_watched(norm) or not isinstance(following, nn.Module):
        return None
    if (choice := activation(following)) is None or not _is_plain(following):
        return None
    try:
        return _forward_for(type(norm))(norm, x, choice)  # type: ignore[arg-type]
    except ARGUMENT_ERRORS:
        return None


def pair(self: nn.Module, norm: str, following: str, is_optional: bool, x: object) -> object:
    """`self.<following>(self.<norm>(x))`. An optional module may be None."""
    module = getattr(self, norm)
    y = _fused(module, getattr(self, following), x)
    return _follow(self, following, is_optional, module(x)) if y is None else y


def _follow(self: nn.Module, following: str, is_optional: bool, y: object) -> object:
    module = getattr(self, following)  # Only now, since a hook on the norm may have replaced it.
    return y if is_optional and module is None else module(y)


def sequential(self: nn.Sequential, input: object) -> object:
    """The `forward` of a converted `nn.Sequential`."""
    layers, index = list(self), 0
    while index < len(layers):
        has_next = index + 1 < len(layers)
        y = _fused(layers[index], layers[index + 1], input) if has_next else None
        if y is None:
            input = layers[index](input)
            index += 1
        else:
            input = y
            index += 2
    return input


def own_group_norm(self: nn.GroupNorm, following: str, is_optional: bool, x: Tensor) -> object:
    """`self.<following>(F.group_norm(x, ...))`, in the `forward` of a subclass of that module."""
    choice, module = None, getattr(self, following)
    if isinstance(module, nn.Module) and _is_plain(module):
        choice = activation(module)
    try:
        if choice:
            return OURS[nn.GroupNorm](self, x, choice)
        y = OURS[nn.GroupNorm](self, x)
    except ARGUMENT_ERRORS:
        y = F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
    return _follow(self, following, is_optional, y)
