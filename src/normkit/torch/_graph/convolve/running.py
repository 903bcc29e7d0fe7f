"""Makes the function that runs a layer: in the kernel if it can, and else step by step."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from normkit._core.convolution import AFTER, FilterForm
from normkit._core.layout import Order
from normkit._ops.convolution import Convolution
from normkit.torch import _private
from normkit.torch._graph import calls, convolutions, emit, operations
from normkit.torch._graph.calls import Call
from normkit.torch._graph.convolve.binding import binder_for
from normkit.torch._graph.convolve.reading import Layer
from normkit.torch._graph.values import order_of
from normkit.torch._kernels.relayout import relayout
from normkit.torch._operators.aliases import Tensors

_Function = TypeVar("_Function", bound=Callable[..., Any])

Mailbox = dict[str, Tensor]
"""A layer leaves its result's moments here under "y". One that goes step by step leaves none."""


def empty_dictionary(*_sources: Tensor) -> dict[Any, Tensor]:
    """A layer's node has one tensor as its value, so that later passes can treat it as any other.

    What else it makes, it leaves in a dictionary from a node of this function.
    """
    return {}


def function_for(layer: Layer, measures: bool, insists: bool) -> Callable[..., Tensor]:
    """With `insists`, the kernel runs whatever the estimate says."""
    binder, step_by_step = binder_for(layer, measures, insists), _StepByStep(layer)

    def normkit_convolution(
        tensors: Tensors,
        settings: Sequence[Any],
        measured: Mapping[str, Mailbox],
        own: Mailbox | None,
        kept: dict[FilterForm, Tensor] | None,
        *,
        order: Order,
    ) -> Tensor:
        fitted = binder.fit(tensors)
        if (call := binder.call_for(fitted, settings, order, kept is not None)) is not None:
            moments = {name: each["y"] for name, each in measured.items() if each}
            run = _profiled(call.run) if _private.may_profile() else call.run
            if (found := run(fitted, moments, kept)) is not None:
                if own is not None and found.moments is not None:
                    own["y"] = found.moments
                return found.y
        return relayout(step_by_step(tensors, settings), order)

    return normkit_convolution


def _profiled(function: _Function) -> _Function:
    return torch.profiler.record_function(f"normkit::{Convolution.name}")(function)


class _SideAlone:
    """One side of a layer, as a call of its own."""

    def __init__(self, call: Call, prefix: str, order: Order, first_setting: int) -> None:
        fixed = dataclasses.replace(call, order=order, has_fixed_order=True)
        self._function = emit.function_for(fixed)
        self._names = [prefix + name for name in call.tensors if name != "x"]
        self._settings = slice(first_setting, first_setting + len(call.settings))

    def __call__(self, x: Tensor, tensors: Tensors, settings: Sequence[Any]) -> Tensor:
        y = self._function(x, *(tensors[name] for name in self._names), *settings[self._settings])
        assert isinstance(y, Tensor)
        return y


class _StepByStep:
    """Runs a layer with PyTorch's convolution, in the layout that eager mode gives that."""

    def __init__(self, layer: Layer) -> None:
        self._sources, self._geometry = list(layer.sources), layer.geometry
        self._convolve = getattr(F, operations.read(layer.convolution).name)
        given = convolutions.arguments_of(layer.convolution)
        self._order = order_of(given["input"])
        # PyTorch may skip a convolution's own padding, but multiplies the zeros of `pad`. An
        # infinite weight tells the two apart.
        self._pad_amounts = layer.pad_amounts
        settings = [each for name, each in given.items() if name not in convolutions.TENSORS]
        self._settings = operations.settled(settings)
        self._before = _SideAlone(layer.before, "", self._order, 0) if layer.before else None
        first_setting = len(layer.before.settings) if layer.before else 0
        order = order_of(layer.convolution)
        self._after = _SideAlone(layer.after, AFTER, order, first_setting) if layer.after else None
        self._weight_norm: Callable[..., Any] = lambda v, g: _private.fused_weight_norm(v, g, 0)
        if layer.weight_norm is not None and calls.is_call(layer.weight_norm):
            self._weight_norm = emit.function_for(calls.read(layer.weight_norm))

    def __call__(self, tensors: Tensors, settings: Sequence[Any]) -> Tensor:
        parts = [
            F.interpolate(tensors[name], scale_factor=factors)
            if max(factors, default=1) > 1
            else tensors[name]
            for name, factors in zip(self._sources, self._geometry.upsampling, strict=True)
        ]
        x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        if self._before is not None:
            x = self._before(x, tensors, settings)
        x = relayout(F.pad(x, self._pad_amounts) if self._pad_amounts else x, self._order)
        weight = tensors["weight"]
        if "gain" in tensors:
            weight = self._weight_norm(weight, tensors["gain"])
        y = self._convolve(x, weight, tensors.get("bias"), *self._settings)
        return y if self._after is None else self._after(y, tensors, settings)
