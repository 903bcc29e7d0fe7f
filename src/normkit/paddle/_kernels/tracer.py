"""Keeps the tracers of `to_static` out of normkit's code, and out of the compiler's."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import paddle
from paddle.jit.sot.utils.exceptions import SotExtraInfo

_Function = TypeVar("_Function", bound=Callable[..., Any])
_core = vars(paddle.base.core)

set_frame_hook: Callable[[object], object] = _core["set_eval_frame"]
"""This sets what translates each frame that the thread enters, and returns the last hook."""


def skip_own_frames(traced: Callable[..., Any]) -> None:
    """Makes the tracer skip normkit's frames, but not `traced`, which calls the user's layers."""
    _core["eval_frame_skip_file_prefix"]((f"{Path(__file__).parents[2]}{os.sep}",))
    _core["eval_frame_no_skip_codes"]((traced.__code__,))


def opaque(function: _Function) -> _Function:
    """Makes the tracers call the function with the graph's values, as they call Paddle's own."""
    paddle.jit.marker.unified(function)
    return function


def retry_eagerly(error: Exception) -> None:
    """Makes the error break the graph, where it may. The eager call then works, or raises."""
    SotExtraInfo(need_breakgraph=True).attach(error)
