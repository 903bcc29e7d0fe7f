"""Runs both passes of a layer that trains, for tensors of one size and layout.

The layer keeps its sources, and never the result of its norm. Each of the three products runs in
the kernel or in PyTorch, and one in PyTorch computes that result again for as long as it runs.
"""

import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor

from normkit._core.convolution import AFTER, SOURCES, ConvolvingDevice
from normkit._core.interfaces import OutOfRange
from normkit._core.layout import Order
from normkit._ops.binding import OperatorCall
from normkit._ops.chained import Chained
from normkit._ops.convolution import Convolution
from normkit._ops.convolution_backward import CoefficientsCall, WeightGradientCall
from normkit._ops.convolution_call import ConvolutionCall, Convolved, Measurer, forms_of
from normkit._ops.convolution_lowering import summed_by
from normkit._ops.convolution_maps import CORRECTED_NAMES, CORRECTING, A, B
from normkit._ops.convolution_training import channels_last_order, lower_training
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
        self._maps: dict[int, OperatorCall[Tensor]] = {}
        self._measurer = Measurer(plan.forward, memory, device)
        self._coefficients = None
        if plan.coefficients is not None:
            self._coefficients = CoefficientsCall(plan.coefficients, memory, device)
        self.choice = choice = rule.choose(plan, device, insists)
        self._forward = self._input_gradient = self._weight_gradient = None
        if choice.forward:
            self._forward = ConvolutionCall(plan.forward, memory, device, order=order)
        if choice.input_gradient and plan.input_gradient is not None:
            self._input_gradient = ConvolutionCall(
                plan.input_gradient, memory, device, order=plan.joined_order
            )
        if choice.weight_gradient:
            self._weight_gradient = WeightGradientCall(plan.weight_gradient, memory, device)

    @functools.cached_property
    def _native(self) -> NativeProducts:
        op, specs = self.op, self._specs
        return NativeProducts(
            op, op.input_shape(specs), specs["weight"].shape, op.result_shape(specs)
        )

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
        operands = self._operands(tensors)
        if self._forward is not None:
            return self._forward.run({**tensors, **operands})
        x = self._apply_map(self._joined(tensors), operands)
        y = relayout(self._native.forward(x, tensors["weight"], tensors.get("bias")), self._order)
        if self.op.after is not None:
            summands = {n.removeprefix(AFTER): t for n, t in tensors.items() if n.startswith(AFTER)}
            self._overwrite(self.op.after, y, summands, self._order)
        return Convolved(y, None)

    def backward(self, tensors: Tensors, dy: Tensor, needed: Collection[str]) -> dict[str, Tensor]:
        """Returns the gradients of the sources, the weight and the operands of `before`.

        It may return that of the bias too, and raises `OutOfRange` where kernels do not serve.
        """
        operands, found = self._operands(tensors), {}
        joined = functools.cache(lambda: self._joined(tensors))
        needs_weight, needs_input = "weight" in needed, bool(set(needed) - {"weight"})
        native_weight = needs_weight and self._weight_gradient is None
        native_input = needs_input and self._input_gradient is None
        if needs_weight > native_weight or needs_input > native_input:
            dy = relayout(dy, self._last)
        if native_weight or native_input:
            x = self._apply_map(joined(), operands) if native_weight else None
            found = self._native.backward(dy, x, tensors["weight"], native_input)
            del x
        if needs_weight and self._weight_gradient is not None:
            found |= self._weight_gradient.run({**tensors, **operands, "dy": dy})
        if not needs_input:
            return found
        if self._input_gradient is not None:
            given = {AFTER + slot: each for slot, each in (operands | {"x": tensors["x"]}).items()}
            convolved = self._input_gradient.run(given | {"x": dy, "weight": tensors["weight"]})
            if convolved is None:
                raise OutOfRange
            gradients = {"x": convolved.y}
            if convolved.moments is not None and self._plan.before is not None:
                slots = summed_by(self._plan.before.record)
                gradients |= zip(slots, convolved.moments.float(), strict=True)
        else:
            gradients = {"x": found.pop("x")}
        if self._plan.before is not None:
            if native_input or not self._plan.differentiates:
                gradients = self._differentiate_map(joined(), operands, gradients["x"])
            found |= self._through_norm(tensors, joined(), gradients, needed)
        return found | joining.share_out(self.op, gradients["x"], tensors, needed)

    def _operands(self, tensors: Tensors) -> dict[str, Tensor]:
        """Returns the map's operands by its own slots."""
        names = {} if self._plan.before is None else self._plan.before.names
        return {slot: tensors[name] for slot, name in names.items()}

    def _joined(self, tensors: Tensors) -> Tensor:
        return relayout(joining.join(self.op, tensors), self._plan.joined_order)

    def _map(
        self, record: Chained, arrays: Tensors, order: Order
    ) -> tuple[OperatorCall[Tensor], dict[str, Tensor]]:
        """Returns the map's call, and the arrays as that reads them."""
        if (call := self._maps.get(id(record))) is None:
            call = self._maps[id(record)] = OperatorCall(
                record,
                arrays,
                self._memory,
                self._device,
                order=order,
                dtype="float32",
                may_keep_result=False,
            )
        return call, call.conformer.conform_all(arrays, call.problem.inputs)

    def _overwrite(self, record: Chained, x: Tensor, operands: Tensors, order: Order) -> None:
        call, arrays = self._map(record, {"x": x, **operands}, order)
        call.forward(arrays, out=x, keeps_statistics=False)

    def _apply_map(self, x: Tensor, operands: Tensors) -> Tensor:
        if self._plan.before is None:
            return x
        call, arrays = self._map(
            self._plan.before.record, {"x": x, **operands}, self._plan.joined_order
        )
        return call.forward(arrays, keeps_statistics=False)["y"]

    def _differentiate_map(self, x: Tensor, operands: Tensors, dy: Tensor) -> dict[str, Tensor]:
        assert self._plan.before is not None
        call, arrays = self._map(
            self._plan.before.record, {"x": x, **operands}, self._plan.joined_order
        )
        return call.backward(
            arrays | {"dy": dy, "statistics": call.programs.new_statistics()}, True
        )

    def _through_norm(
        self, tensors: Tensors, x: Tensor, gradients: dict[str, Tensor], needed: Collection[str]
    ) -> dict[str, Tensor]:
        """Returns the gradients of the operands of `before`, and completes that of x in place."""
        assert self._plan.before is not None and self.op.before is not None
        names = self._plan.before.names
        terms = [(names[slot], each) for slot, each in gradients.items() if slot != "x"]
        if self._coefficients is not None:
            sums = {f"d{name}": each for name, each in terms if name in (A, B)}
            found = self._coefficients.backward({**tensors, **sums})
            terms += [(name, found[f"d{name}"]) for name in self._coefficients.problem.trained]
            if not (self._coefficients.problem.norm.frozen or set(needed).isdisjoint(SOURCES)):
                known = {**tensors, **found, "x": x}
                given = {slot: known[name] for slot, name in CORRECTED_NAMES.items()}
                self._overwrite(CORRECTING, gradients["x"], given, self._plan.joined_order)
        totals: dict[str, Tensor] = {}
        for name, term in terms:
            if name in needed:
                like = tensors[name]
                total = (term if term.numel() == like.numel() else term.sum(0)).view(like.shape)
                totals[name] = totals[name] + total if name in totals else total
        return totals
