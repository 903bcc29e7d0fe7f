"""Makes a layer compute `<name>` from `<name>_g` and `<name>_v` whenever it is read."""

from typing import Any

import paddle
from paddle import nn
from paddle.nn.utils.weight_norm_hook import WeightNorm

from normkit.paddle import _classes
from normkit.paddle._memory import Tensor

_restore = _classes.restore  # Pickles of the first release name this.


class Marker(WeightNorm):
    """A hook that does nothing, by which Paddle's `remove_weight_norm` finds the weight."""

    def __call__(self, layer: nn.Layer, inputs: Any) -> None:
        pass

    def remove(self, layer: nn.Layer) -> None:
        make_plain(layer, self.name)


def normalized(layer: nn.Layer) -> dict[str, int | None]:
    """The axis that each computed weight's norm leaves out."""
    return dict(_classes.form_of(layer).axes)


def set_normalized(layer: nn.Layer, axes: dict[str, int | None]) -> None:
    _classes.change(layer, axes=tuple(axes.items()))


def make_plain(layer: nn.Layer, name: str) -> None:
    remaining, direction = normalized(layer), getattr(layer, f"{name}_v")
    with paddle.no_grad():
        value = getattr(layer, name)
    weight = parameter_like(layer, direction, value)
    del remaining[name], layer._parameters[f"{name}_v"], layer._parameters[f"{name}_g"]
    set_normalized(layer, remaining)
    layer.add_parameter(name, weight)


def parameter_like(layer: nn.Layer, model: Tensor, value: Tensor) -> Tensor:
    zeros = nn.initializer.Constant(0.0)
    parameter = layer.create_parameter(value.shape, dtype=value.dtype, default_initializer=zeros)
    parameter.set_value(value)
    parameter.stop_gradient = model.stop_gradient
    return parameter
