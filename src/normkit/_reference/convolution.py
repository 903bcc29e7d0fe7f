"""Computes a convolution as the sum that defines it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from normkit._reference.arrays import Floats, doubles

CONVOLUTION_TOLERANCE = 5e-6
"""The error of a layer that is computed by transforms may be this share of its largest value."""


def convolution(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    padding: Sequence[tuple[int, int]],
    dilation: int,
    stride: int = 1,
) -> Floats:
    """`padding` has the zeros in front of and behind each axis. There is no pullback."""
    padded, filters = np.pad(doubles(x), [(0, 0), (0, 0), *padding]), doubles(weight)
    lengths = filters.shape[2:]
    sizes = [n - dilation * (k - 1) for n, k in zip(padded.shape[2:], lengths, strict=True)]
    y = np.zeros((len(padded), *sizes, len(filters))) + doubles(bias)
    for tap in np.ndindex(lengths):
        spans = [slice(t * dilation, t * dilation + n) for t, n in zip(tap, sizes, strict=True)]
        window = slice(None), slice(None), *spans
        y += np.tensordot(padded[window], filters[:, :, *tap], (1, 1))
    return np.moveaxis(y[:, *[slice(None, None, stride)] * len(sizes)], -1, 1)
