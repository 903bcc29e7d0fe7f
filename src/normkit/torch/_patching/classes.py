"""The classes of converted modules: each has its base's name, and another `forward`."""

import functools
import itertools
from typing import Any

import torch
from torch import nn

from normkit.torch._patching import call_sites, fusion, hand_written, norms

Kind = str | tuple[str, ...]
"""Which `forward` a class gets. A tuple names the norms whose call sites are fused."""

_BASE = "_normkit_base"
# PyTorch puts a generated class on top of a module's own, and expects to find it there later.
_GENERATED = "Parametrized", "FSDP"


def converted(module: nn.Module) -> Any:
    """The class that the module should have instead of its own, if any."""
    if hasattr(type(module), _BASE) or (kind := _kind(module)) is None:
        return None
    own = _own(type(module))
    applies = own.forward is type(module).forward and _forward(own, kind) is not None
    return _replace_own(type(module), _subclass(own, kind)) if applies else None


def original(cls: Any) -> Any:
    base = vars(_own(cls)).get(_BASE)
    return None if base is None else _replace_own(cls, base)


def restore(base: Any, kind: Kind) -> Any:
    """Pickles name this function. The base's source may have changed since."""
    return object.__new__(base if _forward(base, kind) is None else _subclass(base, kind))


def _kind(module: nn.Module) -> Kind | None:
    if isinstance(module, torch.jit.ScriptModule):
        return None
    if norms.replacement(type(module)):
        return "norm"
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        pairs = itertools.pairwise(module)
        has_pair = any(isinstance(a, fusion.NORMS) and fusion.activation(b) for a, b in pairs)
        return "sequential" if has_pair else None
    home = getattr(type(module).forward, "__module__", None) or ""
    if not home.startswith(("diffusers.", "transformers")):
        return None
    names = tuple(
        name for name, child in module._modules.items() if isinstance(child, fusion.NORMS)
    )
    if names or isinstance(module, nn.GroupNorm):
        return names
    return "hand_written" if hand_written.recognize(module) else None


@functools.cache
def _forward(base: Any, kind: Kind) -> Any:
    if isinstance(kind, tuple):
        return call_sites.fused(base.forward, kind)
    if kind == "norm":
        return norms.replacement(base)
    return fusion.forward if kind == "sequential" else hand_written.wrap(base.forward)


@functools.cache
def _subclass(base: Any, kind: Kind) -> Any:
    members = {
        _BASE: base,
        "forward": _forward(base, kind),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": lambda module, _: (restore, (base, kind), module.__getstate__()),
    }
    if kind == "norm" and getattr(base, "cls_to_become", None):  # a lazy module's final class
        members["cls_to_become"] = _subclass(base.cls_to_become, kind)
    return type(base)(base.__name__, (base,), members)


def _own(cls: Any) -> Any:
    """The module's own class, beneath those that PyTorch generated."""
    while any(cls.__name__ == prefix + cls.__bases__[-1].__name__ for prefix in _GENERATED):
        cls = cls.__bases__[-1]
    return cls


def _replace_own(cls: Any, own: Any) -> Any:
    """Copies of the generated classes, on another base. Deep copies share the old ones."""
    if _own(cls) is cls:
        return own
    bases = *cls.__bases__[:-1], _replace_own(cls.__bases__[-1], own)
    return type(cls)(cls.__name__, bases, dict(vars(cls)))
