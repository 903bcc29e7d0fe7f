"""Converts a model in place by swapping classes, so parameters, hooks and modes stay as they are."""

from collections.abc import Iterator
from typing import Any, TypeVar

from paddle import nn
from paddle.nn.utils import weight_norm_hook

from normkit.paddle import functional
from normkit.paddle._layers import GroupNorm, LocalResponseNorm
from normkit.paddle._memory import Tensor

_Layer = TypeVar("_Layer", bound=nn.Layer)
_ORIGINAL = "_normkit_original_class"


class WeightNormHook(weight_norm_hook.WeightNorm):
    def compute_weight(self, layer: nn.Layer) -> Tensor:
        v, g = getattr(layer, f"{self.name}_v"), getattr(layer, f"{self.name}_g")
        return functional.weight_norm(v, g, self.dim)


_REPLACEMENTS = {kind.__base__: kind for kind in (GroupNorm, LocalResponseNorm, WeightNormHook)}


def _parts(function: str, model: nn.Layer) -> Iterator[Any]:
    if not isinstance(model, nn.Layer):
        raise TypeError(
            f"{function}: model is a {type(model).__name__}, expected a paddle.nn.Layer"
        )
    for layer in model.sublayers(include_self=True):
        yield layer
        yield from layer._forward_pre_hooks.values()


def patch(model: _Layer) -> _Layer:
    """Make the model's group norms, LRNs and weight norms use normkit. Subclasses are left alone."""
    for part in _parts("patch", model):
        if replacement := _REPLACEMENTS.get(type(part)):
            vars(part)[_ORIGINAL] = type(part)
            object.__setattr__(part, "__class__", replacement)
    return model


def unpatch(model: _Layer) -> _Layer:
    """Undo `patch`."""
    for part in _parts("unpatch", model):
        if type(part) in _REPLACEMENTS.values() and _ORIGINAL in vars(part):
            object.__setattr__(part, "__class__", vars(part).pop(_ORIGINAL))
    return model
