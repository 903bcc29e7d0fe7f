"""Joins the schedules of many weight norms into one launch."""

import itertools
from collections.abc import Sequence
from typing import Any

from normkit._core.arrays import ArrayT
from normkit._core.gathered_call import arrays_of
from normkit._core.interfaces import Columns, GatheredProgram
from normkit._gpu.kernels import gathered, slices
from normkit._gpu.launch import Launch, Names, Schedule
from normkit._gpu.program import DeviceMemory, Program

_GATHERED_KERNELS = {
    slices.forward_on_chip: gathered.forward_gathered,
    slices.backward_on_chip: gathered.backward_gathered,
}


def bind_gathered(
    schedules: Sequence[Schedule], memory: DeviceMemory[ArrayT]
) -> GatheredProgram[ArrayT]:
    """Weights whose slices fit on chip are launched together. They must have the same dtypes."""
    joined = [index for index, schedule in enumerate(schedules) if _can_join(schedule)]
    joined.sort(key=lambda index: _tile(schedules[index]))
    apart = {
        index: Program(schedule, memory)
        for index, schedule in enumerate(schedules)
        if index not in joined
    }
    together = Program(join([schedules[index] for index in joined]), memory) if joined else None
    sources = {
        _numbered(name, place): (index, name)
        for place, index in enumerate(joined)
        for name in schedules[index].arrays
    }

    def each(columns: Columns[ArrayT]) -> None:
        if together is not None:
            together({key: columns[name][index] for key, (index, name) in sources.items()})
        for index, alone in apart.items():
            alone(arrays_of(columns, index))

    return each


def _tile(schedule: Schedule) -> Any:
    return schedule.launches[0].settings["T"]


def _can_join(schedule: Schedule) -> bool:
    return schedule.launches[0].kernel in _GATHERED_KERNELS and not _tile(schedule).long


def _numbered(name: str, place: int) -> str:
    return f"{name}{place}"


def join(schedules: Sequence[Schedule]) -> Schedule:
    """Of schedules that are sorted by tile."""
    launches = [schedule.launches[0] for schedule in schedules]
    runs = {tile: len(list(own)) for tile, own in itertools.groupby(map(_tile, schedules))}
    first_programs = tuple(itertools.accumulate((each.programs for each in launches), initial=0))
    settings = {
        **launches[0].settings,
        **{
            name: Names(_numbered(name, place) for place in range(len(schedules)))
            for name in schedules[0].arrays
        },
        "CHANNELS": tuple(launch.settings["channels"] for launch in launches),
        "POSITIONS": tuple(launch.settings["positions"] for launch in launches),
        "FIRST_PROGRAMS": first_programs,
        "BOUNDS": tuple(itertools.accumulate(runs.values(), initial=0)),
        "TILES": gathered.Tiles(tuple(runs)),
    }
    arrays = {
        _numbered(name, place): operand
        for place, schedule in enumerate(schedules)
        for name, operand in schedule.arrays.items()
    }
    kernel, warps = _GATHERED_KERNELS[launches[0].kernel], max(each.warps for each in launches)
    return Schedule([Launch(kernel, first_programs[-1], warps, settings)], arrays, {})
