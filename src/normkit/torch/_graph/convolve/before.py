"""Runs both passes of the norm and the steps before a convolution that trains.

Kernels see them as one map, whose operands include the norm's coefficients. The products evaluate
that map and its derivative themselves. It makes a pass of its own only beside PyTorch's product, or
for the gradient of a planar or an upsampled source.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._core import layout
from normkit._core.convolution import CORRECTIONS, ConvolvingDevice
from normkit._core.fusion import TENSORS
from normkit._core.interfaces import OutOfRange
from normkit._core.layout import Order
from normkit._core.slots import SAMPLE_CHANNELS
from normkit._ops.binding import OperatorCall
from normkit._ops.chained import Chained
from normkit._ops.convolution_backward import CoefficientsCall
from normkit._ops.convolution_call import Measurer
from normkit._ops.convolution_lowering import summed_by
from normkit._ops.convolution_maps import CENTER, CORRECTING, A, AsMap, B
from normkit._ops.convolution_training import SourceGradient, Training
from normkit.torch._kernels.memory import TorchMemory
from normkit.torch._operators.aliases import Tensors


class Maps:
    """Binds each map of a layer when it is first needed."""

    def __init__(self, memory: TorchMemory, device: ConvolvingDevice[Any]) -> None:
        self._memory, self._device = memory, device
        self._calls: dict[Hashable, OperatorCall[Tensor]] = {}

    def apply(
        self, record: Chained, arrays: Tensors, order: Order, out: Tensor | None = None
    ) -> Tensor:
        call = self._call_for(record, arrays, order)
        # Saved tensors may come back in other strides than those of the first call.
        readable = call.conformer.conform_all(arrays, call.problem.inputs)
        return call.forward(readable, out, keeps_statistics=False)["y"]

    def differentiate(
        self, record: Chained, arrays: Tensors, order: Order, dy: Tensor
    ) -> dict[str, Tensor]:
        call = self._call_for(record, arrays, order)
        named = {**arrays, "dy": dy, "statistics": call.programs.new_statistics()}
        return call.backward(named, needs_dx=True)

    def _call_for(self, record: Chained, arrays: Tensors, order: Order) -> OperatorCall[Tensor]:
        key = id(record), order, *(each.shape for each in arrays.values())
        if key not in self._calls:
            self._calls[key] = OperatorCall(
                record,
                arrays,
                self._memory,
                self._device,
                order=order,
                dtype="float32",
                strides=layout.dense_strides(arrays["x"].shape, order),
                may_keep_result=False,
            )
        return self._calls[key]


def share_of(tensor: Tensor, source: SourceGradient, axis: int) -> Tensor:
    """Returns one source's channels, of a tensor that has those of all along this axis."""
    is_all = tensor.shape[axis] == source.channels
    return tensor if is_all else tensor.narrow(axis, source.first_channel, source.channels)


