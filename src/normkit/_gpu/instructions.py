"""Counts the machine instructions of a forward pass on NVIDIA's cards, without running it.

A thread is taken to go the shortest way that loads and stores its tiles. So the count leaves out
the branches for extreme values, ragged rows and merges.
"""

import itertools
import math
import re
from collections import deque
from collections.abc import Sequence

from normkit import _gpu
from normkit._core.problem import Problem, Stage
from normkit._gpu import program
from normkit._gpu.launch import Launch

_LANES, _INSTRUCTION_BYTES = 32, 16
# A kernel that has any of these arguments loops over as many tiles as their product.
_TRIPS = "steps", "depth", "run"


def per_element(problem: Problem) -> float | None:
    """Returns the instructions for each element, over all the launches that read x.

    The result is None if one of them loads no vectors, or reads its input more than once.
    """
    schedule = _gpu.schedule(problem, Stage.FORWARD)
    pointers = program.pointers_to(schedule, [0] * (len(schedule.arrays) + len(schedule.tables)))
    total = 0
    for launch in schedule.launches:
        if "x" in launch.names:
            sass = program.loaded(launch, pointers).asm["sass"]
            if (count := of_launch(launch, sass)) is None:
                return None
            total += count
    return total / problem.size


def of_launch(launch: Launch, sass: str) -> int | None:
    """Returns the instructions of all a launch's threads, idle lanes included."""
    names, settings, mode = launch.names, launch.settings, launch.settings.get("MODE")
    if getattr(mode, "many", False) or not getattr(mode, "on_chip", True):
        return None
    trips = math.prod(settings[name] for name in _TRIPS if name in names)
    neighbours = settings["before"] + settings["after"] if "before" in names else 0
    own = of_thread(sass, trips, neighbours)
    return None if own is None else own * launch.programs * launch.warps * _LANES


def of_thread(sass: str, trips: int, neighbours: int = 0) -> int | None:
    """Returns the instructions of one thread, given its `sass` in Triton's format.

    The first loop that loads vectors takes all tiles but one. The first loop that reads shared
    memory runs once for each of the `neighbours` in a window.
    """
    code: list[str] = []
    labels = {}
    for line in sass.splitlines():
        if line.startswith("LBB"):
            labels[line.rstrip(":")] = len(code)
        elif "\t" in line:
            code.append(line.split("\t", 1)[1].strip(" ;"))
    successors = [_successors(index, text, labels) for index, text in enumerate(code)]

    def find(pattern: str) -> list[int]:
        return [index for index, text in enumerate(code) if re.search(pattern, text)]

    def steps(start: int, goals: Sequence[int]) -> int | None:
        return _distance(successors, start, goals)

    def first_loop(through: Sequence[int]) -> int:
        return next(filter(None, (steps(index, [index]) for index in through)), 0)

    loads, stores = find(r"\bLDG\S*\.128"), find(r"\bSTG\S*\.128")
    if not loads:
        return None
    stops = [0, loads[0], *stores[:1]]
    legs = [steps(start, [goal]) for start, goal in itertools.pairwise(stops)]
    legs.append(steps(stops[-1], find(r"^EXIT")))
    later_tiles = (trips - 1) * first_loop(loads) if trips > 1 else 0
    window = neighbours * first_loop(find(r"\bLDS\b")) if neighbours else 0
    return 1 + sum(leg or 0 for leg in legs) + later_tiles + window


def _successors(index: int, text: str, labels: dict[str, int]) -> list[int]:
    found = [] if re.match(r"EXIT$|RET|BPT|BRA (LBB|0x)\w+$", text) else [index + 1]
    if re.search(r"\bBRA\b", text):
        target = text.split()[-1]
        found.append(labels[target] if target in labels else int(target, 16) // _INSTRUCTION_BYTES)
    return found


def _distance(successors: Sequence[Sequence[int]], start: int, goals: Sequence[int]) -> int | None:
    """Returns the fewest instructions from `start` to one of the goals, which is at least one."""
    seen, queue = set(), deque([(start, 0)])
    while queue:
        index, distance = queue.popleft()
        for following in successors[index]:
            if following in goals:
                return distance + 1
            if following not in seen and following < len(successors):
                seen.add(following)
                queue.append((following, distance + 1))
    return None
