"""Fuses a norm with the activation after it in an `nn.Sequential`, deciding anew on each call.

Neither module changes its meaning, so an activation that is also called elsewhere stays safe.
"""

import functools
from collections.abc import Callable

from torch import Tensor, nn

from normkit._core.activations import Choice, recognized
from normkit.torch import _private
from normkit.torch._layers import modules
from normkit.torch._patching.norms import ARGUMENT_ERRORS, OURS, Function, is_genuine

NORMS = nn.GroupNorm, _private.BatchNorm, _private.InstanceNorm
_OWN_FORWARDS = modules.GroupNorm.forward, modules._BatchNorm.forward, modules._InstanceNorm.forward


def activation(module: nn.Module) -> Choice:
    """Returns the activation that the module computes, or None if no kernel has it."""
    cls = type(module)
    if not _is_as_written(cls, cls.forward):  # type: ignore[arg-type]  # Classes are hashable.
        return None
    has_other_bounds = isinstance(module, nn.ReLU6) and (module.min_val, module.max_val) != (0, 6)
    if cls is not getattr(nn, cls.__name__, None) or has_other_bounds:
        return None
    return recognized(cls.__name__, lambda name: getattr(module, name))


@functools.cache
def _is_as_written(cls: type[nn.Module], forward: Function) -> bool:
    """Returns whether `forward` is the class's own or its base's, as `nn.ReLU6`'s is."""
    return any(is_genuine(forward, owner) for owner in cls.__mro__[:2])


@functools.cache
def _forward_for(cls: type[nn.Module]) -> Callable[..., Tensor]:
    return next(OURS[base] for base in NORMS if issubclass(cls, base))


def _takes_activation(norm: nn.Module) -> bool:
    """Returns whether the module is a norm whose `forward` is normkit's, without an activation."""
    if not isinstance(norm, NORMS) or isinstance(norm, nn.SyncBatchNorm):
        return False
    if (own := vars(norm).get("forward")) is not None:
        return getattr(own, "plain_norm", False)
    return type(norm).forward in _OWN_FORWARDS and norm.activation is None


def _fused(norm: nn.Module, following: object, x: object) -> Tensor | None:
    """Returns `following(norm(x))` from one kernel, or None if both modules must be called."""
    if not (_takes_activation(norm) and isinstance(following, nn.Module) and isinstance(x, Tensor)):
        return None
    if (choice := activation(following)) is None or "forward" in vars(following):
        return None
    if _private.is_watched(norm) or _private.is_watched(following):
        return None
    try:
        return _forward_for(type(norm))(norm, x, choice)  # type: ignore[arg-type]
    except ARGUMENT_ERRORS:
        return None


def sequential(self: nn.Sequential, input: object) -> object:
    """Runs a converted `nn.Sequential`, with one call for each pair that can be fused."""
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
