"""Pickles name this module."""

from typing import Any

from normkit.torch._patching import forwards


def restore(base: Any, kind: forwards.Kind) -> Any:
    """An empty module, converted. The base's source may have changed since it was stored."""
    module = object.__new__(base)
    if forwards.implementation(base, base.forward, kind):
        forwards.Forward(module, kind, restore).install()
    return module
