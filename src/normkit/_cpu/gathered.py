"""Several independent runs in one native call, for which the threads are called once."""

import struct
from collections.abc import Sequence
from typing import Generic

import numpy as np

from normkit import _threads
from normkit._core.arrays import ArrayT
from normkit._core.gathered_call import arrays_of
from normkit._core.interfaces import Columns, GatheredProgram, Memory
from normkit._cpu import compiler, layout, pool, program
from normkit._cpu.control import driver
from normkit._cpu.control.gathering import Member
from normkit._cpu.run import Launch, Run, Schedule
from normkit._cpu.target import CACHE_LINE

_WORD_BYTES = 8
_WORDS_PER_LINE = CACHE_LINE // _WORD_BYTES


def bind_gathered(schedules: Sequence[Schedule], memory: Memory[ArrayT]) -> GatheredProgram[ArrayT]:
    joined = [index for index, schedule in enumerate(schedules) if _is_one_launch(schedule)]
    apart = {
        index: program.bind(schedule, memory)
        for index, schedule in enumerate(schedules)
        if index not in joined
    }
    together = Gathered([schedules[index][0] for index in joined], memory) if joined else None

    def each(columns: Columns[ArrayT]) -> None:
        if together is not None:
            together({name: [arrays[i] for i in joined] for name, arrays in columns.items()})
        for index, alone in apart.items():
            alone(arrays_of(columns, index))

    return together if together is not None and not apart else each


def _is_one_launch(schedule: Schedule) -> bool:
    """A fused task reduces and applies by itself, so no thread reads another's tables."""
    run, *others = schedule
    return not others and len(run.launches) == 1 and bool(run.settings.get("fused"))


class Gathered(Generic[ArrayT]):
    """Its arguments are a header, and then each run's `Member` and own arguments."""

    def __init__(self, runs: Sequence[Run], memory: Memory[ArrayT]) -> None:
        self.runs, self._memory = runs, memory
        self._names = list(runs[0].arrays)
        self._huge_outputs: list[tuple[int, int]] = []
        # Where each address goes, for each name and each run.
        places = np.empty((len(self._names), len(runs)), np.intp)
        words, private_bytes = [0] * layout.HEADER_WORDS, 0
        for index, run in enumerate(runs):
            variant = layout.variant_of(run)
            for name_index, length in program.huge_outputs(run, self._names):
                self._huge_outputs.append((name_index * len(runs) + index, length))
            workspace = _all_private(program.lay_out_tables(run))
            _driver, entry, *sweeps = compiler.addresses(variant)
            fixed = np.frombuffer(
                program.fixed_arguments(run, sweeps, workspace), np.int64
            ).tolist()
            first_array = len(words) + len(Member._fields) + 1 + len(fixed)
            places[:, index] = [first_array + variant.array_order.index(n) for n in self._names]
            own = [0, *fixed, *[0] * len(variant.array_order)]
            own += [0] * (-len(own) % _WORDS_PER_LINE)
            words += *Member(entry, *run.launches[0], len(own)), *own
            private_bytes = max(private_bytes, len(own) * _WORD_BYTES + workspace.private_bytes)
        words[layout.PRIVATE_BYTES] = private_bytes
        self._words, self._places = np.array(words, np.int64), places.ravel()
        self._pack_addresses = struct.Struct(f"{places.size}Q").pack

        openmp = pool.openmp(memory.openmp_libraries)
        self._most_threads = program.useful_threads(sum(run.size for run in runs), openmp)
        malloc, free = program.allocation_functions()
        plan = driver.Plan(
            argument_bytes=self._words.nbytes,
            shared_bytes=0,
            launches=1,
            most_shares=self._most_threads,
            entry=compiler.address_of(compiler.GATHERING),
            malloc=malloc,
            free=free,
        )
        self._plan = plan.pack(openmp, [Launch(steps=0, tasks=len(runs))])
        self._run = program.Driver(compiler.address_of(compiler.DRIVER))

    def __call__(self, columns: Columns[ArrayT]) -> None:
        addresses: list[int] = []
        for name in self._names:
            addresses += map(self._memory.address, columns[name])
        for index, length in self._huge_outputs:
            program.advise_huge_pages(addresses[index], length)
        words = self._words.copy()
        words[self._places] = np.frombuffer(self._pack_addresses(*addresses), np.int64)
        is_alone = self._most_threads == 1 or _threads.forked
        words[layout.WORKSPACE] = 1 if is_alone else self._memory.threads()
        if self.launch(words.tobytes()) != driver.DONE:
            # Values beyond float32's range, or no memory. A run's own program deals with both.
            for index, run in enumerate(self.runs):
                program.Program(run, self._memory)(arrays_of(columns, index))

    def launch(self, arguments: bytes) -> int:
        return self._run(arguments, self._plan)


def _all_private(workspace: program.Workspace) -> program.Workspace:
    """The thread's arguments point to its own memory, so no table has a stride."""
    words = workspace.words.copy()
    words[1::2] = [0] * (len(words) // 2)
    return program.Workspace(words, 0, workspace.shared_bytes + workspace.private_bytes)
