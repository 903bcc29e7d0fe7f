"""Under weight norm, a layer computes `<name>` from `<name>_g` and `<name>_v` when it is read."""

import paddle
from paddle import Tensor, nn
from paddle.nn.utils.weight_norm_hook import WeightNorm

from normkit.paddle._patching import classes


class Marker(WeightNorm):
    """A hook that does nothing, by which Paddle's `remove_weight_norm` finds the weight."""

    def __call__(self, layer: nn.Layer, inputs: object) -> None:
        pass

    def remove(self, layer: nn.Layer) -> None:
        make_plain(layer, self.name)


def axes_of(layer: nn.Layer) -> dict[str, int | None]:
    """Returns the axis that each computed weight's norm leaves out, by the weight's name."""
    return dict(classes.conversion_of(layer).weight_axes)


def start_computing(layer: nn.Layer, name: str, axis: int | None) -> None:
    _set_axes(layer, axes_of(layer) | {name: axis})


def stop_computing(layer: nn.Layer, name: str) -> None:
    axes = axes_of(layer)
    del axes[name]
    _set_axes(layer, axes)


def _set_axes(layer: nn.Layer, axes: dict[str, int | None]) -> None:
    classes.convert(layer, classes.conversion_of(layer)._replace(weight_axes=tuple(axes.items())))


def make_plain(layer: nn.Layer, name: str) -> None:
    """Replaces `<name>_g` and `<name>_v` by one parameter with the weight's current value."""
    with paddle.no_grad():
        value = getattr(layer, name)
    weight = new_parameter(layer, value, getattr(layer, f"{name}_v").stop_gradient)
    del layer._parameters[f"{name}_v"], layer._parameters[f"{name}_g"]
    stop_computing(layer, name)
    layer.add_parameter(name, weight)


def new_parameter(layer: nn.Layer, value: Tensor, stop_gradient: bool) -> Tensor:
    """Returns a new parameter of the layer that holds `value`.

    It first draws initial values, as Paddle's weight norm does, so a seed gives the same model.
    """
    parameter = layer.create_parameter(value.shape, dtype=value.dtype)
    parameter.set_value(value)
    parameter.stop_gradient = stop_gradient
    return parameter
