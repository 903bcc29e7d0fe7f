"""What Dynamo saw at each node: fake tensors, symbols and constants. Reading adds no guard."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normkit._core import layout
from normkit._core.layout import Order, Shape
from normkit.torch._operators.arguments import DTYPES

Axes = tuple[int, ...]

VALUE = "example_value"
STRIDES = "normkit_strides"
"""In the `meta` of a node whose real tensor has other strides than its fake one."""
CALL = "normkit_call"
"""In the `meta` of a fused call. `calls.read` gives the whole of it."""
NAME = "normkit_name"
"""In the `meta` of a node that a pass has made, and whose target is in no table of operations.
Such a node changes nothing, and returns new memory unless it has the next mark too."""
MAY_BE_AN_INPUT = "normkit_may_be_an_input"

_FLOATS = frozenset(DTYPES.values())


def value(argument: object) -> Any:
    return argument.meta.get(VALUE) if isinstance(argument, Node) else argument


def is_plain(found: Any) -> bool:
    """Whether this value is the fake of a dense tensor, and of no subclass."""
    is_fake = type(found).__name__ == "FakeTensor"
    return is_fake and found.layout == torch.strided and not found.is_nested


def has_known_sizes(argument: object) -> bool:
    """Whether it is a plain tensor, none of whose sizes depends on data."""
    found = value(argument)
    return is_plain(found) and None not in hint((*found.shape, *found.stride()))


def is_float(argument: object) -> bool:
    """Whether it is a plain tensor in a dtype that kernels read."""
    return is_plain(found := value(argument)) and found.dtype in _FLOATS


def is_number(argument: object) -> bool:
    return type(value(argument)) in (int, float, torch.SymInt, torch.SymFloat)


def needs_gradient(argument: object) -> bool:
    """It may say so too early: a change in place also changes the fake of the node before."""
    found = value(argument)
    if isinstance(found, tuple | list):
        return any(map(needs_gradient, found))
    return isinstance(found, Tensor) and found.requires_grad


def hint(argument: object) -> Any:
    """A symbol's value in this call, or None if it depends on data. The rest stays as it is."""
    found = value(argument)
    if isinstance(found, tuple | list):
        return tuple(map(hint, found))
    if isinstance(found, dict):
        return {name: hint(each) for name, each in found.items()}
    return found.node.hint if isinstance(found, torch.SymInt | torch.SymFloat) else found


def dtype_of(node: Node) -> torch.dtype:
    dtype: torch.dtype = value(node).dtype
    return dtype


def shape_of(node: Node) -> Shape:
    """In this call. Dynamo compiles again before a size becomes 0 or 1, or stops being so."""
    shape: Shape = hint(value(node).shape)
    return shape


def numel_of(node: Node) -> int:
    return math.prod(shape_of(node))


def sizes_of(node: Node) -> tuple[object, ...]:
    """Integers and expressions, which are equal only if they will be in every call."""
    sizes = [size if isinstance(size, int) else size.node.expr for size in value(node).shape]
    return tuple(int(size) if getattr(size, "is_number", False) else size for size in sizes)


def strides_of(node: Node) -> Shape:
    strides: Shape = node.meta.get(STRIDES) or hint(value(node).stride())
    return strides


def order_of(node: Node) -> Order:
    """If it can, this order also gives the strides of the axes of size 1."""
    shape, strides = shape_of(node), strides_of(node)
    exact = tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))
    if layout.dense_strides(shape, exact) == strides:
        return exact
    return layout.memory_order(shape, strides)


def lies_in(node: Node, order: Order) -> bool:
    return layout.is_dense(shape_of(node), strides_of(node), order)


def varying_axes(shape: Shape, rank: int) -> Axes:
    """Those along which a tensor varies, once it is broadcast to this rank."""
    return tuple(axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1)
