"""Computes strides, axis orders and collapsed shapes.

Strides count elements, and an order starts at the slowest axis.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Order = tuple[int, ...]


class CollapsedShape(NamedTuple):
    """A dense tensor of any rank, seen as four axes in memory order.

    A planar tensor's positions lie in `inner`, and a channels-last one's in `outer`.
    """

    batch: int
    outer: int
    channels: int
    inner: int


def collapse_around(shape: Shape, order: Order, axis: int | None) -> CollapsedShape:
    """Collapses a shape with `axis` as the channels and a batch of one.

    An axis of None makes the whole tensor one channel.
    """
    if axis is None or shape[axis] == 1:
        return CollapsedShape(1, 1, 1, math.prod(shape))
    sizes, place = [shape[a] for a in order], order.index(axis)
    return CollapsedShape(1, math.prod(sizes[:place]), shape[axis], math.prod(sizes[place + 1 :]))


def contiguous_order(shape: Shape) -> Order:
    return tuple(range(len(shape)))


def channels_last_order(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def memory_order(shape: Shape, strides: Sequence[int]) -> Order:
    """Sorts the axes by falling stride. An axis of size 1 or stride 0 keeps its place."""
    moving = [a for a in range(len(shape)) if shape[a] != 1 and strides[a] != 0]
    ranked: list[int] = []
    for a in moving:  # PyTorch 2.11's compiler cannot trace `sorted` on symbolic strides.
        ranked.insert(len([b for b in ranked if abs(strides[b]) >= abs(strides[a])]), a)
    return tuple(ranked.pop(0) if a in moving else a for a in range(len(shape)))


def dense_strides(shape: Shape, order: Order) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis] if shape[axis] != 0 else step
    return tuple(strides)


def same_layout(shape: Shape, first: Sequence[int], second: Sequence[int]) -> bool:
    for axis, size in enumerate(shape):  # noqa: SIM110 (`all` takes three times as long)
        if first[axis] != second[axis] and size != 1:
            return False
    return True


def is_dense(shape: Shape, strides: Sequence[int], order: Order) -> bool:
    return same_layout(shape, strides, dense_strides(shape, order))


class Matrices(NamedTuple):
    batch: int
    rows: int
    columns: int


def transposition(shape: Shape, source: Order, target: Order) -> Matrices | None:
    """Returns the matrices whose transposition turns the source order into the target.

    The result is None unless the target swaps two runs of axes that end the source order.
    """
    old, new = ([axis for axis in order if shape[axis] != 1] for order in (source, target))
    if old == new:
        return None
    first = next(i for i, axis in enumerate(old) if axis != new[i])
    cut = old.index(new[first])
    if new[first:] != old[cut:] + old[first:cut]:
        return None
    batch, rows, columns = (
        math.prod(shape[axis] for axis in axes) for axes in (old[:first], old[first:cut], old[cut:])
    )
    return Matrices(batch, rows, columns)
