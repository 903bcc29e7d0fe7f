"""The axis order of each operator's result, given its input's shape and strides."""

from collections.abc import Sequence
from typing import Any

from normkit._core import layout
from normkit._core.layout import Order, Shape


def contiguous(op: Any, shape: Shape, strides: Sequence[int]) -> Order:
    return layout.contiguous_order(shape)


def as_input(op: Any, shape: Shape, strides: Sequence[int]) -> Order:
    order = layout.memory_order(shape, strides)
    if len(shape) not in (4, 5) or order == layout.contiguous_order(shape):
        return order
    if _rises(shape, strides, _channels_last(shape)):
        return _channels_last(shape)
    # In front, a single sample's stride would make the result pass for channels-last.
    return (*order[1:], 0) if shape[0] == 1 else order


def either_format(op: Any, shape: Shape, strides: Sequence[int]) -> Order:
    """Channels-last where PyTorch takes the input for that."""
    is_last = _is_permuted_image(shape, strides) and _rises(shape, strides, _channels_last(shape))
    return _channels_last(shape) if is_last else layout.contiguous_order(shape)


def either_dense_format(op: Any, shape: Shape, strides: Sequence[int]) -> Order:
    """Also where only the strides of axes of one say otherwise."""
    if _is_permuted_image(shape, strides) and layout.is_dense(
        shape, strides, _channels_last(shape)
    ):
        return _channels_last(shape)
    return either_format(op, shape, strides)


def unless_on_an_axis(rule: Any) -> Any:
    """With `channel_axis`, which PyTorch lacks, the result keeps the input's layout."""
    return lambda op, *form: (rule if op.channel_axis is None else as_input)(op, *form)


def _channels_last(shape: Shape) -> Order:
    return (0, *range(2, len(shape)), 1)


def _is_permuted_image(shape: Shape, strides: Sequence[int]) -> bool:
    is_image = len(shape) in (4, 5)
    return is_image and layout.memory_order(shape, strides) != layout.contiguous_order(shape)


def _rises(shape: Shape, strides: Sequence[int], order: Order) -> bool:
    """Whether each axis steps over all the faster ones, which PyTorch asks even of an axis of one.

    A convolution takes its format from its input, so one different answer here would change the
    kernels of every later layer.
    """
    span = 1
    for axis in reversed(order):
        if strides[axis] < span:
            return False
        span = strides[axis] * shape[axis]
    return True
