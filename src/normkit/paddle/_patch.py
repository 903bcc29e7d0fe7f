"""Converts a model in place by swapping classes, so parameters, hooks and modes survive."""

import logging
from typing import Any, TypeVar

from paddle import nn
from paddle.nn.utils.spectral_norm_hook import SpectralNorm
from paddle.nn.utils.weight_norm_hook import WeightNorm

from normkit._ops.weight_norm import axis_for_dim
from normkit.paddle import _classes, _fusion
from normkit.paddle._computed_weights import Marker, normalized, set_normalized
from normkit.paddle._layers import REPLACEMENTS
from normkit.paddle._spectral import SpectralHook

_Layer = TypeVar("_Layer", bound=nn.Layer)
# Where a layer keeps what `unpatch` restores. Only the first release's pickles have the first.
_CLASS, _HOOKS = "_normkit_original_class", "_normkit_original_hooks"


class _PatchedSpectralHook(SpectralHook):
    """Told apart from those of `utils.spectral_norm`, which `unpatch` leaves."""


def layers(function: str, model: nn.Layer) -> list[nn.Layer]:
    if not isinstance(model, nn.Layer):
        found = type(model).__name__
        raise TypeError(f"{function}: model is a {found}, expected a paddle.nn.Layer")
    return model.sublayers(include_self=True)


def patch(model: _Layer) -> _Layer:
    """Make the model's norms use normkit, fused with the next activation in a `Sequential`."""
    every = layers("patch", model)
    for layer in reversed(every):  # A sequence looks at what its members have become.
        convert(layer)
    converted = sum(map(_converted_norms, every))
    left = [type(layer).__name__ for layer in every if why_left(layer)]
    names = f" ({', '.join(sorted(set(left)))})" if left else ""
    level = logging.WARNING if left or not converted else logging.INFO
    message = "normkit.paddle.patch converted %d norms and left %d%s."
    logging.getLogger("normkit").log(level, message, converted, len(left), names)
    return model


def unpatch(model: _Layer) -> _Layer:
    """Undo `patch`."""
    for layer in layers("unpatch", model):
        revert(layer)
    return model


def convert(layer: nn.Layer) -> None:
    is_norm = _classes.form_of(layer).base in REPLACEMENTS
    if (is_norm and not _ignores_format(layer)) or _fusion.has_pair(layer):
        _classes.change(layer, is_patched=True)
    hook: Any
    for key, hook in list(layer._forward_pre_hooks.items()):
        if type(hook) is SpectralNorm:
            hook.__class__ = _PatchedSpectralHook
        elif type(hook) is WeightNorm:
            vars(layer).setdefault(_HOOKS, {})[key] = hook
            layer._forward_pre_hooks[key] = Marker(hook.name, hook.dim)  # type: ignore[assignment]
            delattr(layer, hook.name)
            set_normalized(layer, {**normalized(layer), hook.name: axis_for_dim(hook.dim)})


def revert(layer: nn.Layer) -> None:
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
    base = vars(layer).pop(_CLASS, _classes.form_of(layer).base)
    _classes.change(layer, base=base, is_patched=False)


def why_left(layer: nn.Layer) -> str | None:
    """Why a patched model's layer is not normkit's, if it seems to be a norm."""
    if isinstance(layer, tuple(REPLACEMENTS.values())):
        return None
    if isinstance(layer, tuple(REPLACEMENTS)):
        return "Paddle's own ignores its data_format" if _ignores_format(layer) else "a subclass"
    is_named = "norm" in type(layer).__name__.lower() and not layer._sub_layers
    return "normkit has no layer for it" if is_named else None


def _ignores_format(layer: nn.Layer) -> bool:
    """Paddle's instance norm does, and a trained model depends on that."""
    return "InstanceNorm" in type(layer).__name__ and "NC" not in getattr(
        layer, "_data_format", "NC"
    )


def _converted_norms(layer: nn.Layer) -> int:
    form, hooks = _classes.form_of(layer), layer._forward_pre_hooks.values()
    spectral = sum(isinstance(hook, SpectralHook) for hook in hooks)
    return int(form.is_patched and form.base in REPLACEMENTS) + len(form.axes) + spectral
