"""Converts a model in place by swapping classes, so parameters, hooks and modes survive."""

from typing import Any, TypeVar

from paddle import nn
from paddle.nn.utils.spectral_norm_hook import SpectralNorm
from paddle.nn.utils.weight_norm_hook import WeightNorm

from normkit._ops.weight_norm import axis_for_dim
from normkit.paddle._computed_weights import normalized, set_normalized
from normkit.paddle._layers import REPLACEMENTS
from normkit.paddle._spectral import SpectralHook

_Layer = TypeVar("_Layer", bound=nn.Layer)
# Where a layer keeps what `unpatch` restores.
_CLASS, _HOOKS = "_normkit_original_class", "_normkit_original_hooks"


class _PatchedSpectralHook(SpectralHook):
    """Told apart from those of `utils.spectral_norm`, which `unpatch` leaves."""


def _layers(function: str, model: nn.Layer) -> list[nn.Layer]:
    if not isinstance(model, nn.Layer):
        found = type(model).__name__
        raise TypeError(f"{function}: model is a {found}, expected a paddle.nn.Layer")
    return model.sublayers(include_self=True)


def patch(model: _Layer) -> _Layer:
    """Make the model's norms use normkit. Subclasses keep theirs."""
    for layer in _layers("patch", model):
        # Paddle's instance norm ignores data_format, and a trained model depends on that.
        ignores_format = "InstanceNorm" in type(layer).__name__ and "NC" not in getattr(
            layer, "_data_format", "NC"
        )
        if (replacement := REPLACEMENTS.get(type(layer))) and not ignores_format:
            vars(layer)[_CLASS] = type(layer)
            object.__setattr__(layer, "__class__", replacement)
        hooks: dict[int, Any] = dict(layer._forward_pre_hooks)
        for key, hook in hooks.items():
            if type(hook) is SpectralNorm:
                hook.__class__ = _PatchedSpectralHook
            elif type(hook) is WeightNorm:
                vars(layer).setdefault(_HOOKS, {})[key] = hook
                del layer._forward_pre_hooks[key]
                delattr(layer, hook.name)
                set_normalized(layer, {**normalized(layer), hook.name: axis_for_dim(hook.dim)})
    return model


def unpatch(model: _Layer) -> _Layer:
    """Undo `patch`."""
    for layer in _layers("unpatch", model):
        hook: Any
        for hook in layer._forward_pre_hooks.values():
            if type(hook) is _PatchedSpectralHook:  # type: ignore[comparison-overlap]
                hook.__class__ = SpectralNorm  # type: ignore[assignment]
        for key, hook in vars(layer).pop(_HOOKS, {}).items():
            remaining = normalized(layer)
            if hook.name in remaining:  # Unless the weight norm has been removed since.
                del remaining[hook.name]
                set_normalized(layer, remaining)
                layer._forward_pre_hooks[key] = hook
                setattr(layer, hook.name, hook.compute_weight(layer))
        if _CLASS in vars(layer):
            axes = normalized(layer)
            object.__setattr__(layer, "__class__", vars(layer).pop(_CLASS))
            set_normalized(layer, axes)
    return model
