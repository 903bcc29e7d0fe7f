"""The wall clock, with a GPU's queue included."""

import functools
import time
from collections.abc import Callable

import torch

from normkit._explain import timing
from normkit._explain.timing import medians, verdict

__all__ = ["interleaved", "medians", "seconds_of", "verdict"]


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


interleaved = functools.partial(timing.interleaved, seconds_of)
