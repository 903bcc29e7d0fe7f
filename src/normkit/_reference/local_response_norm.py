"""Computes local response norm."""

import numpy as np
from numpy.typing import ArrayLike

from normkit._reference.arrays import Floats, Pullback, doubles


def _window_sums(values: Floats, axis: int, before: int, after: int) -> Floats:
    channels = np.moveaxis(values, axis, 0)
    sums = np.empty_like(channels)
    for c in range(len(channels)):
        sums[c] = channels[max(c - before, 0) : c + after + 1].sum(0)
    return np.moveaxis(sums, 0, axis)


def local_response_norm(
    x: ArrayLike,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    channel_axis: int = 1,
    convention: str = "torch",
) -> tuple[Floats, Pullback]:
    x = doubles(x)
    before = size // 2 if convention == "torch" else (size - 1) // 2
    after = size - 1 - before
    scale = alpha if convention == "alexnet" else alpha / size
    base = k + scale * _window_sums(x**2, channel_axis, before, after)
    damping = base**-beta

    def pullback(dy: ArrayLike) -> tuple[Floats]:
        direct = doubles(dy) * damping
        cross = _window_sums(direct * x / base, channel_axis, after, before)
        return (direct - 2 * scale * beta * x * cross,)

    return x * damping, pullback
