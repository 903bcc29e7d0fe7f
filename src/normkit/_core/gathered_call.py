"""Runs many small calls as one, such as all the weight norms of a model."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from normkit._core.arrays import ArrayT
from normkit._core.call import Call
from normkit._core.interfaces import Columns, GatheredProgram
from normkit._core.problem import Operand, Stage


def arrays_of(columns: Columns[ArrayT], index: int) -> dict[str, ArrayT]:
    """Those of one call."""
    return {name: arrays[index] for name, arrays in columns.items()}


class GatheredCall(Generic[ArrayT]):
    """The calls must be of one operator and on one device, and each must be `is_direct`.

    Both passes take arrays that kernels can read, and return them with what they have written.
    """

    def __init__(self, calls: Sequence[Call[ArrayT]]) -> None:
        self.calls = calls
        problems = [call.problem for call in calls]
        self._new_arrays = {
            Stage.FORWARD: self._allocators(
                [{**each.results, "statistics": each.statistics} for each in problems]
            ),
            Stage.BACKWARD: self._allocators(
                [{"dx": each.dx, **each.gradients} for each in problems]
            ),
        }
        self._built: dict[Stage, GatheredProgram[ArrayT]] = {}

    def forward(self, inputs: Columns[ArrayT]) -> Columns[ArrayT]:
        return self._run(Stage.FORWARD, inputs)

    def backward(self, kept: Columns[ArrayT]) -> Columns[ArrayT]:
        """`kept` also has "statistics" and "dy"."""
        return self._run(Stage.BACKWARD, kept)

    def _allocators(
        self, written: Sequence[Mapping[str, Operand]]
    ) -> dict[str, list[Callable[[], ArrayT]]]:
        allocator = self.calls[0].memory.allocator
        return {name: [allocator(*own[name].form) for own in written] for name in written[0]}

    def _run(self, stage: Stage, given: Columns[ArrayT]) -> Columns[ArrayT]:
        if stage not in self._built:
            schedules = [call.device.schedule(call.problem, stage) for call in self.calls]
            first = self.calls[0]
            self._built[stage] = first.device.bind_gathered(schedules, first.memory)
        columns = dict(given)
        for name, allocators in self._new_arrays[stage].items():
            columns[name] = [*map(operator.call, allocators)]
        self._built[stage](columns)
        return columns
