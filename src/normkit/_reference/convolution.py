"""Computes a convolution and its gradients as the sums that define them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from normkit._reference.arrays import Floats, Pullback, doubles

CONVOLUTION_TOLERANCE = 5e-6
"""The error of a layer that is computed by transforms may be this share of its largest value."""


def convolution(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    padding: Sequence[tuple[int, int]],
    dilation: int,
    stride: int = 1,
) -> tuple[Floats, Pullback]:
    """`padding` has the zeros in front of and behind each axis.

    Filters of one channel, beside an input of more, are depthwise.
    """
    padded, filters = _padded(x, padding), doubles(weight)
    if is_depthwise := filters.shape[1] < padded.shape[1]:
        filters = np.einsum("kc,k...->kc...", np.eye(len(filters)), filters[:, 0])
    y = _gather(padded, filters, dilation, stride)

    def pullback(dy: ArrayLike) -> tuple[Floats, ...]:
        dx = _cropped(_scatter(doubles(dy), filters, padded.shape[2:], dilation, stride), padding)
        dweight = _correlate(doubles(dy), padded, filters.shape[2:], dilation, stride)
        if is_depthwise:
            dweight = np.einsum("kk...->k...", dweight)[:, None]
        return dx, dweight, _sum_by_channel(dy)

    return _with_bias(y, bias), pullback


def transposed_convolution(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    padding: Sequence[tuple[int, int]],
    stride: int,
) -> tuple[Floats, Pullback]:
    """Each input adds a filter to the result, from which `padding` is then cut."""
    inputs, filters = doubles(x), doubles(weight)
    lengths = filters.shape[2:]
    sizes = [(n - 1) * stride + k for n, k in zip(inputs.shape[2:], lengths, strict=True)]
    y = _cropped(_scatter(inputs, filters, sizes, 1, stride), padding)

    def pullback(dy: ArrayLike) -> tuple[Floats, ...]:
        padded = _padded(dy, padding)
        dweight = _correlate(inputs, padded, lengths, 1, stride)
        return _gather(padded, filters, 1, stride), dweight, _sum_by_channel(dy)

    return _with_bias(y, bias), pullback


def _window(tap: Sequence[int], sizes: Sequence[int], dilation: int, stride: int) -> list[slice]:
    """Selects the inputs that one place of the filter meets, for results of these sizes."""
    axes = zip(tap, sizes, strict=True)
    spans = [slice(t * dilation, t * dilation + n * stride, stride) for t, n in axes]
    return [slice(None), slice(None), *spans]


def _gather(x: Floats, filters: Floats, dilation: int, stride: int) -> Floats:
    """Each result is the sum of a window's inputs, weighted by a filter."""
    axes = zip(x.shape[2:], filters.shape[2:], strict=True)
    sizes = [(n - dilation * (k - 1) - 1) // stride + 1 for n, k in axes]
    y = np.zeros((len(x), *sizes, len(filters)))
    for tap in np.ndindex(filters.shape[2:]):
        y += np.tensordot(x[*_window(tap, sizes, dilation, stride)], filters[:, :, *tap], (1, 1))
    return np.moveaxis(y, -1, 1)


def _scatter(
    y: Floats, filters: Floats, sizes: Sequence[int], dilation: int, stride: int
) -> Floats:
    """Each value adds its multiple of a filter to its window. This transposes `_gather`."""
    x = np.moveaxis(np.zeros((len(y), *sizes, filters.shape[1])), -1, 1)
    for tap in np.ndindex(filters.shape[2:]):
        terms = np.tensordot(y, filters[:, :, *tap], (1, 0))
        x[*_window(tap, y.shape[2:], dilation, stride)] += np.moveaxis(terms, -1, 1)
    return x


def _correlate(y: Floats, x: Floats, lengths: Sequence[int], dilation: int, stride: int) -> Floats:
    """Sums each value of y times its window of x, over the samples and the positions."""
    filters, axes = np.zeros((y.shape[1], x.shape[1], *lengths)), [0, *range(2, y.ndim)]
    for tap in np.ndindex(*lengths):
        window = x[*_window(tap, y.shape[2:], dilation, stride)]
        filters[:, :, *tap] = np.tensordot(y, window, (axes, axes))
    return filters


def _padded(x: ArrayLike, padding: Sequence[tuple[int, int]]) -> Floats:
    return np.pad(doubles(x), [(0, 0), (0, 0), *padding])


def _cropped(x: Floats, padding: Sequence[tuple[int, int]]) -> Floats:
    axes = zip(x.shape[2:], padding, strict=True)
    return x[:, :, *(slice(front, n - back) for n, (front, back) in axes)]


def _with_bias(y: Floats, bias: ArrayLike | None) -> Floats:
    return y + doubles(bias).reshape(-1, *[1] * (y.ndim - 2))


def _sum_by_channel(dy: ArrayLike) -> Floats:
    return doubles(dy).sum((0, *range(2, np.ndim(dy))))
