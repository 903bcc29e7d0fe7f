"""Each rule gives the axis order of an operator's result, from its input's shape and strides."""

from collections.abc import Callable, Sequence

from normkit._core import layout
from normkit._core.layout import Order, Shape
from normkit._ops import LayerNorm
from normkit._ops.operator import Operator

Rule = Callable[[Operator | None, Shape, Sequence[int]], Order]


def contiguous(op: Operator | None, shape: Shape, strides: Sequence[int]) -> Order:
    return layout.contiguous_order(shape)


def as_input(op: Operator | None, shape: Shape, strides: Sequence[int]) -> Order:
    order = layout.memory_order(shape, strides)
    if len(shape) not in (4, 5) or order == layout.contiguous_order(shape):
        return order
    last = layout.channels_last_order(len(shape))
    if _strides_follow(shape, strides, last):
        return last
    # In front, a single sample's stride would make the result pass for channels-last.
    return (*order[1:], 0) if shape[0] == 1 else order


def either_format(op: Operator | None, shape: Shape, strides: Sequence[int]) -> Order:
    """Returns channels-last where PyTorch takes the input for that, and otherwise contiguous."""
    last = layout.channels_last_order(len(shape))
    is_last = _is_permuted_image(shape, strides) and _strides_follow(shape, strides, last)
    return last if is_last else layout.contiguous_order(shape)


def either_dense_format(op: Operator | None, shape: Shape, strides: Sequence[int]) -> Order:
    """Works as `either_format` does, but lets no axis of size one rule out channels-last."""
    last = layout.channels_last_order(len(shape))
    if _is_permuted_image(shape, strides) and layout.is_dense(shape, strides, last):
        return last
    return either_format(op, shape, strides)


def unless_on_an_axis(rule: Rule) -> Rule:
    """Wraps the rule to keep the input's layout under `channel_axis`, which PyTorch lacks."""

    def order(op: Operator | None, shape: Shape, strides: Sequence[int]) -> Order:
        has_axis = isinstance(op, LayerNorm) and op.channel_axis is not None
        return as_input(op, shape, strides) if has_axis else rule(op, shape, strides)

    return order


def _is_permuted_image(shape: Shape, strides: Sequence[int]) -> bool:
    is_image = len(shape) in (4, 5)
    return is_image and layout.memory_order(shape, strides) != layout.contiguous_order(shape)


def _strides_follow(shape: Shape, strides: Sequence[int], order: Order) -> bool:
    """Returns whether each axis steps over all faster ones. PyTorch asks that even at size one.

    A convolution takes its format from its input, so one different answer here would change the
    kernels of every later layer.
    """
    span = 1
    for axis in reversed(order):
        if strides[axis] < span:
            return False
        span = strides[axis] * shape[axis]
    return True
