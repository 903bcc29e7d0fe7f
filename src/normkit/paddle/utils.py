"""Replacements for the norms of `paddle.nn.utils`, with the same checkpoints."""

from typing import TypeVar

import paddle
from paddle import Tensor, nn

from normkit._docstrings import documented
from normkit._ops import checks
from normkit._ops.spectral_norm import check_iteration
from normkit._ops.weight_norm import WeightNorm, axis_for_dim
from normkit.paddle._layers.spectral import SpectralHook
from normkit.paddle._operators import arguments, fallback
from normkit.paddle._patching import computed_weights, stored

__all__ = ["remove_weight_norm", "spectral_norm", "weight_norm"]

_Layer = TypeVar("_Layer", bound=nn.Layer)


@documented("weight_norm", returns="The result is `layer` itself.")
def weight_norm(layer: _Layer, name: str = "weight", dim: int | None = 0) -> _Layer:
    """Makes a layer train its weight as a length `<name>_g` and a direction `<name>_v`.

    The layer's output is unchanged. As in Paddle, `dim=-1` means None.

    >>> weight_norm(paddle.nn.Linear(4, 3), dim=1).weight_g.numpy().shape
    (3,)
    """
    with arguments.argument_errors("weight_norm"):
        weight = _weight(layer, name)
        axis = None if axis_for_dim(dim) is None else checks.axis("dim", dim, weight.ndim)
    if paddle.in_dynamic_mode():
        # Both parameters are made in Paddle's order, since an optimizer keeps its state by name.
        is_frozen = weight.stop_gradient
        with paddle.no_grad():
            direction = computed_weights.new_parameter(layer, weight, is_frozen)
            gain = computed_weights.new_parameter(layer, _norms(weight, axis), is_frozen)
    else:
        direction, gain = weight, _gain_at_startup(weight, axis)
    del layer._parameters[name]
    layer.add_parameter(f"{name}_v", direction)
    layer.add_parameter(f"{name}_g", gain)
    computed_weights.start_computing(layer, name, axis)
    layer.register_forward_pre_hook(computed_weights.Marker(name, axis))  # type: ignore[arg-type]
    return layer


@documented("weight_norm", returns="The result is `layer` itself.")
def remove_weight_norm(layer: _Layer, name: str = "weight") -> _Layer:
    """Makes a weight under weight norm a plain parameter again, with its current value.

    >>> layer = remove_weight_norm(paddle.nn.utils.weight_norm(paddle.nn.Linear(4, 3)))
    """
    if stored.lacks_marker(layer, name):
        computed_weights.make_plain(layer, name)
    else:
        paddle.nn.utils.remove_weight_norm(layer, name)
    return layer


@documented("spectral_norm", returns="The result is `layer` itself.")
def spectral_norm(
    layer: _Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _Layer:
    """Makes a layer divide its weight by an estimate of the largest singular value.

    The estimate moves on only in training mode. `dim=None` is 1 for `Linear` and the transposed
    convolutions, and otherwise 0.

    >>> layer = spectral_norm(paddle.nn.Linear(4, 3))
    """
    with arguments.argument_errors("spectral_norm"):
        weight = _weight(layer, name)
        dim = dim if dim is None else checks.axis("dim", dim, weight.ndim)
        check_iteration(n_power_iterations, eps, fewest=1)
    paddle.nn.utils.spectral_norm(layer, name, n_power_iterations, eps, dim)
    hook = list(layer._forward_pre_hooks.values())[-1]  # Paddle has just added this hook.
    hook.__class__ = SpectralHook  # type: ignore[assignment]
    return layer


def _weight(layer: nn.Layer, name: str) -> Tensor:
    weight = layer._parameters.get(name) if isinstance(name, str) else None
    if weight is None:
        raise checks.ArgumentError("name", f"is {name!r}", f"a parameter of {type(layer).__name__}")
    checks.float_array(name, arguments.describe(name, weight))
    return weight


def _norms(weight: Tensor, axis: int | None) -> Tensor:
    return fallback.initial_gain(WeightNorm(axis), weight).reshape([] if axis is None else [-1])


def _gain_at_startup(weight: Tensor, axis: int | None) -> Tensor:
    """Returns a static graph's g, which the startup program computes from the initial weight."""
    (initial,) = (
        op.operand_source(0)
        for op in paddle.static.default_startup_program().global_block().ops
        if op.attrs().get("parameter_name") == weight.name
    )
    return paddle.pir.core.create_parameter(
        weight.dtype,
        shape=[] if axis is None else [weight.shape[axis]],
        name=f"{weight.name}_g",
        initializer=lambda *_: _norms(initial, axis),
        trainable=not weight.stop_gradient,
    )
