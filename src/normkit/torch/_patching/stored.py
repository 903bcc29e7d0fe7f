"""Keeps pickled PyTorch modules loadable, wherever the code has moved since.

A pickle names a class or a function by its module and its name. Those in the tables below are
fixed. Unpickling one imports `normkit.torch` first, and that registers them. Pickles also hold
the arguments of `Forward`, its kinds, and the fields of `hand_written.Recipe` in their order.
"""

import sys
import types

from torch import Tensor, nn

from normkit.torch import parametrizations
from normkit.torch._patching import forwards, norms, weight_hooks


def restore(base: type[nn.Module], kind: forwards.Kind | tuple[str, ...]) -> nn.Module:
    """Returns an empty module for unpickling to fill, converted if its kind still applies.

    The first releases stored a tuple as the kind of a module whose source they had rewritten.
    Such a block now runs its own `forward`, and such a norm is converted like any subclass.
    """
    module = object.__new__(base)
    if isinstance(kind, tuple):
        if not issubclass(base, norms.MODULES):
            return module
        kind = "subclass"
    if forwards.implementation(base, kind) is not None:
        forwards.Forward(module, kind, restore).install()
    return module


# These were the first release's hooks for `load_state_dict`. They outlive a parametrization.
def _rename_weight_norm_keys(name: str, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    parametrizations._rename(parametrizations._WEIGHT_NORM_KEYS, name, None, state, prefix)


def _rename_spectral_norm_keys(
    name: str, state: dict[str, Tensor], prefix: str, *_: object
) -> None:
    parametrizations._rename(parametrizations._SPECTRAL_NORM_KEYS, name, None, state, prefix)


# Pickles that are written today hold these names.
_WRITTEN = {
    ("normkit.torch._patching", "SpectralHook"): weight_hooks.SpectralHook,
    ("normkit.torch._patching", "WeightHook"): weight_hooks.WeightHook,
    ("normkit.torch._patching", "refresh"): weight_hooks.refresh,
    ("normkit.torch._patching.classes", "restore"): restore,
    ("normkit.torch._patching.forwards", "Forward"): forwards.Forward,
    ("normkit.torch.parametrizations", "_SpectralNorm"): parametrizations._SpectralNorm,
    ("normkit.torch.parametrizations", "_WeightNorm"): parametrizations._WeightNorm,
    ("normkit.torch.parametrizations", "_rename"): parametrizations._rename,
}
# Only the first release's pickles hold these names, and copies that were made of them since.
_FROM_FIRST_RELEASE = {
    ("normkit.torch.parametrizations", "_rename_old_keys"): _rename_weight_norm_keys,
    ("normkit.torch.parametrizations", "_rename_old_spectral_keys"): _rename_spectral_norm_keys,
}


def register_names() -> None:
    """Makes each name in the tables importable, and the one under which its object is pickled."""
    for (path, name), value in (_WRITTEN | _FROM_FIRST_RELEASE).items():
        module = sys.modules.setdefault(path, types.ModuleType(path))
        setattr(module, name, value)
        value.__module__ = path
        value.__qualname__ = name  # type: ignore[attr-defined]
