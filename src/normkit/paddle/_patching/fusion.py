"""Fuses a norm with the activation after it in a `Sequential`, deciding anew on each call."""

import functools
import itertools

import paddle
from paddle import Tensor, nn
from paddle.base.dygraph.base import in_sot_simulation_mode

from normkit._core.activations import Choice, recognized
from normkit.paddle._layers.layers import FUSING_FORWARDS, TakesActivation


def activation_of(layer: nn.Layer) -> Choice:
    """Returns the activation that one of Paddle's own layers computes, if kernels have it."""
    cls = type(layer)
    has_paddles_forward = getattr(cls.forward, "__module__", None) == nn.ReLU.__module__
    if not has_paddles_forward or cls is not getattr(nn, cls.__name__, None):
        return None
    name = "SiLU" if cls is nn.Silu or cls is nn.Swish else cls.__name__
    return recognized(name, functools.partial(_setting, layer))


def _setting(layer: nn.Layer, name: str) -> object:
    """Returns a layer's setting in PyTorch's terms. Paddle's GELU keeps `approximate` as a flag."""
    value = getattr(layer, f"_{name}")
    if isinstance(value, bool):
        return "tanh" if value else "none"
    return value


def _is_plain(layer: nn.Layer) -> bool:
    """Tells whether calling the layer runs its class's `forward`, and nothing else."""
    return not (layer._forward_pre_hooks or layer._forward_post_hooks or "forward" in vars(layer))


def _fusible_activation(norm: nn.Layer, following: nn.Layer) -> Choice:
    """Returns the activation that the norm can take over, or None if both layers must be called."""
    if type(norm).forward not in FUSING_FORWARDS or norm._own_activation() is not None:
        return None
    return activation_of(following) if _is_plain(norm) and _is_plain(following) else None


def has_pair(layer: nn.Layer) -> bool:
    """Tells whether the layer is a `Sequential` in which an activation follows one of our norms."""
    if type(layer).forward is not nn.Sequential.forward:
        return False
    pairs = itertools.pairwise(layer._sub_layers.values())
    return any(isinstance(norm, TakesActivation) and activation_of(after) for norm, after in pairs)


def forward(self: nn.Sequential, input: Tensor) -> Tensor:
    """Runs a converted `Sequential`. In a graph, the pairs are fused after tracing instead."""
    if in_sot_simulation_mode() or not paddle.in_dynamic_mode():
        return nn.Sequential.forward(self, input)
    was_fused = False
    for layer, following in itertools.pairwise([*self._sub_layers.values(), None]):
        assert layer is not None
        if was_fused:  # The norm before this activation has applied it.
            was_fused = False
        elif following is not None and (activation := _fusible_activation(layer, following)):
            input = layer._normalize(input, activation)
            was_fused = True
        else:
            input = layer(input)
    return input
