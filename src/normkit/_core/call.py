"""Runs a problem: allocates results, brings inputs into its form, and launches the kernels."""

import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

from normkit._core.interfaces import BackEnd, Memory, Program
from normkit._core.layout import Shape
from normkit._core.problem import Join, Moments, Operand, Problem, Stage
from normkit._core.slots import ELEMENTS, ITEM_BYTES, Array, Arrays

Named = dict[str, Array]

_FORWARD, _BACKWARD = Stage.FORWARD, Stage.BACKWARD
_MOST_TRANSPOSITIONS = 8


class Call:
    """A problem bound to one framework's memory and one device's kernels.

    `examples` are inputs laid out as those of every later `forward`, which so need no second look.
    """

    def __init__(
        self, problem: Problem, memory: Memory, back_end: BackEnd, examples: Arrays
    ) -> None:
        self.problem, self.memory = problem, memory
        self.results = operator.itemgetter(*problem.results)
        """Takes the result from what `forward` returns, or the pair of results."""
        self.kept = picker(problem.tape.kept.values())
        """Takes from it what `backward` needs beside the statistics, as `tape.kept` names them."""
        self._back_end = back_end
        self._has_elements = problem.size > 0
        self._needs_dx = problem.needs_dx
        self._programs: dict[str, Program] = {}
        self._transpositions: dict[Any, Program | None] = {}
        self._new_results = self._allocators({**problem.results, "statistics": problem.statistics})
        self._new_dx = memory.allocator(*problem.x.form)
        self._new_gradients = self._allocators(
            {f"d{name}": problem.inputs[name] for name in problem.tape.computed}
        )
        sources = {"x": "dx", **{name: f"d{name}" for name in problem.tape.computed}}
        self._gradient_sources = list((sources | dict(problem.tape.shared)).items())
        turned = problem.x.strides != problem.output_strides and back_end.turned(problem)
        is_new = turned and turned != problem
        self._turned = Call(turned, memory, back_end, examples) if turned and is_new else None
        self._is_direct = (
            self._has_elements
            and problem.results["y"].strides == problem.output_strides
            and self._are_readable(examples, problem.inputs)
        )

    def forward(self, arrays: Arrays, out: Array = None) -> Named:
        """The arrays, with the results and the statistics added. `out` may be the input itself."""
        if self._turned and out is None:
            return self._turned.forward(arrays)
        named = {**arrays}
        is_written = out is not None and self._can_write(out, arrays)
        for name, new in self._new_results:
            named[name] = out if is_written and name == "y" else new()
        if self._is_direct:
            (self._programs.get("FORWARD") or self._program(_FORWARD))(named)
        else:
            if self._has_elements:
                read = self._read(named, self.problem.inputs)
                self._program(_FORWARD)(read)
                self._write_back(arrays, read, self.problem.updated)
            if out is None:
                self._lay_out(named)
        if out is not None and not is_written:
            if self._has_elements:
                self.memory.assign(out, named["y"])
            named["y"] = out
        return named

    def backward(self, named: Named, needs_dx: bool, are_readable: bool = False) -> Named:
        """The trained arrays' gradients, some of which may be one array.

        `named` has what was kept, "statistics", "dy" and perhaps "dtotal". It is added to.
        """
        needs_dx = needs_dx or self._needs_dx
        turned = self._turned if needs_dx else None  # It puts dy in the place of dx.
        if turned and self.memory.is_readable(named["dy"], *turned.problem.results["y"].form):
            return turned.backward(named, needs_dx)
        found = {"dy": named["dy"], "dx": self._new_dx() if needs_dx else None}
        if not self._has_elements:
            found |= self._zeros()
        elif needs_dx or self._new_gradients:
            for name, new in self._new_gradients:
                found[name] = new()
            stage = _BACKWARD if needs_dx else Stage.PARAMETERS
            stage = Stage.BACKWARD_FROM_BOTH if "dtotal" in named else stage
            named.update(found)
            self._program(stage)(named if are_readable else self._read_for(stage, named))
        return {name: found[source] for name, source in self._gradient_sources}

    def reads_in_place(self, named: Arrays) -> bool:
        """Whether `backward` may be told `are_readable` for arrays laid out as these."""
        return self._are_readable(named, self.problem.arrays(Stage.BACKWARD_FROM_BOTH))

    def rebuild(self, kept: Arrays) -> Array:
        """The result again, bit for bit, from what was kept and the statistics."""
        if self._turned:
            return self._turned.rebuild(kept)
        named = {**kept, "y": self._new_results[0][1]()}
        self._run(Stage.REBUILD, named)
        return self._lay_out(named)["y"]

    def measure(self, arrays: Arrays, statistics: Array = None) -> Array:
        """The first half of `forward`: each group's mean and variance, zero where it is empty."""
        statistics = self._zeros_like(self.problem.statistics) if statistics is None else statistics
        self._run(Stage.MEASURE, {**arrays, "statistics": statistics})
        return statistics

    def join(self, parts: Array, ranks: int, running: Arrays) -> Array:
        """As `Join` says, with the arrays to update."""
        problem, key = self.problem, f"{ranks} ranks {len(running)}"
        assert isinstance(problem.reduction, Moments)
        operands = {name: problem.inputs[name] for name in running}
        if key not in self._programs:
            join = Join(
                ranks, problem.statistics.shape[0] // 2, problem.reduction.momentum, operands
            )
            self._programs[key] = self._back_end.bind(self._back_end.joining(join), self.memory)
        whole = self.memory.allocator((len(parts) // ranks,), (1,), "float64")()
        read = self._read(running, operands)
        self._programs[key](read | {"statistics": whole, "parts": parts})
        self._write_back(running, read, running)
        return whole

    def apply(self, arrays: Arrays, statistics: Array) -> Named:
        named = {**arrays, "y": self._new_results[0][1](), "statistics": statistics}
        self._run(Stage.APPLY, named)
        return self._lay_out(named)

    def backward_in_halves(
        self, named: Arrays, join: Callable[[Array], Array], needs_dx: bool
    ) -> Named:
        """As `backward`. `join` turns this part's slopes into those of the whole tensor."""
        found = {"dy": named["dy"], "dx": self._new_dx() if needs_dx or self._needs_dx else None}
        found |= self._zeros() | {"slopes": self._zeros_like(self.problem.statistics)}
        read = self._run(Stage.MEASURE_GRADIENT, {**named, **found})
        slopes = join(found["slopes"])
        if found["dx"] is not None:
            self._run(Stage.APPLY_GRADIENT, {**read, "slopes": slopes})
        return {name: found[source] for name, source in self._gradient_sources}

    def _program(self, stage: Stage) -> Program:
        # By name, which hashes faster than an Enum. A lock could be inherited held by a fork.
        if not (program := self._programs.get(stage._name_)):
            schedule = self._back_end.schedule(self.problem, stage)
            program = self._programs[stage.name] = self._back_end.bind(schedule, self.memory)
        return program

    def _run(self, stage: Stage, named: Named) -> Named:
        if self._has_elements:
            self._program(stage)(named := self._read_for(stage, named))
        return named

    def _allocators(self, operands: Mapping[str, Operand]) -> list[tuple[str, Callable[[], Array]]]:
        return [(name, self.memory.allocator(*each.form)) for name, each in operands.items()]

    def _zeros(self) -> Named:
        """Gradients for a part without elements. Kernels overwrite them, in their own strides."""
        return {
            f"d{name}": new() if each.role == ELEMENTS else self._zeros_like(each)
            for name, (_, new) in zip(self.problem.tape.computed, self._new_gradients, strict=True)
            for each in [self.problem.inputs[name]]
        }

    def _zeros_like(self, operand: Operand) -> Array:
        return self.memory.full(operand.shape, 0.0, operand.dtype)

    def _are_readable(self, arrays: Arrays, operands: Mapping[str, Operand]) -> bool:
        return all(
            self.memory.is_readable(arrays[name], *operand.form)
            for name, operand in operands.items()
            if name in arrays
        )

    def _can_write(self, out: Array, arrays: Arrays) -> bool:
        """Whether kernels can write there: it has their form, and shifts over no input."""
        memory, y = self.memory, self.problem.results["y"]
        if not self._has_elements or not memory.is_readable(out, *y.form):
            return False
        start, width = memory.address(out), ITEM_BYTES[y.dtype]
        end = start + self.problem.size * width
        for name, (role, shape, strides, dtype) in self.problem.inputs.items():
            array = arrays[name]
            if self._is_direct or memory.is_readable(array, shape, strides, dtype):  # else copied
                first, item = memory.address(array), ITEM_BYTES[dtype]
                is_same = role == ELEMENTS and (first, item) == (start, width)
                if not is_same and first < end and start < first + math.prod(shape) * item:
                    return False
        return True

    def _read_for(self, stage: Stage, named: Arrays) -> Named:
        return self._read(named, self.problem.arrays(stage))

    def _read(self, named: Arrays, operands: Mapping[str, Operand]) -> Named:
        conformed = {name: self._conform(named[name], *o.form) for name, o in operands.items()}
        return {**named, **conformed}

    def _write_back(self, arrays: Arrays, read: Arrays, updated: Collection[str]) -> None:
        for name in updated:
            if read[name] is not arrays[name]:
                self.memory.assign(arrays[name], read[name])

    def _lay_out(self, named: Named) -> Named:
        problem = self.problem
        for name, (_, shape, strides, dtype) in problem.results.items():
            if strides != problem.output_strides and name in named:
                named[name] = self._conform(named[name], shape, problem.output_strides, dtype)
        return named

    def _conform(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> Array:
        """The array itself if kernels can read it in this form, else a copy."""
        memory = self.memory
        if memory.is_readable(array, shape, strides, dtype):
            return array
        if tuple(array.shape) != shape:  # It can be resized between the two passes.
            raise RuntimeError(
                f"an array's shape changed from {shape} to {tuple(array.shape)} in place"
            )
        found = memory.strides(array)
        is_transposed = memory.is_readable(array, shape, found, dtype)
        if not is_transposed or not (
            transpose := self._transposition(shape, found, strides, dtype)
        ):
            return memory.copy(array, shape, strides, dtype)
        copy = memory.allocator(shape, strides, dtype)()
        transpose({"y": copy, "x": array})
        return copy

    def _transposition(self, *key: Any) -> Program | None:
        known = self._transpositions
        if (program := known.get(key, key)) is key:
            schedule = self._back_end.transposition(*key)
            program = schedule and self._back_end.bind(schedule, self.memory)
            if len(known) < _MOST_TRANSPOSITIONS:
                known[key] = program
        return program  # type: ignore[return-value]


def picker(names: Collection[str]) -> Callable[[Arrays], tuple[Array, ...]]:
    """Takes the arrays of these names, as a tuple even if there is one."""
    pick = operator.itemgetter(*names)
    return pick if len(names) > 1 else lambda arrays: (pick(arrays),)
