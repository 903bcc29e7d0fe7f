"""Runs both passes of a layer that trains, for tensors of one size and layout.

The layer keeps its sources, and never the result of its norm. Each of the three products runs in
the kernel or in PyTorch, and one in PyTorch computes that result again for as long as it runs.
"""

import functools
import math
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from normkit._core import layout
from normkit._core.convolution import AFTER, CORRECTIONS, ConvolvingDevice
from normkit._core.fusion import TENSORS
from normkit._core.interfaces import OutOfRange
from normkit._core.layout import Order
from normkit._core.slots import SAMPLE_CHANNELS
from normkit._ops.binding import OperatorCall
from normkit._ops.chained import Chained
from normkit._ops.convolution import Convolution
from normkit._ops.convolution_backward import CoefficientsCall, WeightGradientCall
from normkit._ops.convolution_call import ConvolutionCall, Convolved, Measurer, forms_of
from normkit._ops.convolution_lowering import summed_by
from normkit._ops.convolution_maps import CENTER, CORRECTING, A, B
from normkit._ops.convolution_training import (
    SourceGradient,
    channels_last_order,
    lower_training,
    weight_axis_of,
)
from normkit.torch._graph.convolve import joining, rule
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
        self.op, self._device, self._order = op, device, order
        self._memory = memory = TorchMemory(tensors["x"].device)
        self._specs, strides = forms_of(tensors, memory)
        self._plan = plan = lower_training(op, self._specs, strides, order)
        self._last = channels_last_order(op, len(order))
        self._maps: dict[Hashable, OperatorCall[Tensor]] = {}
        self._measurer = Measurer(plan.forward, memory, device)
        self._coefficients = self._forward = self._weight_gradient = None
        if plan.coefficients is not None:
            self._coefficients = CoefficientsCall(plan.coefficients, memory, device)
        self.choice = choice = rule.choose(plan, device, insists)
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
        """Returns the norm's coefficients and moments, and updates its running statistics.

        If float32 cannot hold the coefficients, it changes nothing and returns None.
        """
        if self._coefficients is None:
            return {}
        is_frozen = self._coefficients.problem.norm.frozen
        parts = {} if is_frozen else self._measurer.moments_of(tensors, moments)
        try:
            return parts | self._coefficients.forward({**tensors, **parts})
        except OutOfRange:
            return None

    def forward(self, tensors: Tensors) -> Convolved[Tensor] | None:
        """`tensors` include those from `prepare`. None means what it means in inference."""
        if self._forward is not None:
            return self._forward.run({**tensors, **self._operands(tensors)})
        y = self._native.forward(self._input(tensors), tensors["weight"], tensors.get("bias"))
        y = relayout(y, self._order)
        if self.op.after is not None:
            summands = {n.removeprefix(AFTER): t for n, t in tensors.items() if n.startswith(AFTER)}
            self._overwrite(self.op.after, y, summands, self._order)
        return Convolved(y, None)

    def backward(self, tensors: Tensors, dy: Tensor, needed: Collection[str]) -> dict[str, Tensor]:
        """Returns the gradients of the sources, the weight and the operands of `before`.

        It may return that of the bias too, and raises `OutOfRange` where kernels do not serve.
        """
        # A group of channels may span both sources, and every operand does.
        needs_all = self._coefficients is not None or any(map(self._is_operand, needed))
        is_wanted = needs_all and set(needed) != {"weight"}
        sources = [each for each in self._plan.sources if is_wanted or each.name in needed]
        native_weight = "weight" in needed and self._weight_gradient is None
        native_input = bool(sources) and not self._input_gradients
        found, joined = {}, None
        if native_weight or native_input:
            x = self._input(tensors) if native_weight else None
            found = self._native.backward(dy, x, tensors["weight"], native_input)
            joined, x = found.pop("x", None), None
        if "weight" in needed and self._weight_gradient is not None:
            dy = relayout(dy, self._last)
            found |= self._weight_gradient.run({**tensors, **self._operands(tensors), "dy": dy})
        terms = []
        for source in sources:
            dy = dy if native_input else relayout(dy, self._last)
            own = self._through_map(source, tensors, dy, joined)
            found[source.name] = own.pop("x")
            terms.append(own)
        if needs_all and terms:
            found |= self._through_operands(tensors, terms, found, needed)
        return found

    def _is_operand(self, name: str) -> bool:
        return self._plan.before is not None and name in self._plan.before.names.values()

    def _operands(self, tensors: Tensors) -> dict[str, Tensor]:
        """Returns the map's operands by its own slots."""
        names = {} if self._plan.before is None else self._plan.before.names
        return {slot: tensors[name] for slot, name in names.items()}

    def _input(self, tensors: Tensors) -> Tensor:
        """Computes what the convolution itself reads."""
        x, order = joining.join(self.op, tensors), self._plan.sources[0].order
        if self._plan.before is None:
            return x
        call, arrays = self._map(self._plan.before.record, x, self._operands(tensors), order)
        return call.forward(arrays, keeps_statistics=False)["y"]

    def _through_map(
        self, source: SourceGradient, tensors: Tensors, dy: Tensor, joined: Tensor | None
    ) -> dict[str, Tensor]:
        """Returns the gradients of the map's slots, in one source's channels.

        `joined` is the gradient of the convolution's input, if PyTorch has computed it.
        """
        x, before, operands = tensors[source.name], self._plan.before, {}
        if before is not None:
            for slot, each in self._operands(tensors).items():
                is_by_sample = before.record.role(slot) == SAMPLE_CHANNELS
                flat = each.reshape(len(x), -1) if is_by_sample else each.reshape(-1)
                operands[slot] = self._share(flat, source, -1)
        if joined is not None:
            gradient = self._share(joined, source, 1)
        else:
            given = {AFTER + slot: each for slot, each in (operands | {"x": x}).items()}
            given["weight"] = self._share(tensors["weight"], source, weight_axis_of(self.op))
            if (convolved := self._input_gradients[source.name].run(given | {"x": dy})) is None:
                raise OutOfRange
            gradient, sums = convolved
            if before is not None and source.differentiates:
                rows = () if sums is None else sums.float().unbind()
                return {"x": gradient, **dict(zip(summed_by(before.record), rows, strict=True))}
        gradient = joining.sum_of_copies(gradient, source.upsampling)
        if before is None:
            return {"x": gradient}
        call, arrays = self._map(before.record, x, operands, source.order)
        arrays |= {"dy": gradient, "statistics": call.programs.new_statistics()}
        return call.backward(arrays, needs_dx=True)

    def _share(self, tensor: Tensor, source: SourceGradient, axis: int) -> Tensor:
        if len(self._plan.sources) == 1:
            return tensor
        return tensor.narrow(axis, source.first_channel, source.channels)

    def _through_operands(
        self,
        tensors: Tensors,
        by_source: list[dict[str, Tensor]],
        dx: Tensors,
        needed: Collection[str],
    ) -> dict[str, Tensor]:
        """Returns the gradients of the operands of `before`, and completes `dx` in place."""
        assert self._plan.before is not None
        terms = [
            (
                self._plan.before.names[slot],
                _side_by_side(
                    [each[slot] for each in by_source], tensors[self._plan.before.names[slot]]
                ),
            )
            for slot in by_source[0]
        ]
        if self._coefficients is not None:
            problem = self._coefficients.problem
            sums = {f"d{name}": each for name, each in terms if name in (A, B)}
            found = self._coefficients.backward({**tensors, **sums})
            terms += [(name, _fitted(found[f"d{name}"], tensors[name])) for name in problem.trained]
            for source in self._plan.sources:
                if source.name in needed and not problem.norm.frozen:
                    self._correct(source, tensors, found, dx[source.name])
        totals: dict[str, Tensor] = {}
        for name, term in terms:
            if name in needed:  # An operand may stand both among the affine steps and after them.
                totals[name] = totals[name] + term if name in totals else term
        return totals

    def _correct(
        self, source: SourceGradient, tensors: Tensors, found: Tensors, dx: Tensor
    ) -> None:
        """Adds the gradient through the statistics, which each copy of an upsampled value gets."""
        copies = math.prod(source.upsampling)
        corrections = [found[name] * copies if copies > 1 else found[name] for name in CORRECTIONS]
        small = [self._share(each, source, 1) for each in (tensors[CENTER], *corrections)]
        operands = dict(zip(TENSORS, (tensors[source.name], *small), strict=False))
        self._overwrite(CORRECTING, dx, operands, source.order)

    def _map(
        self, record: Chained, x: Tensor, operands: Tensors, order: Order
    ) -> tuple[OperatorCall[Tensor], dict[str, Tensor]]:
        """Returns the map's call, and the arrays as that reads them."""
        arrays = {"x": x, **operands}
        key = id(record), order, *(each.shape for each in arrays.values())
        if (call := self._maps.get(key)) is None:
            strides = layout.dense_strides(x.shape, order)
            call = self._maps[key] = OperatorCall(
                record,
                arrays,
                self._memory,
                self._device,
                order=order,
                dtype="float32",
                strides=strides,
                may_keep_result=False,
            )
        return call, call.conformer.conform_all(arrays, call.problem.inputs)

    def _overwrite(self, record: Chained, x: Tensor, operands: Tensors, order: Order) -> None:
        call, arrays = self._map(record, x, operands, order)
        call.forward(arrays, out=x, keeps_statistics=False)


def _side_by_side(parts: list[Tensor], like: Tensor) -> Tensor:
    """Joins an operand's gradients for the sources. Each may have a row for each sample."""
    if len(parts) == 1:
        return _fitted(parts[0], like)
    rows = [torch.atleast_2d(part) for part in parts]
    if len(rows[0]) != len(rows[1]):
        rows = [each.sum(0, keepdim=True) for each in rows]
    return _fitted(torch.cat(rows, 1), like)


def _fitted(by_sample: Tensor, like: Tensor) -> Tensor:
    """Returns an operand's gradient in its own shape, summed over samples if it has none."""
    total = by_sample if by_sample.numel() == like.numel() else by_sample.sum(0)
    return total.view(like.shape)
