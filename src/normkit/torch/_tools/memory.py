"""What a call allocates, from PyTorch's own records."""

import itertools
import os
from collections.abc import Callable
from typing import Any

from torch import profiler


def quiet_profile(**options: Any) -> profiler.profile:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs every start and stop.
    return profiler.profile(activities=[profiler.ProfilerActivity.CPU], acc_events=True, **options)


def allocated(call: Callable[[], Any], device: str) -> tuple[int, int]:
    """The bytes of tensors that are alive when it returns, and the most at any time before."""
    with quiet_profile(profile_memory=True) as record:
        result = call()
    del result
    events = record.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in events
        if event.name() == "[memory]" and event.device_type().name.lower() == device
    )
    totals = [0, *itertools.accumulate(size for _, size in changes)]
    return totals[-1], max(totals)
