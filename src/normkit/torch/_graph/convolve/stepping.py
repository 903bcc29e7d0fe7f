"""Runs a layer step by step, where the kernel cannot."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from normkit._core.convolution import AFTER
from normkit._core.layout import Order
from normkit.torch import _private
from normkit.torch._graph import calls, convolutions, emit, operations
from normkit.torch._graph.calls import Call
from normkit.torch._graph.convolve import joining
from normkit.torch._graph.convolve.reading import Layer
from normkit.torch._graph.values import order_of
from normkit.torch._kernels.relayout import relayout
from normkit.torch._operators.aliases import Tensors


class _SideAlone:
    """One side of a layer, as a call of its own."""

    def __init__(
        self, call: Call, prefix: str, order: Order, first_setting: int, route: str | None
    ) -> None:
        fixed = dataclasses.replace(call, order=order, has_fixed_order=True)
        self._function = emit.function_for(fixed, route)
        self._names = [prefix + name for name in call.tensors if name != "x"]
        self._settings = slice(first_setting, first_setting + len(call.settings))

    def __call__(self, x: Tensor, tensors: Tensors, settings: Sequence[Any]) -> Tensor:
        y = self._function(x, *(tensors[name] for name in self._names), *settings[self._settings])
        assert isinstance(y, Tensor)
        return y


class StepByStep:
    """Runs a layer with PyTorch's convolution, in the layout that eager mode gives that.

    The sides run in normkit's kernels, unless they are given another `route`.
    """

    def __init__(self, layer: Layer, route: str | None = None) -> None:
        self._geometry = layer.geometry
        self._convolve = getattr(F, operations.read(layer.convolution).name)
        given = convolutions.arguments_of(layer.convolution)
        self._order = order_of(given["input"])
        # PyTorch may skip a convolution's own padding, but multiplies the zeros of `pad`. An
        # infinite weight tells the two apart.
        self._pad_amounts = layer.pad_amounts
        settings = [each for name, each in given.items() if name not in convolutions.TENSORS]
        self._settings = operations.settled(settings)
        self._before = _SideAlone(layer.before, "", self._order, 0, route) if layer.before else None
        first_setting = len(layer.before.settings) if layer.before else 0
        order = order_of(layer.convolution)
        self._after = (
            _SideAlone(layer.after, AFTER, order, first_setting, route) if layer.after else None
        )
        self._weight_norm: Callable[..., Any] = lambda v, g: _private.fused_weight_norm(v, g, 0)
        if layer.weight_norm is not None and calls.is_call(layer.weight_norm):
            self._weight_norm = emit.function_for(calls.read(layer.weight_norm))

    def __call__(self, tensors: Tensors, settings: Sequence[Any]) -> Tensor:
        y = self.convolve(tensors, settings)
        return y if self._after is None else self._after(y, tensors, settings)

    def convolve(self, tensors: Tensors, settings: Sequence[Any]) -> Tensor:
        """Runs all but the steps after the convolution."""
        x = joining.join(self._geometry, tensors)
        if self._before is not None:
            x = self._before(x, tensors, settings)
        x = relayout(F.pad(x, self._pad_amounts) if self._pad_amounts else x, self._order)
        weight = tensors["weight"]
        if "gain" in tensors:
            weight = self._weight_norm(weight, tensors["gain"])
        y: Tensor = self._convolve(x, weight, tensors.get("bias"), *self._settings)
        return y
