"""Runs a norm of one part of a tensor in two steps, so that other parts' statistics can join."""

from collections.abc import Callable, Mapping
from typing import Generic

from normkit._core.arrays import ArrayT
from normkit._core.call import Call
from normkit._core.interfaces import Program
from normkit._core.problem import Join, Moments, Stage


class SplitCall(Generic[ArrayT]):
    """The two steps of a call with `Moments`. Statistics are flat (mean, variance) pairs."""

    def __init__(self, call: Call[ArrayT]) -> None:
        self._call, self._problem, self._memory = call, call.problem, call.memory
        self._joins: dict[tuple[int, bool], Program[ArrayT]] = {}

    def measure(self, arrays: Mapping[str, ArrayT], statistics: ArrayT | None = None) -> ArrayT:
        """Returns the part's own statistics, which are zero where it is empty."""
        statistics = self._zero_statistics() if statistics is None else statistics
        self._run(Stage.MEASURE, {**arrays, "statistics": statistics})
        return statistics

    def join(self, parts: ArrayT, ranks: int, running: Mapping[str, ArrayT]) -> ArrayT:
        """Returns the whole tensor's statistics and count, as in `Join`, and updates `running`."""
        problem, device, conformer = self._problem, self._call.device, self._call.conformer
        assert isinstance(problem.reduction, Moments)
        operands = {name: problem.inputs[name] for name in running}
        join = Join(ranks, problem.statistics.shape[0] // 2, problem.reduction.momentum, operands)
        key = ranks, bool(running)
        if key not in self._joins:
            self._joins[key] = device.bind(device.schedule_join(join), self._memory)
        whole = self._memory.allocator(*join.arrays["statistics"].form)()
        conformed = conformer.conform_all(running, operands)
        self._joins[key](conformed | {"statistics": whole, "parts": parts})
        conformer.write_back(running, conformed, running)
        return whole

    def apply(self, arrays: Mapping[str, ArrayT], statistics: ArrayT) -> dict[str, ArrayT]:
        """Does what `Call.forward` does, with the given statistics."""
        y = self._memory.allocator(*self._problem.results["y"].form)()
        named = {**arrays, "y": y, "statistics": statistics}
        self._run(Stage.APPLY, named)
        self._call.lay_out_results(named)
        return named

    def backward(
        self, named: Mapping[str, ArrayT], join: Callable[[ArrayT], ArrayT], needs_dx: bool
    ) -> dict[str, ArrayT]:
        """Returns the gradients. `join` turns the part's gradient means into the tensor's."""
        named = {**named, "gradient_means": self._zero_statistics()}
        needs_dx = needs_dx or self._problem.needs_dx
        self._call.add_gradients(named, needs_dx, zeros=True)
        conformed = self._run(Stage.MEASURE_GRADIENT, named)
        gradient_means = join(named["gradient_means"])
        if needs_dx:
            self._run(Stage.APPLY_GRADIENT, conformed | {"gradient_means": gradient_means})
        return self._problem.backward_plan.by_input(named)

    def _run(self, stage: Stage, named: dict[str, ArrayT]) -> dict[str, ArrayT]:
        """Returns the arrays as the kernels have read them."""
        if self._problem.size == 0:
            return named
        conformed = self._call.conformer.conform_all(named, self._problem.arrays(stage))
        self._call.programs[stage](conformed)
        return conformed

    def _zero_statistics(self) -> ArrayT:
        return self._memory.full(self._problem.statistics.shape, 0.0, "float64")
