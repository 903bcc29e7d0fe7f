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
    """`padding` has the zeros in front of and behind each axis. There is no pullback.

    Filters of one channel, beside an input of more, are depthwise.
    """
    padded, filters = np.pad(doubles(x), [(0, 0), (0, 0), *padding]), doubles(weight)
    if filters.shape[1] < padded.shape[1]:
        filters = np.einsum("kc,k...->kc...", np.eye(len(filters)), filters[:, 0])
    lengths = filters.shape[2:]
    sizes = [n - dilation * (k - 1) for n, k in zip(padded.shape[2:], lengths, strict=True)]
    y = np.zeros((len(padded), *sizes, len(filters))) + doubles(bias)
    for tap in np.ndindex(lengths):
        spans = [slice(t * dilation, t * dilation + n) for t, n in zip(tap, sizes, strict=True)]
        window = slice(None), slice(None), *spans
        y += np.tensordot(padded[window], filters[:, :, *tap], (1, 1))
    return np.moveaxis(y[:, *[slice(None, None, stride)] * len(sizes)], -1, 1)


def transposed_convolution(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    padding: Sequence[tuple[int, int]],
    stride: int,
) -> Floats:
    """Each input adds a filter to the result, from which `padding` is then cut."""
    inputs, filters = doubles(x), doubles(weight)
    reaches, lengths = [(n - 1) * stride + 1 for n in inputs.shape[2:]], filters.shape[2:]
    sizes = [reach + k - 1 for reach, k in zip(reaches, lengths, strict=True)]
    y = np.zeros((len(inputs), *sizes, filters.shape[1])) + doubles(bias)
    for tap in np.ndindex(lengths):
        spans = [slice(t, t + reach, stride) for t, reach in zip(tap, reaches, strict=True)]
        y[:, *spans] += np.tensordot(inputs, filters[:, :, *tap], (1, 0))
    kept = [slice(front, n - back) for n, (front, back) in zip(sizes, padding, strict=True)]
    return np.moveaxis(y[:, *kept], -1, 1)