class Before:
    """Its methods take the layer's tensors, and after `prepare` also those that it has returned."""

    def __init__(
        self, side: AsMap, plan: Training, memory: TorchMemory, device: ConvolvingDevice[Any]
    ) -> None:
        self._record, self._names, self._sources = side.record, side.names, plan.sources
        self._maps, self._measurer = Maps(memory, device), Measurer(plan.forward, memory, device)
        self._norm = None
        if plan.coefficients is not None:
            self._norm = CoefficientsCall(plan.coefficients, memory, device)

    def prepare(self, tensors: Tensors, moments: Tensors) -> dict[str, Tensor] | None:
        """Returns the norm's coefficients and moments, and updates its running statistics.

        If float32 cannot hold the coefficients, it changes nothing and returns None.
        """
        if self._norm is None:
            return {}
        is_frozen = self._norm.problem.norm.frozen
        parts = {} if is_frozen else self._measurer.moments_of(tensors, moments)
        try:
            return parts | self._norm.forward({**tensors, **parts})
        except OutOfRange:
            return None

    def operands(self, tensors: Tensors) -> dict[str, Tensor]:
        """Returns the map's operands by its own slots."""
        return {slot: tensors[name] for slot, name in self._names.items()}

    def apply(self, joined: Tensor, tensors: Tensors) -> Tensor:
        arrays = {"x": joined, **self.operands(tensors)}
        return self._maps.apply(self._record, arrays, self._sources[0].order)

    def arrays_for(self, source: SourceGradient, tensors: Tensors) -> dict[str, Tensor]:
        """Returns the map's arrays in one source's channels."""
        x = tensors[source.name]
        found = {"x": x}
        for slot, each in self.operands(tensors).items():
            is_by_sample = self._record.role(slot) == SAMPLE_CHANNELS
            flat = each.reshape(len(x), -1) if is_by_sample else each.reshape(-1)
            found[slot] = share_of(flat, source, -1)
        return found

    def differentiate(
        self, source: SourceGradient, arrays: Tensors, dy: Tensor
    ) -> dict[str, Tensor]:
        """Returns the gradients of `arrays_for`, where no product has computed them."""
        return self._maps.differentiate(self._record, arrays, source.order, dy)

    def by_slot(self, sums: Tensor | None) -> dict[str, Tensor]:
        """Names the sums that a product has left, which are the gradients of the map's operands."""
        rows = () if sums is None else sums.float().unbind()
        return dict(zip(summed_by(self._record), rows, strict=True))

    def reads_all_sources(self, needed: Collection[str]) -> bool:
        """An operand's gradient has the channels of both sources, and a norm's group may too."""
        has_operand = any(name in needed for name in self._names.values())
        return has_operand or (self._norm is not None and set(needed) != {"weight"})

    def finish(
        self, tensors: Tensors, by_source: Sequence[Tensors], needed: Collection[str]
    ) -> dict[str, Tensor]:
        """Takes the map's gradients for all sources to those of the layer's own operands.

        It also adds the gradient through the norm's statistics to each source's, in place.
        """
        found = {
            name: _in_shape_of([each[slot] for each in by_source], tensors[name])
            for slot, name in self._names.items()
            if slot in by_source[0]
        }
        if self._norm is None:
            return found
        problem = self._norm.problem
        small = self._norm.backward({**tensors, "da": found.pop(A), "db": found.pop(B)})
        for name in filter(needed.__contains__, problem.trained):
            # An operand may stand both among the affine steps and after them.
            term = _in_shape_of([small[f"d{name}"]], tensors[name])
            found[name] = found[name] + term if name in found else term
        for source, gradients in zip(self._sources, by_source, strict=True):
            if source.name in needed and not problem.norm.frozen:
                self._correct(source, {**tensors, **small}, gradients["x"])
        return found

    def _correct(self, source: SourceGradient, tensors: Tensors, dx: Tensor) -> None:
        corrections = [tensors[name] for name in CORRECTIONS]
        if (copies := math.prod(source.upsampling)) > 1:  # Each copy has entered the statistics.
            corrections = [copies * each for each in corrections]
        small = [share_of(each, source, 1) for each in (tensors[CENTER], *corrections)]
        operands = dict(zip(TENSORS, (tensors[source.name], *small), strict=False))
        self._maps.apply(CORRECTING, {"x": dx, **operands}, source.order, out=dx)


def _in_shape_of(parts: Sequence[Tensor], operand: Tensor) -> Tensor:
    """Joins the sources' parts of an operand's gradient. Each may have a row for each sample."""
    channels = sum(part.shape[-1] for part in parts)
    if operand.numel() == channels:  # All samples share it.
        parts = [part if part.numel() == part.shape[-1] else part.sum(0) for part in parts]
    if len(parts) == 1:
        return parts[0].view(operand.shape)
    return torch.cat([torch.atleast_2d(part) for part in parts], 1).view(operand.shape)
