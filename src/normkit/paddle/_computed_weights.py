"""Makes a layer compute `<name>` from `<name>_g` and `<name>_v` whenever it is read."""

import functools
from typing import Any

from paddle import nn

from normkit.paddle import functional


def normalized(layer: nn.Layer) -> dict[str, int | None]:
    """The axis that each computed weight's norm leaves out."""
    return dict(getattr(type(layer), "_normkit_axes", ()))


def set_normalized(layer: nn.Layer, axes: dict[str, int | None]) -> None:
    base: Any = type(layer).__base__ if "_normkit_axes" in vars(type(layer)) else type(layer)
    object.__setattr__(
        layer, "__class__", _with_properties(base, tuple(axes.items())) if axes else base
    )


@functools.cache
def _with_properties(base: Any, axes: tuple[tuple[str, int | None], ...]) -> Any:
    """A subclass that computes each weight when it is read.

    Paddle's hook stores the weight at each call, so it is stale after a checkpoint is loaded.
    """

    def computed(name: str, axis: int | None) -> property:
        return property(
            lambda layer: functional.weight_norm(
                getattr(layer, f"{name}_v"), getattr(layer, f"{name}_g"), axis
            )
        )

    members = {
        "__module__": base.__module__,
        "_normkit_axes": axes,
        "__reduce_ex__": lambda layer, _: (_restore, (base, axes), layer.__getstate__()),
    }
    return type(
        base.__name__, (base,), members | {name: computed(name, axis) for name, axis in axes}
    )


def _restore(base: Any, axes: tuple[tuple[str, int | None], ...]) -> Any:
    """Pickles name this function."""
    return object.__new__(_with_properties(base, axes))
