"""NORMKIT_BACKEND, read once at import, and whether Triton's kernels can run on a GPU."""

import functools
import importlib
import importlib.util
import os
import re
import warnings
from typing import Any

_CHOICES = ("framework", "triton")
_OLDEST_TRITON, _OLDEST_NVIDIA = (3, 6), 80
NOT_INSTALLED = "Triton is not installed"

BACKEND = os.environ.get("NORMKIT_BACKEND") or None
if BACKEND not in (None, *_CHOICES):
    raise ValueError(f"NORMKIT_BACKEND is {BACKEND!r}, expected one of {_CHOICES} or nothing")
INTERPRETED = BACKEND == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
"""Whether CPU tensors take the GPU kernels, under Triton's interpreter."""


@functools.cache
def gpu_obstacle(memory: Any) -> str | None:
    """Why the kernels cannot run on this memory's GPU, if they cannot. It warns once."""
    if not importlib.util.find_spec("triton"):
        return NOT_INSTALLED
    try:
        with memory.on_device():
            obstacle = _try_triton(memory)
    except Exception as error:  # Triton has no one class for a missing compiler, header or driver.
        obstacle = f"Triton cannot build a kernel ({' '.join(str(error).split())[:300]})"
    if obstacle:
        message = f"normkit takes the framework's own operators on GPU {memory.index}: {obstacle}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return obstacle


def _try_triton(memory: Any) -> str | None:
    import triton

    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
        return f"Triton is {triton.__version__}, expected 3.6 or later"
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, and normkit interprets only on CPU tensors"
    target = triton.runtime.driver.active.get_current_target()
    if target.backend == "cuda" and target.arch < _OLDEST_NVIDIA:
        return f"its compute capability is {target.arch / 10}, expected 8.0 or more"
    importlib.import_module("normkit._gpu").rehearse(memory)
    return None
