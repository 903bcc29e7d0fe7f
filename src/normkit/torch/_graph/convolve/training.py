"""Runs both passes of a layer that trains, for tensors of one size and layout.

The layer keeps its sources, and never the result of its norm. Each of the three products runs in
the kernel or in PyTorch, and one in PyTorch computes that result again for as long as it runs.
"""

import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor

from normkit._core.convolution import AFTER, ConvolvingDevice
from normkit._core.interfaces import OutOfRange
from normkit._core.layout import Order
from normkit._ops.convolution import Convolution
from normkit._ops.convolution_backward import WeightGradientCall
from normkit._ops.convolution_call import ConvolutionCall, Convolved, forms_of
from normkit._ops.convolution_training import (
    SourceGradient,
    lower_training,
    weight_axis_of,
)
from normkit.torch._graph.convolve import joining, rule
from normkit.torch._graph.convolve.before import Before, Maps, share_of
from normkit.torch._graph.convolve.native import NativeProducts
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._kernels.relayout import relayout
from normkit.torch._operators.aliases import Tensors


class TrainingCall:
    """With `insists`, the kernel runs every product that it can."""

    def __init__(
        self,
        op: Convolution,
        tensors: Tensors,
        device: ConvolvingDevice[Any],
        order: Order,
        insists: bool,
    ) -> None:
        memory = TorchMemory(tensors["x"].device)
        self._specs, strides = forms_of(tensors, memory)
        plan = lower_training(op, self._specs, strides, order)
        self.op, self._order, self._sources = op, order, plan.sources
        self._last, self._maps = op.channels_last(len(order)), Maps(memory, device)
        self._before = None if plan.before is None else Before(plan.before, plan, memory, device)
        choice = rule.choose(plan, device, insists)
        self._forward = self._weight_gradient = None
        if choice.forward:
            self._forward = ConvolutionCall(plan.forward, memory, device, order=order)
        if choice.weight_gradient:
            self._weight_gradient = WeightGradientCall(plan.weight_gradient, memory, device)
        self._input_gradients = {
            source.name: ConvolutionCall(source.product, memory, device)
            for source in plan.sources
            if choice.input_gradient and source.product is not None
        }

    @functools.cached_property
    def _native(self) -> NativeProducts:
        op, specs = self.op, self._specs
        x, y = op.input_shape(specs), op.result_shape(specs)
        return NativeProducts(op, x, specs["weight"].shape, y)

    def prepare(self, tensors: Tensors, moments: Tensors) -> dict[str, Tensor] | None:
        """Returns what `Before.prepare` does."""
        return {} if self._before is None else self._before.prepare(tensors, moments)

    def forward(self, tensors: Tensors) -> Convolved[Tensor] | None:
        """Returns None as `ConvolutionCall.run` does. `tensors` include those from `prepare`."""
        if self._forward is not None:
            return self._forward.run(self._for_kernels(tensors))
        y = self._native.forward(self._input(tensors), tensors["weight"], tensors.get("bias"))
        y = relayout(y, self._order)
        if self.op.after is not None:
            summands = {n.removeprefix(AFTER): t for n, t in tensors.items() if n.startswith(AFTER)}
            self._maps.apply(self.op.after, {"x": y, **summands}, self._order, out=y)
        return Convolved(y)

    def backward(self, tensors: Tensors, dy: Tensor, needed: Collection[str]) -> dict[str, Tensor]:
        """Returns the gradients of the sources, the weight and the operands of `before`.

        It may return that of the bias too, and raises `OutOfRange` where kernels do not serve.
        """
        reads_all = self._before is not None and self._before.reads_all_sources(needed)
        sources = [each for each in self._sources if reads_all or each.name in needed]
        is_weight_native = "weight" in needed and self._weight_gradient is None
        is_input_native = bool(sources) and not self._input_gradients
        found: dict[str, Tensor] = {}
        if is_weight_native or is_input_native:
            x = self._input(tensors) if is_weight_native else None
            found = self._native.backward(dy, x, tensors["weight"], is_input_native)
            del x  # The norm's result is freed before the other products allocate.
        joined = found.pop("x", None)
        if "weight" in needed and self._weight_gradient is not None:
            dy = relayout(dy, self._last)
            found |= self._weight_gradient.run(self._for_kernels(tensors) | {"dy": dy})
        if sources and not is_input_native:
            dy = relayout(dy, self._last)
        by_source = [self._through_map(source, tensors, dy, joined) for source in sources]
        if self._before is not None and reads_all:
            found |= self._before.finish(tensors, by_source, needed)
        return found | {each.name: own["x"] for each, own in zip(sources, by_source, strict=True)}

    def _for_kernels(self, tensors: Tensors) -> dict[str, Tensor]:
        return {**tensors, **({} if self._before is None else self._before.operands(tensors))}

    def _input(self, tensors: Tensors) -> Tensor:
        """Computes what the convolution itself reads."""
        x = joining.join(self.op, tensors)
        return x if self._before is None else self._before.apply(x, tensors)

    def _through_map(
        self, source: SourceGradient, tensors: Tensors, dy: Tensor, joined: Tensor | None
    ) -> dict[str, Tensor]:
        """Returns the gradients of "x" and of the map's other slots, in one source's channels.

        `joined` is the gradient of the convolution's input, if PyTorch has computed it.
        """
        before = self._before
        arrays = {} if before is None else before.arrays_for(source, tensors)
        if joined is not None:
            gradient = share_of(joined, source, 1)
        else:
            given = {AFTER + slot: each for slot, each in arrays.items()}
            given["weight"] = share_of(tensors["weight"], source, weight_axis_of(self.op))
            if (convolved := self._input_gradients[source.name].run(given | {"x": dy})) is None:
                raise OutOfRange
            gradient = convolved.y
            if before is not None and source.differentiates:
                return {"x": gradient, **before.by_slot(convolved.sums)}
        gradient = joining.sum_of_copies(gradient, source.upsampling)
        return {"x": gradient} if before is None else before.differentiate(source, arrays, gradient)
