"""As `paddle.nn.utils`, with the same checkpoints."""

from typing import TypeVar

import paddle
from paddle import nn

from normkit._ops import checks
from normkit._ops.spectral_norm import check_iteration
from normkit._ops.weight_norm import WeightNorm, axis_for_dim
from normkit.paddle import _computed_weights, _conventions, _fallback
from normkit.paddle._memory import Tensor
from normkit.paddle._spectral import SpectralHook

__all__ = ["remove_weight_norm", "spectral_norm", "weight_norm"]

_Layer = TypeVar("_Layer", bound=nn.Layer)


def weight_norm(layer: _Layer, name: str = "weight", dim: int | None = 0) -> _Layer:
    """Train `layer.<name>` as a length `<name>_g` and a direction `<name>_v`.

    The layer's output is unchanged. The norm is over every axis but `dim`, or over the whole
    tensor for None and -1.
    """
    with _conventions.refusals("weight_norm"):
        weight = _weight(layer, name)
        axis = None if axis_for_dim(dim) is None else checks.axis("dim", dim, weight.ndim)
    with paddle.no_grad():
        norm = _fallback.initial_gain(WeightNorm(axis), weight)
    gain = _parameter_like(layer, weight, norm.reshape([] if axis is None else [-1]))
    del layer._parameters[name]
    layer.add_parameter(f"{name}_v", weight)
    layer.add_parameter(f"{name}_g", gain)
    _computed_weights.set_normalized(layer, {**_computed_weights.normalized(layer), name: axis})
    return layer


def remove_weight_norm(layer: _Layer, name: str = "weight") -> _Layer:
    """Make `layer.<name>` a plain parameter again, with its current value."""
    remaining = _computed_weights.normalized(layer)
    if name not in remaining:  # Perhaps Paddle's own.
        paddle.nn.utils.remove_weight_norm(layer, name)
        return layer
    with paddle.no_grad():
        weight = _parameter_like(layer, getattr(layer, f"{name}_v"), getattr(layer, name))
    del remaining[name], layer._parameters[f"{name}_v"], layer._parameters[f"{name}_g"]
    _computed_weights.set_normalized(layer, remaining)
    layer.add_parameter(name, weight)
    return layer


def spectral_norm(
    layer: _Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _Layer:
    """Divide `layer.<name>` by its largest singular value, estimated by power iteration.

    `dim` is the axis of the matrix's rows: by default 1 for `Linear` and transposed convolutions.
    """
    with _conventions.refusals("spectral_norm"):
        weight = _weight(layer, name)
        dim = dim if dim is None else checks.axis("dim", dim, weight.ndim)
        check_iteration(n_power_iterations, eps, fewest=1)
    paddle.nn.utils.spectral_norm(layer, name, n_power_iterations, eps, dim)
    *_, hook = layer._forward_pre_hooks.values()
    hook.__class__ = SpectralHook  # type: ignore[assignment]
    return layer


def _weight(layer: nn.Layer, name: str) -> Tensor:
    weight = layer._parameters.get(name) if isinstance(name, str) else None
    if weight is None:
        raise checks.Refusal("name", f"is {name!r}", f"a parameter of {type(layer).__name__}")
    checks.float_array(name, _conventions.describe(name, weight))
    return weight


def _parameter_like(layer: nn.Layer, model: Tensor, value: Tensor) -> Tensor:
    zeros = nn.initializer.Constant(0.0)
    parameter = layer.create_parameter(value.shape, dtype=value.dtype, default_initializer=zeros)
    parameter.set_value(value)
    parameter.stop_gradient = model.stop_gradient
    return parameter
