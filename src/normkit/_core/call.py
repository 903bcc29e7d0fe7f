"""Runs a problem: allocates the results, conforms the inputs, and launches the kernels."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Self

from normkit._core.arrays import ArrayT
from normkit._core.conforming import Conformer
from normkit._core.interfaces import Device, Inference, Memory, Program, ScheduleT
from normkit._core.picking import picker
from normkit._core.problem import Operand, Problem, Stage
from normkit._core.slots import ELEMENTS, ITEM_BYTES


class Programs(Generic[ArrayT, ScheduleT]):
    """A problem's program for each stage, built when it is first asked for."""

    def __init__(self, problem: Problem, memory: Memory[ArrayT], device: Device[ScheduleT]) -> None:
        self.problem, self._memory, self._device = problem, memory, device
        self.new_results = allocators(memory, problem.results)
        self.new_statistics = memory.allocator(*problem.statistics.form)
        self._built: dict[str, Program[ArrayT]] = {}

    def __getitem__(self, stage: Stage) -> Program[ArrayT]:
        # A name hashes faster than an Enum. There is no lock, since a fork could inherit it held.
        if (program := self._built.get(stage._name_)) is None:
            schedule = self._device.schedule(self.problem, stage)
            program = self._built[stage.name] = self._device.bind(schedule, self._memory)
        return program

    @functools.cached_property
    def inference(self) -> Inference[ArrayT]:
        if own := self._device.bind_inference(self.problem, self._memory):
            return own
        forward, new_statistics = self[Stage.FORWARD], self.new_statistics
        names = "statistics", *self.problem.results, *self.problem.inputs
        return lambda arrays: forward(dict(zip(names, (new_statistics(), *arrays), strict=True)))

    def with_result_from(self, new_y: Callable[[Operand], ArrayT]) -> Self:
        twin, own = copy.copy(self), functools.partial(new_y, self.problem.results["y"])
        twin.new_results = [(name, own if name == "y" else new) for name, new in self.new_results]
        return twin


