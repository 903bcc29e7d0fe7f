"""Times a call to the end of its work, which on a GPU comes after it has returned."""

import time
from collections.abc import Callable

import paddle


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if paddle.device.get_device() != "cpu":
        paddle.device.synchronize()
    return time.perf_counter() - start
