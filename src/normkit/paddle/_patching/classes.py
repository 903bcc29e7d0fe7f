"""Generates the class of a converted layer: a subclass that tables of classes take for its base.

A layer is converted by `patch`, by weight norm, or by both. Its `Conversion` says which.
"""

import functools
from typing import NamedTuple

from paddle import Tensor, nn
from paddle.pir import Value

from normkit.paddle import functional
from normkit.paddle._layers.layers import REPLACEMENTS
from normkit.paddle._patching import fusion

WeightAxes = tuple[tuple[str, int | None], ...]
"""Each pair has the name of a weight under weight norm, and the axis that its norm leaves out."""

_CONVERSION = "_normkit_conversion"  # Here a generated class keeps its `Conversion`.


class Conversion(NamedTuple):
    base: type[nn.Layer]
    weight_axes: WeightAxes = ()
    is_patched: bool = False


class _StandsForBase(type):
    """Makes a class equal its base, since tools like `paddle.flops` look a layer's type up."""

    def __hash__(cls) -> int:
        conversion = vars(cls).get(_CONVERSION)
        return id(cls) if conversion is None else hash(conversion.base)

    def __eq__(cls, other: object) -> bool:
        conversion = vars(cls).get(_CONVERSION)
        return other is cls or (conversion is not None and other is conversion.base)


def conversion_of(layer: nn.Layer) -> Conversion:
    return vars(type(layer)).get(_CONVERSION) or Conversion(type(layer))


def convert(layer: nn.Layer, conversion: Conversion) -> None:
    object.__setattr__(layer, "__class__", _class_for(conversion))  # type: ignore[arg-type]


def restore(base: type[nn.Layer], weight_axes: WeightAxes, is_patched: bool = False) -> nn.Layer:
    """Returns an empty converted layer for pickles and copies, which cannot import its class."""
    conversion = Conversion(base, weight_axes, is_patched)
    return object.__new__(_class_for(conversion))  # type: ignore[arg-type]


@functools.cache
def _class_for(conversion: Conversion) -> type[nn.Layer]:
    base = conversion.base
    if not conversion.weight_axes and not conversion.is_patched:
        return base
    members: dict[str, object] = {
        "__module__": base.__module__,
        "__reduce_ex__": lambda layer, _: (restore, tuple(conversion), layer.__getstate__()),
        _CONVERSION: conversion,
    }
    for name, axis in conversion.weight_axes:
        members[name] = _computed_weight(name, axis)
    parent = base
    if conversion.is_patched and base in REPLACEMENTS:
        parent = REPLACEMENTS[base]
    elif conversion.is_patched:  # Beside norms, `patch` converts only a `Sequential`.
        members["forward"] = fusion.forward
        # `to_static` takes a class from `paddle.nn` for one operator, and could not break inside.
        members["__module__"] = __name__
    metaclass = _StandsForBase if type(base) is type else type(base)
    return metaclass(base.__name__, (parent,), members)  # type: ignore[return-value,misc]


def _computed_weight(name: str, axis: int | None) -> property:
    """Returns a property that computes the weight whenever it is read.

    Paddle's hook stores the weight at each call, so that is stale after a checkpoint is loaded.
    """

    def compute(layer: nn.Layer) -> Tensor:
        v = getattr(layer, f"{name}_v")
        g = getattr(layer, f"{name}_g")
        # The weight that `WeightNormParamAttr` built serves, unless `paddle.Model` has since moved
        # `v` and `g` to a clone of the program.
        built = vars(layer).get(name)
        if isinstance(built, Value) and built.block == v.block:
            return built
        return functional.weight_norm(v, g, axis)

    return property(compute)
