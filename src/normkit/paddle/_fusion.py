"""Fuses a norm with the activation after it in a `Sequential`, deciding anew on each call."""

import functools
import itertools
from typing import Any

import paddle
from paddle import nn

from normkit._core.activations import Choice, recognized
from normkit.paddle._layers import TakesActivation


def activation(layer: Any) -> Choice:
    """What one of Paddle's own layers computes, if a kernel can compute it."""
    cls = type(layer)
    name = "SiLU" if cls is nn.Silu or cls is nn.Swish else cls.__name__
    if getattr(cls.forward, "__module__", None) != nn.ReLU.__module__:
        return None
    if cls is not getattr(nn, cls.__name__, None):
        return None
    return recognized(name, functools.partial(_setting, layer))


def _setting(layer: Any, name: str) -> Any:
    value = getattr(layer, f"_{name}")
    return ("none", "tanh")[value] if isinstance(value, bool) else value


def _is_plain(layer: Any) -> bool:
    """Whether calling it runs its class's `forward`, and nothing else."""
    return not (layer._forward_pre_hooks or layer._forward_post_hooks or "forward" in vars(layer))


def _choice(norm: Any, following: Any) -> Choice:
    is_ours = type(norm).forward is TakesActivation.forward
    if not is_ours or following is None or norm._own_activation() is not None:
        return None
    return activation(following) if _is_plain(norm) and _is_plain(following) else None


def has_pair(layer: nn.Layer) -> bool:
    is_sequence = type(layer).forward is nn.Sequential.forward
    pairs = itertools.pairwise(layer._sub_layers.values()) if is_sequence else ()
    return any(isinstance(first, TakesActivation) and activation(second) for first, second in pairs)


def forward(self: nn.Sequential, input: Any) -> Any:
    """That of a converted `Sequential`. A graph has nothing to gain."""
    if not paddle.in_dynamic_mode():
        return nn.Sequential.forward(self, input)
    choice = None
    layer: Any
    for layer, following in itertools.pairwise([*self._sub_layers.values(), None]):
        if choice:
            choice = None
        elif choice := _choice(layer, following):
            input = layer._normalize(input, choice)
        else:
            input = layer(input)
    return input
