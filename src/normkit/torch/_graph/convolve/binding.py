"""Binds a layer to the kernel, once for each size and layout of its tensors.

Binding takes as long as a small layer's work, and a server meets ever new sizes. So all layers that
are alike, as the blocks of a transformer are, share what has been bound.
"""

import importlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core.convolution import AFTER, ConvolvingDevice, LayerKind
from normkit._core.dispatch import BoundCall, dispatcher
from normkit._core.layout import Order, Shape
from normkit._core.picking import picker
from normkit._core.winograd import DIRECT
from normkit._ops.checks import ArgumentError
from normkit._ops.convolution import Convolution, Side
from normkit._ops.convolution_call import ConvolutionCall
from normkit.torch import _dispatch
from normkit.torch._graph import emit
from normkit.torch._graph.convolve import reading
from normkit.torch._graph.convolve.reading import Layer
from normkit.torch._graph.convolve.training import TrainingCall
from normkit.torch._graph.values import Axes, shape_of
from normkit.torch._kernels import routes
from normkit.torch._kernels.guards import guard_for
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._operators import arguments
from normkit.torch._operators.aliases import Tensors

# Going step by step may cost two changes of layout, so a size must lose this much to do so.
_SLOWEST = 0.8


def device() -> ConvolvingDevice[Any]:
    """Imports the CPU's kernels when they are first needed."""
    return importlib.import_module("normkit._cpu")


class _Setting(NamedTuple):
    """This stands for a number that each call brings."""

    place: int


class _Outline(NamedTuple):
    """A layer without its nodes."""

    geometry: Convolution
    weight_shape: Shape
    channel_axes: Axes
    sides: Mapping[str, Side]
    fittings: Mapping[str, list[emit.Fitting]]
    measures: bool
    insists: bool
    trains: bool


class Binder:
    def __init__(self, outline: _Outline) -> None:
        self._outline = outline
        self._dispatch = dispatcher(_dispatch.describe, self._bind, emit.CACHED_FORMS)

    def fit(self, tensors: Tensors) -> Tensors:
        """Expands or casts the operands that need it."""
        geometry = self._outline.geometry
        for prefix, fittings in self._outline.fittings.items():
            shapes: Mapping[str, Any] = tensors
            shape = geometry.result_shape(shapes) if prefix else geometry.input_shape(shapes)
            tensors = dict(tensors)
            emit.fit(tensors, fittings, shape, self._outline.channel_axes)
        return tensors

    def call_for(
        self, tensors: Tensors, settings: Sequence[Any], order: Order, keeps_filters: bool
    ) -> ConvolutionCall[Tensor] | TrainingCall | None:
        """Returns None if the layer must go step by step."""
        # A schedule follows the threads, and text keeps 0.0 and −0.0 apart in the cache.
        key = torch.get_num_threads(), repr(settings)
        found: ConvolutionCall[Tensor] | TrainingCall | None
        found = self._dispatch(Convolution, tensors, {}, settings, order, keeps_filters, key)
        return found

    def _bind(
        self,
        _record: type[Convolution],
        tensors: Tensors,
        _attributes: object,
        settings: Sequence[Any],
        order: Order,
        keeps_filters: bool,
        _key: object,
    ) -> BoundCall | None:
        x, outline, given = tensors["x"], self._outline, list(tensors.values())
        if routes.choose(x, given) is not routes.KERNEL:
            return None
        sides = {prefix: _filled_in(side, settings) for prefix, side in outline.sides.items()}
        try:
            op = outline.geometry.check_with(
                arguments.describe_all(tensors),
                before=sides.get(""),
                after=sides.get(AFTER),
                measures=outline.measures,
                trains=outline.trains,
            )
        except ArgumentError:
            return None  # The framework knows what to do with these sizes, or what to say.
        if op.trains:
            training = TrainingCall(op, tensors, device(), order, outline.insists)
            return BoundCall(lambda _: training, picker(list(tensors)), guard_for(given))
        memory = TorchMemory(x.device)
        call = ConvolutionCall.for_arrays(
            op, tensors, memory, device(), order=order, keeps_filters=keeps_filters
        )
        # Without transforms, a convolution loses less than its steps would cost by themselves.
        is_safe = call.tiling == DIRECT and op.kind is not LayerKind.LINEAR
        is_taken = outline.insists or is_safe or call.estimate.speedup >= _SLOWEST
        return BoundCall(
            lambda _: call if is_taken else None, picker(list(tensors)), guard_for(given)
        )


def _filled_in(side: Side, settings: Sequence[Any]) -> Side:
    def fill(given: object) -> object:
        if type(given) is tuple:
            return tuple(map(fill, given))
        return settings[given.place] if isinstance(given, _Setting) else given

    return Side(side.record, {name: fill(each) for name, each in side.attributes.items()})


_binders: weakref.WeakValueDictionary[str, Binder] = weakref.WeakValueDictionary()


def binder_for(layer: Layer, measures: bool, insists: bool) -> Binder:
    """With `insists`, the kernel runs whatever the estimate says."""
    sides, settings = layer.sides, layer.settings
    outline = _Outline(
        geometry=layer.geometry,
        weight_shape=shape_of(layer.weights["weight"]),
        channel_axes=layer.channel_axes,
        sides={
            prefix: reading.side_of(call, lambda node: _Setting(settings.index(node)))
            for prefix, call in sides.items()
        },
        fittings={p: found for p, c in sides.items() if (found := emit.fittings_for(c, p))},
        measures=measures,
        insists=insists,
        trains=layer.trains,
    )
    return _binders.setdefault(repr(outline), Binder(outline))
