"""Local response norm."""

from typing import Any

import numpy as np


def _window_sums(values: Any, axis: int, before: int, after: int) -> Any:
    channels = np.moveaxis(values, axis, 0)
    sums = np.empty_like(channels)
    for c in range(len(channels)):
        sums[c] = channels[max(c - before, 0) : c + after + 1].sum(0)
    return np.moveaxis(sums, 0, axis)


def local_response_norm(
    x: Any,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    channel_axis: int = 1,
    convention: str = "torch",
) -> tuple[Any, Any]:
    x = np.asarray(x, np.float64)
    before = size // 2 if convention == "torch" else (size - 1) // 2
    after = size - 1 - before
    a = alpha if convention == "alexnet" else alpha / size
    base = k + a * _window_sums(x**2, channel_axis, before, after)
    damping = base**-beta

    def pullback(dy: Any) -> tuple[Any, ...]:
        direct = np.asarray(dy, np.float64) * damping
        cross = _window_sums(direct * x / base, channel_axis, after, before)
        return (direct - 2 * a * beta * x * cross,)

    return x * damping, pullback