class Call(Generic[ArrayT]):
    """A problem bound to one framework's memory and one device's kernels.

    Arrays travel in dictionaries by name, and the gradient of `name` is `d<name>`. `examples` are
    inputs laid out as those of every later `forward`, which so need no second look.
    """

    def __init__(
        self,
        problem: Problem,
        memory: Memory[ArrayT],
        device: Device[ScheduleT],
        examples: Mapping[str, ArrayT],
    ) -> None:
        self.problem, self.memory, self.device = problem, memory, device
        self.results = operator.itemgetter(*problem.results)
        """This takes the result, or the pair of results, from what `forward` returns."""
        self.kept = picker(problem.backward_plan.kept.values())
        """This takes what `backward` needs, beside the statistics, from what `forward` returns."""
        self.conformer = Conformer(memory, device)
        self.programs = Programs(problem, memory, device)
        """These programs write the result in the input's layout. The caller may want another."""
        transposing = device.transposing(problem) if problem.changes_layout else None
        self._transposing = None if transposing is None else Programs(transposing, memory, device)
        """These programs write the result in the caller's layout, and so save a copy."""
        self._has_elements, self._needs_dx = problem.size > 0, problem.needs_dx
        self._inputs_are_readable = self.conformer.are_readable(examples, problem.inputs)
        self._changes_layout = problem.changes_layout
        self.is_direct = (
            self._has_elements and self._inputs_are_readable and not self._changes_layout
        )
        """If this is true, kernels run on the caller's arrays as they lie, without any copy."""
        self._is_simple = self.is_direct and len(problem.results) == 1
        self._can_overwrite = self._is_simple and problem.results["y"] == problem.inputs["x"]
        self._input_bytes = [
            math.prod(each.shape) * ITEM_BYTES[each.dtype] for each in problem.inputs.values()
        ]
        self._in_order = picker([*problem.results, *problem.inputs])
        self._new_y = dict(self.programs.new_results)["y"]
        self._new_dx = memory.allocator(*problem.dx.form)
        self._new_gradients = allocators(memory, problem.gradients)

    def with_result_from(self, new_y: Callable[[Operand], ArrayT]) -> Self:
        """Returns a twin with the same programs, whose `forward` writes to arrays from `new_y`."""
        twin = copy.copy(self)
        twin.programs = self.programs.with_result_from(new_y)
        if self._transposing is not None:
            twin._transposing = self._transposing.with_result_from(new_y)
        return twin

    def infer(self, inputs: Sequence[ArrayT]) -> Any:
        """Returns the result, or the pair of results, when no backward pass will follow.

        The inputs come in the order of `problem.inputs`.
        """
        if self._is_simple:
            y = self._new_y()
            self.programs.inference((y, *inputs))
            return y
        return self.results(self.forward(self.by_name(inputs), keeps_statistics=False))

    def infer_in_place(self, inputs: Sequence[ArrayT]) -> None:
        """Works as `infer` does, but writes the result over x."""
        if self._can_overwrite and not self._any_overlaps_x(inputs):
            self.programs.inference((inputs[0], *inputs))
        else:
            self.forward(self.by_name(inputs), out=inputs[0], keeps_statistics=False)

    def _any_overlaps_x(self, inputs: Sequence[ArrayT]) -> bool:
        """`Conformer.can_write` also compares layouts, which costs as much as a small kernel."""
        address, sizes = self.memory.address, self._input_bytes
        start = address(inputs[0])
        for index in range(1, len(inputs)):
            if -sizes[index] < address(inputs[index]) - start < sizes[0]:
                return True
        return False

    def by_name(self, inputs: Sequence[ArrayT]) -> dict[str, ArrayT]:
        return dict(zip(self.problem.inputs, inputs))  # noqa: B905 (`strict` is slow)

    def forward(
        self, arrays: Mapping[str, ArrayT], out: ArrayT | None = None, keeps_statistics: bool = True
    ) -> dict[str, ArrayT]:
        """Returns the arrays with the results and the statistics. `out` may be the input itself."""
        if out is not None:
            return self._forward_into(out, arrays, keeps_statistics)
        programs, named = self._transposing or self.programs, {**arrays}
        for name, new in programs.new_results:
            named[name] = new()
        self._launch_forward(programs, named, keeps_statistics)
        if self._changes_layout and self._transposing is None:
            self.lay_out_results(named)
        return named

    def _forward_into(
        self, out: ArrayT, arrays: Mapping[str, ArrayT], keeps_statistics: bool
    ) -> dict[str, ArrayT]:
        named = {**arrays}
        writes_directly = self._has_elements and self.conformer.can_write(
            out, arrays, self.problem, self._inputs_are_readable
        )
        for name, new in self.programs.new_results:
            named[name] = out if writes_directly and name == "y" else new()
        self._launch_forward(self.programs, named, keeps_statistics)
        if self._has_elements and not writes_directly:
            self.memory.assign(out, named["y"])
        named["y"] = out
        return named

    def _launch_forward(
        self,
        programs: Programs[ArrayT, ScheduleT],
        named: dict[str, ArrayT],
        keeps_statistics: bool,
    ) -> None:
        """Fills the results in `named`, and adds the statistics if they are kept."""
        if keeps_statistics:
            named["statistics"] = programs.new_statistics()
        if not self._has_elements:
            return
        readable = named
        if not self._inputs_are_readable:
            readable = self.conformer.conform_all(named, self.problem.inputs)
        if keeps_statistics:
            programs[Stage.FORWARD](readable)
        else:
            programs.inference(self._in_order(readable))
        if readable is not named:
            self.conformer.write_back(named, readable, self.problem.updated)

    def backward(
        self, named: dict[str, ArrayT], needs_dx: bool, are_readable: bool = False
    ) -> dict[str, ArrayT]:
        """Returns the gradients by the names of the inputs. Some may be one array.

        `named` has what was kept, "statistics", "dy" and perhaps "dtotal". The call adds to it.
        """
        self.launch_backward(named, needs_dx, are_readable)
        return self.problem.backward_plan.by_input(named)

    def launch_backward(self, named: dict[str, ArrayT], needs_dx: bool, are_readable: bool) -> None:
        """Adds the gradients that kernels compute to `named`, under their own names."""
        needs_dx = needs_dx or self._needs_dx
        self.add_gradients(named, needs_dx, zeros=not self._has_elements)
        if self._has_elements and (needs_dx or self._new_gradients):
            programs, transposing = self.programs, self._transposing
            # Those kernels transpose dy into the place of dx, so they need one.
            if transposing and needs_dx and self._has_layout_of_result(named["dy"], transposing):
                programs, are_readable = transposing, False
            if "dtotal" in named:
                stage = Stage.BACKWARD_FROM_BOTH
            else:
                stage = Stage.BACKWARD if needs_dx else Stage.PARAMETERS
            if are_readable:
                programs[stage](named)
            else:
                programs[stage](self.conformer.conform_all(named, programs.problem.arrays(stage)))

    def _has_layout_of_result(self, dy: ArrayT, programs: Programs[ArrayT, ScheduleT]) -> bool:
        return self.memory.is_readable(dy, *programs.problem.results["y"].form)

    def reads_in_place(self, named: Mapping[str, ArrayT]) -> bool:
        """Returns whether `backward` may be told `are_readable` for arrays laid out as these."""
        return self.conformer.are_readable(named, self.problem.arrays(Stage.BACKWARD_FROM_BOTH))

    def rebuild(self, kept: Mapping[str, ArrayT]) -> ArrayT:
        """Computes the result again, bit for bit, from what was kept and the statistics."""
        programs = self._transposing or self.programs
        named = {**kept, "y": dict(programs.new_results)["y"]()}
        if self._has_elements:
            operands = programs.problem.arrays(Stage.REBUILD)
            programs[Stage.REBUILD](self.conformer.conform_all(named, operands))
        self.lay_out_results(named)
        return named["y"]

    def add_gradients(self, named: dict[str, ArrayT], needs_dx: bool, zeros: bool) -> None:
        """Allocates the gradients. With `zeros`, sums over the elements start at zero."""
        if needs_dx:
            named["dx"] = self._new_dx()
        for name, new in self._new_gradients:
            named[name] = new()
        if zeros:
            for name, operand in self.problem.gradients.items():
                if operand.role != ELEMENTS:
                    named[name] = self.memory.full(operand.shape, 0.0, operand.dtype)

    def lay_out_results(self, named: dict[str, ArrayT]) -> None:
        """Replaces the results by copies in the caller's strides, where they have others."""
        for name in self.problem.results:
            if name in named:
                named[name] = self.conformer.conform(named[name], self.problem.as_returned(name))


def allocators(
    memory: Memory[ArrayT], operands: Mapping[str, Operand]
) -> list[tuple[str, Callable[[], ArrayT]]]:
    return [(name, memory.allocator(*operand.form)) for name, operand in operands.items()]
