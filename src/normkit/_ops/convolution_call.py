"""Runs a checked convolution on one framework's arrays."""

import functools
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple

from normkit._core import layout
from normkit._core.arrays import ArrayT
from normkit._core.conforming import Conformer
from normkit._core.convolution import (
    MOMENTS,
    SOURCES,
    ConvolutionProblem,
    ConvolvingDevice,
    FilterForm,
)
from normkit._core.interfaces import Memory, OutOfRange, Program
from normkit._core.layout import Order, Shape
from normkit._core.slots import Specs
from normkit._core.winograd import Tiling
from normkit._ops.batch_norm import InstanceNorm
from normkit._ops.binding import OperatorCall
from normkit._ops.convolution import Convolution
from normkit._ops.convolution_lowering import lower

# This record measures each sample's channels, and takes inputs of any size.
_BY_CHANNEL = InstanceNorm(training=True, momentum=0.0, eps=0.0, channel_axis=1, unbiased=False)


class Convolved(NamedTuple, Generic[ArrayT]):
    y: ArrayT
    moments: ArrayT | None = None
    """If the problem `measures`, this has a (mean, variance) pair for each sample and channel."""
    sums: ArrayT | None = None
    """If `after` has sums, this has a row for each of them and each sample."""


def forms_of(
    arrays: Mapping[str, ArrayT], memory: Memory[ArrayT]
) -> tuple[Specs, dict[str, Shape]]:
    """Returns what lowering is told of the arrays: their specs, and the sources' strides."""
    specs = {name: memory.describe(array) for name, array in arrays.items()}
    return specs, {name: memory.strides(arrays[name]) for name in SOURCES if name in arrays}


class Measurer(Generic[ArrayT]):
    """Finds the moments of a problem's sources, where no earlier layer has."""

    def __init__(
        self, problem: ConvolutionProblem, memory: Memory[ArrayT], device: ConvolvingDevice[Any]
    ) -> None:
        self._problem, self._memory, self._device = problem, memory, device
        self._sources = list(zip(SOURCES, MOMENTS, strict=True))[: len(problem.sources)]
        self._calls: dict[str, OperatorCall[ArrayT]] = {}

    def moments_of(
        self, arrays: Mapping[str, ArrayT], known: Mapping[str, ArrayT]
    ) -> dict[str, ArrayT]:
        return {
            name: known[source] if source in known else self._measure(source, arrays[source])
            for source, name in self._sources
        }

    def _measure(self, name: str, source: ArrayT) -> ArrayT:
        if name not in self._calls:
            operand = self._problem.inputs[name]
            self._calls[name] = OperatorCall(
                _BY_CHANNEL,
                {"x": source},
                self._memory,
                self._device,
                order=layout.memory_order(operand.shape, operand.strides),
                dtype=operand.dtype,
            )
        return self._calls[name].split.measure({"x": source})


class ConvolutionCall(Generic[ArrayT]):
    """A convolution, whose result is copied unless it lies in `order`. Its first run compiles.

    `tiling` replaces the one that the device estimates to be the quickest. If all later arrays lie
    as some `examples` do, they need no second look.
    """

    def __init__(
        self,
        problem: ConvolutionProblem,
        memory: Memory[ArrayT],
        device: ConvolvingDevice[Any],
        *,
        order: Order | None = None,
        keeps_filters: bool = False,
        tiling: Tiling | None = None,
        examples: Mapping[str, ArrayT] | None = None,
    ) -> None:
        self._memory, self._device, self._conformer = memory, device, Conformer(memory, device)
        self.problem, statistics = problem, problem.statistics
        self.estimate = device.estimate_convolution(problem, keeps_filters)
        self.tiling = tiling or self.estimate.tiling
        self._form = FilterForm(self.tiling, problem.kind, problem.interleaving.phases)
        y = problem.result
        wanted = y if order is None else y._replace(strides=layout.dense_strides(y.shape, order))
        self._as_returned = None if wanted == y else wanted
        self._new_y = memory.allocator(*y.form)
        self._new_statistics = None if statistics is None else memory.allocator(*statistics.form)
        self._filters = device.transformed_filters(problem, self.tiling)
        self._new_filters = memory.allocator(*self._filters.form)
        self._inputs_are_readable = examples is not None and self._conformer.are_readable(
            examples, problem.inputs
        )
        self._needs_moments = problem.before.needs_moments
        self._measurer = Measurer(problem, memory, device)

    @classmethod
    def for_arrays(
        cls,
        op: Convolution,
        arrays: Mapping[str, ArrayT],
        memory: Memory[ArrayT],
        device: ConvolvingDevice[Any],
        *,
        order: Order,
        **options: Any,
    ) -> "ConvolutionCall[ArrayT]":
        problem = lower(op, *forms_of(arrays, memory), order)
        return cls(problem, memory, device, order=order, examples=arrays, **options)

    @functools.cached_property
    def _transform(self) -> Program[ArrayT]:
        schedule = self._device.schedule_filters(self.problem, self.tiling)
        return self._device.bind(schedule, self._memory)

    @functools.cached_property
    def _convolve(self) -> Program[ArrayT]:
        threads = self._memory.threads()
        schedule = self._device.schedule_convolution(self.problem, self.tiling, threads)
        return self._device.bind(schedule, self._memory)

    def run(
        self,
        arrays: Mapping[str, ArrayT],
        moments: Mapping[str, ArrayT] | None = None,
        kept: dict[FilterForm, ArrayT] | None = None,
    ) -> Convolved[ArrayT] | None:
        """Returns the result, or None if the caller must convolve in another way.

        That is so if a value is not finite, since a transform would spread it over its tile, and
        if a result is flat but for the transforms' rounding, which a norm would magnify.
        `moments` has those of the sources that an earlier call has measured. `kept` holds the
        transformed weights from call to call, for as long as the weights stay the same.
        """
        named = {**arrays}
        if not self._inputs_are_readable:
            named = self._conformer.conform_all(arrays, self.problem.inputs)
        if self._needs_moments:
            named |= self._measurer.moments_of(named, moments or {})
        named["y"] = self._new_y()
        if self._new_statistics is not None:
            named["statistics"] = self._new_statistics()
        try:
            named["filters"] = self._filters_for(arrays, kept)
            self._convolve(named)
        except OutOfRange:
            return None
        y = named["y"]
        if self._as_returned is not None:
            y = self._conformer.conform(y, self._as_returned)
        if self.problem.measures:
            return Convolved(y, moments=named["statistics"])
        return Convolved(y, sums=named.get("statistics"))

    def _filters_for(
        self, arrays: Mapping[str, ArrayT], kept: dict[FilterForm, ArrayT] | None
    ) -> ArrayT:
        if kept is None:
            return self._transformed(arrays, self._new_filters())
        if (found := kept.get(self._form)) is None:
            # An allocator may lend memory that is meant to be reused within the call.
            own = self._memory.full(self._filters.shape, 0.0, self._filters.dtype)
            found = kept.setdefault(self._form, self._transformed(arrays, own))
        return found

    def _transformed(self, arrays: Mapping[str, ArrayT], filters: ArrayT) -> ArrayT:
        self._transform(self._conformer.conform_all(arrays, self.problem.weights) | {"y": filters})
        return filters
