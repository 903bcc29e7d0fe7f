"""Keeps pickled Paddle layers loadable, wherever the code has moved since.

A pickle names a class or a function by its module and its name. Those in the table below are
fixed. Unpickling one imports `normkit.paddle` first, and that registers them as modules.
"""

import sys
import types
from typing import Any

from paddle import nn

from normkit.paddle._layers import spectral
from normkit.paddle._patching import classes, computed_weights

# Today's pickles hold these names.
_WRITTEN: dict[tuple[str, str], Any] = {
    ("normkit.paddle._classes", "restore"): classes.restore,
    ("normkit.paddle._computed_weights", "Marker"): computed_weights.Marker,
    ("normkit.paddle._patch", "_PatchedSpectralHook"): spectral.PatchedSpectralHook,
    ("normkit.paddle._spectral", "SpectralHook"): spectral.SpectralHook,
}
# Only pickles of the first release hold these names.
_ONLY_READ = {("normkit.paddle._computed_weights", "_restore"): classes.restore}


def register_names() -> None:
    for (path, name), value in (_WRITTEN | _ONLY_READ).items():
        module = sys.modules.setdefault(path, types.ModuleType(path))
        setattr(module, name, value)
    for (path, name), value in _WRITTEN.items():
        value.__module__ = path
        value.__qualname__ = name


def pop_original_class(layer: nn.Layer) -> type[nn.Layer] | None:
    """Removes and returns Paddle's class, where the first release's `patch` has noted it."""
    return vars(layer).pop("_normkit_original_class", None)


def lacks_marker(layer: nn.Layer, name: str) -> bool:
    """Tells whether the weight norm is the first release's, which Paddle finds no hook for."""
    hooks: Any = layer._forward_pre_hooks.values()
    marked = [hook.name for hook in hooks if isinstance(hook, computed_weights.Marker)]
    return name in computed_weights.axes_of(layer) and name not in marked
