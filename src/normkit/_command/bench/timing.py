"""Times one workload's contenders in interleaved rounds, on the CPU or on a GPU.

A call may take microseconds or seconds, so short calls are repeated within a sample and slow peers
get few samples. The plain copy is always among them: if its time is unsteady, so was the machine.
"""

import ctypes
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch

ResultT = TypeVar("ResultT")
Clock = Callable[[Callable[[], object], int], float]
"""A clock makes a call some number of times and returns the seconds per call."""

_SHORTEST_SAMPLE = 1e-3
# Clearing this much empties L2, and takes long enough for the host to queue a call behind it.
_L2_FLUSH_BYTES = 1 << 30
_MOST_GPU_CALLS = 3
# A shorter call depends on what ran before it: on the caches, and in a virtual machine on whether
# the host has taken free pages back.
_NEEDS_NO_WARM_UP = 0.5
_MOST_ROUNDS = 25
_FEWEST_SAMPLES = 3
# The copy is unsteady when its quartiles are this far apart.
_UNSTEADY_RATIO = 1.5
_ATTEMPTS = 3
# These are options of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def cpu_clock(call: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def cuda_clock(call: Callable[[], object], count: int) -> float:
    """Measures the device's time between two events, with a cold L2 cache."""
    flushed = torch.empty(_L2_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    count = min(count, _MOST_GPU_CALLS)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        flushed.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(float(start.elapsed_time(end)) for start, end in events) / 1e3


def reuse_memory() -> None:
    """Makes glibc keep freed memory, so that no contender pays for fresh pages."""
    libc = ctypes.CDLL("libc.so.6")
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)


def in_new_process(function: Callable[..., ResultT], *arguments: object) -> ResultT:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _samples(
    calls: Mapping[str, Callable[[], object]], clock: Clock, budget: float
) -> dict[str, list[float]]:
    """Runs rounds until each contender has used its budget of seconds."""
    latest = {name: clock(call, 1) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    spent = dict.fromkeys(calls, 0.0)
    for _ in range(_MOST_ROUNDS):
        for name, call in calls.items():
            # One sample is enough to place a peer that takes ten times the budget.
            enough = 1 if name != "copy" and latest[name] > 10 * budget else _FEWEST_SAMPLES
            if spent[name] >= budget and len(samples[name]) >= enough:
                continue
            start = time.perf_counter()
            if latest[name] < _NEEDS_NO_WARM_UP:
                latest[name] = clock(call, 1)
            latest[name] = clock(call, int(_SHORTEST_SAMPLE / latest[name]) + 1)
            samples[name].append(latest[name])
            spent[name] += time.perf_counter() - start
    return samples


def medians(
    calls: Mapping[str, Callable[[], object]], clock: Clock, budget: float
) -> tuple[dict[str, float], bool]:
    """Returns each call's median seconds, and whether the time of "copy" was steady."""
    for _ in range(_ATTEMPTS):
        samples = _samples(calls, clock, budget)
        low, _middle, high = statistics.quantiles(samples["copy"], method="inclusive")
        if steady := high <= _UNSTEADY_RATIO * low:
            break
    return {name: statistics.median(times) for name, times in samples.items()}, steady
