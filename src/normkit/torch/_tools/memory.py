"""Measures what a call allocates, from PyTorch's own records, and what the process then holds."""

import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import autograd, profiler

from normkit.torch._kernels.recompute import buffers, heap

_SECONDS_PER_SAMPLE = 1e-3


def _silence_kineto() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Kineto would log every start and stop.


def quiet_profile(profile_memory: bool = False) -> profiler.profile:
    _silence_kineto()
    return profiler.profile(
        activities=[profiler.ProfilerActivity.CPU], acc_events=True, profile_memory=profile_memory
    )


def events_of(call: Callable[[], object]) -> list[Any]:
    """Returns a call's raw events with their shapes. A long call's would be slow to parse."""
    _silence_kineto()
    with autograd.profiler.profile(use_kineto=True, record_shapes=True) as record:
        call()
    return record.kineto_results.events()


class Allocated(NamedTuple):
    """The bytes of a call's tensors that are alive when it returns, and the most at any time."""

    kept: int
    peak: int


def allocated(call: Callable[[], object], device: str) -> Allocated:
    pool = buffers.pool()
    lent_before = pool.most_lent = pool.lent
    with quiet_profile(profile_memory=True) as record:
        result = call()
    lent, most_lent = pool.lent - lent_before, pool.most_lent - lent_before
    del result
    events = record.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in events
        if event.name() == "[memory]" and event.device_type().name.lower() == device
    )
    totals = [0, *itertools.accumulate(size for _, size in changes)]
    return Allocated(kept=totals[-1] + lent, peak=max(totals) + most_lent)


def process_peak(call: Callable[[], object]) -> int:
    """Returns the most bytes that the process holds during the call, above what it held before.

    A thread samples them, since resetting the system's record would falsify `ru_maxrss`.
    """
    heap.start_afresh()
    before, is_done = heap.resident(), threading.Event()

    def watch() -> int:
        most = before
        while not is_done.wait(_SECONDS_PER_SAMPLE):
            most = max(most, heap.resident())
        return most

    with ThreadPoolExecutor(1) as thread:
        watched = thread.submit(watch)
        try:
            call()
        finally:
            is_done.set()
    return watched.result() - before


def can_watch_process(device: str) -> bool:
    return device == "cpu" and heap.IS_OBSERVABLE
