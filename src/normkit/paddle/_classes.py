"""The class of a converted layer: a generated subclass that tables of classes take for its base."""

import functools
from typing import Any, NamedTuple

from paddle import nn

from normkit.paddle import _fusion, functional
from normkit.paddle._layers import REPLACEMENTS


class Form(NamedTuple):
    base: Any
    axes: tuple[
        tuple[str, int | None], ...
    ] = ()  # computed weights, and what their norms leave out
    is_patched: bool = False


class _StandsForBase(type):
    """`paddle.flops` and its kind look `type(layer)` up in a dictionary."""

    def __hash__(cls) -> int:
        form = vars(cls).get("_normkit_form")
        return hash(form.base) if form else id(cls)

    def __eq__(cls, other: object) -> bool:
        form = vars(cls).get("_normkit_form")
        return other is cls or bool(form and other is form.base)


def form_of(layer: nn.Layer) -> Form:
    return vars(type(layer)).get("_normkit_form") or Form(type(layer))


def change(layer: nn.Layer, **changes: Any) -> None:
    object.__setattr__(layer, "__class__", _class_for(form_of(layer)._replace(**changes)))


def restore(*form: Any) -> Any:
    """Pickles name this function."""
    return object.__new__(_class_for(Form(*form)))


@functools.cache
def _class_for(form: Form) -> Any:
    base, axes, is_patched = form
    if not axes and not is_patched:
        return base
    members = {name: _computed(name, axis) for name, axis in axes} | {
        "__module__": base.__module__,
        "__reduce_ex__": lambda layer, _: (restore, tuple(form), layer.__getstate__()),
        "_normkit_form": form,
    }
    if is_patched and base not in REPLACEMENTS:
        members["forward"] = _fusion.forward
    kind = _StandsForBase if type(base) is type else type(base)
    return kind(base.__name__, (REPLACEMENTS.get(base, base) if is_patched else base,), members)


def _computed(name: str, axis: int | None) -> Any:
    """Paddle's hook stores the weight at each call, so it is stale after a checkpoint is loaded."""
    return property(
        lambda layer: functional.weight_norm(
            getattr(layer, f"{name}_v"), getattr(layer, f"{name}_g"), axis
        )
    )
