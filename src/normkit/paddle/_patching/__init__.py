"""Converts a model in place by swapping classes, so parameters, hooks and modes survive."""

import logging
from typing import Any, TypeVar

from paddle import nn
from paddle.nn.utils.spectral_norm_hook import SpectralNorm
from paddle.nn.utils.weight_norm_hook import WeightNorm

from normkit._ops.weight_norm import axis_for_dim
from normkit.paddle._kernels import tracer
from normkit.paddle._layers.layers import REPLACEMENTS
from normkit.paddle._layers.spectral import PatchedSpectralHook, SpectralHook
from normkit.paddle._patching import classes, computed_weights, fusion, stored

_Layer = TypeVar("_Layer", bound=nn.Layer)
_ORIGINAL_HOOKS = "_normkit_original_hooks"  # Here a layer keeps Paddle's weight norm hooks.

stored.register_names()
tracer.skip_own_frames(traced=fusion.forward)


def patch(model: _Layer) -> _Layer:
    """Makes the norms of `model` use normkit, in place, and returns it.

    Parameters and checkpoints stay as they are. In a `Sequential`, a norm is fused with the next
    activation.

    >>> import paddle, normkit.paddle as nk
    >>> model = nk.patch(paddle.nn.Sequential(paddle.nn.GroupNorm(2, 8), paddle.nn.ReLU()))
    """
    layers = layers_of("patch", model)
    for layer in reversed(layers):  # A `Sequential` looks at what its members have become.
        convert(layer)
    converted = sum(map(_count_converted_norms, layers))
    left = [type(layer).__name__ for layer in layers if why_left(layer)]
    names = f" ({', '.join(sorted(set(left)))})" if left else ""
    level = logging.WARNING if left or not converted else logging.INFO
    message = "normkit.paddle.patch converted %d norms and left %d%s."
    logging.getLogger("normkit").log(level, message, converted, len(left), names)
    return model


def unpatch(model: _Layer) -> _Layer:
    """Gives `model` the layers that it had before `patch`, in place, and returns it.

    >>> import paddle, normkit.paddle as nk
    >>> model = nk.unpatch(nk.patch(paddle.nn.GroupNorm(2, 8)))
    """
    for layer in layers_of("unpatch", model):
        revert(layer)
    return model


def layers_of(function: str, model: object) -> list[nn.Layer]:
    if not isinstance(model, nn.Layer):
        found = type(model).__name__
        raise TypeError(f"{function}: model is a {found}, expected a paddle.nn.Layer")
    return model.sublayers(include_self=True)


def convert(layer: nn.Layer) -> None:
    conversion = classes.conversion_of(layer)
    is_replaceable = conversion.base in REPLACEMENTS and not _ignores_data_format(layer)
    if is_replaceable or fusion.has_pair(layer):
        classes.convert(layer, conversion._replace(is_patched=True))
    hooks = _pre_hooks(layer)
    for key, hook in list(hooks.items()):
        if type(hook) is SpectralNorm:
            hook.__class__ = PatchedSpectralHook
        elif type(hook) is WeightNorm:
            vars(layer).setdefault(_ORIGINAL_HOOKS, {})[key] = hook
            hooks[key] = computed_weights.Marker(hook.name, hook.dim)
            delattr(layer, hook.name)
            computed_weights.start_computing(layer, hook.name, axis_for_dim(hook.dim))


def revert(layer: nn.Layer) -> None:
    hooks = _pre_hooks(layer)
    for hook in hooks.values():
        if type(hook) is PatchedSpectralHook:
            hook.__class__ = SpectralNorm  # type: ignore[assignment]
    for key, hook in vars(layer).pop(_ORIGINAL_HOOKS, {}).items():
        if hook.name in computed_weights.axes_of(layer):  # The user may have removed the norm.
            computed_weights.stop_computing(layer, hook.name)
            hooks[key] = hook
            setattr(layer, hook.name, hook.compute_weight(layer))
    conversion = classes.conversion_of(layer)
    base = stored.pop_original_class(layer) or conversion.base
    classes.convert(layer, conversion._replace(base=base, is_patched=False))


def why_left(layer: nn.Layer) -> str | None:
    """Returns why `patch` has left a layer that seems to be a norm, or None for any other layer."""
    if isinstance(layer, tuple(REPLACEMENTS.values())):
        return None
    if isinstance(layer, tuple(REPLACEMENTS)):
        if _ignores_data_format(layer):
            return "Paddle's own ignores its data_format"
        return "a subclass"
    seems_a_norm = "norm" in type(layer).__name__.lower() and not layer._sub_layers
    return "normkit has no layer for it" if seems_a_norm else None


def _pre_hooks(layer: nn.Layer) -> dict[int, Any]:
    """Returns the hooks untyped, since Paddle's type hints do not allow for its own hooks."""
    return layer._forward_pre_hooks


def _ignores_data_format(layer: nn.Layer) -> bool:
    """Tells whether the layer is a channels-last instance norm.

    Paddle's own ignores that format, and a trained model depends on it.
    """
    if "InstanceNorm" not in type(layer).__name__:
        return False
    return "NC" not in getattr(layer, "_data_format", "NC")


def _count_converted_norms(layer: nn.Layer) -> int:
    conversion = classes.conversion_of(layer)
    spectral_hooks = [hook for hook in _pre_hooks(layer).values() if isinstance(hook, SpectralHook)]
    count = len(conversion.weight_axes) + len(spectral_hooks)
    if conversion.is_patched and conversion.base in REPLACEMENTS:
        count += 1
    return count
