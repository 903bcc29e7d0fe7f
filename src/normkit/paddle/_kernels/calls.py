"""A bound call with the short cuts that Paddle needs, where a new tensor costs a small kernel."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from paddle import CPUPlace, Tensor

from normkit._core.problem import Stage
from normkit._ops.binding import OperatorCall

_LARGEST_SPARE = 4096  # statistics, since each of the cached calls keeps its own


class PaddleCall(OperatorCall[Tensor]):
    @cached_property
    def _spare_statistics(self) -> list[Tensor] | None:
        """Those that no thread is using. None on a GPU, where a kernel outlasts its call."""
        memory: Any = self.memory
        is_small = self.problem.statistics.shape[0] <= _LARGEST_SPARE
        is_plain = self.is_direct and len(self.problem.results) == 1
        return [] if is_small and is_plain and isinstance(memory.place, CPUPlace) else None

    def infer(self, arrays: Mapping[str, Tensor]) -> Any:
        """The results alone, when no backward pass will follow."""
        spares = self._spare_statistics
        if spares is None:
            return self.results(self.forward(arrays))
        (_, new_y), (_, new_statistics) = self.programs.new_results
        try:
            statistics = spares.pop()
        except IndexError:
            statistics = new_statistics()
        y = new_y()
        self.programs[Stage.FORWARD]({**arrays, "y": y, "statistics": statistics})
        spares.append(statistics)
        return y
