"""Reads the fake tensors, symbols and constants that Dynamo saw at each node, and adds no guard."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from normkit._core import layout
from normkit._core.layout import Order, Shape
from normkit.torch._operators.arguments import DTYPES

Axes = tuple[int, ...]

# These are keys of a node's `meta`.
VALUE = "example_value"
STRIDES = "normkit_strides"
"""This holds the strides of a real tensor, where its fake one has others."""
CALL = "normkit_call"
"""This marks a fused call, which `calls.read` returns."""
NAME = "normkit_name"
"""This names a node that a pass has made. Such a node changes nothing, and returns new memory."""
UPDATED = "normkit_updated"
"""This lists the running statistics that a node with a `NAME` changes after all."""
MAY_BE_AN_INPUT = "normkit_may_be_an_input"
"""This marks a node with a `NAME` that may return one of its inputs after all."""
STATE = "normkit_state"
"""This marks an input that is a parameter, a buffer or a constant of an exported program."""

_FLOATS = frozenset(DTYPES.values())


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its values, and without symbols."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


def fake_beside(fake: Any, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """Returns a new fake tensor, with the mode and the device of another."""
    with fake.fake_mode:
        return TensorSpec(shape, strides, dtype, fake.device).empty()


def tensors_in(tree: object) -> list[Tensor]:
    """Returns the tensors within any nesting of tuples, lists and dictionaries."""
    if isinstance(tree, dict):
        return tensors_in(list(tree.values()))
    if isinstance(tree, tuple | list):
        return [tensor for each in tree for tensor in tensors_in(each)]
    return [tree] if isinstance(tree, Tensor) else []


def value(argument: object) -> Any:
    """Returns what Dynamo saw at a node, and any other argument as it is."""
    return argument.meta.get(VALUE) if isinstance(argument, Node) else argument


def is_plain(found: Any) -> bool:
    """Returns whether this value is the fake of a dense tensor, and of no subclass."""
    is_fake = type(found).__name__ == "FakeTensor"
    return is_fake and found.layout == torch.strided and not found.is_nested


def has_known_sizes(argument: object) -> bool:
    """Returns whether the argument is a plain tensor, none of whose sizes depends on data."""
    found = value(argument)
    return is_plain(found) and None not in hint((*found.shape, *found.stride()))


def is_float(argument: object) -> bool:
    """Returns whether the argument is a plain tensor in a dtype that kernels read."""
    return is_plain(found := value(argument)) and found.dtype in _FLOATS


def is_number(argument: object) -> bool:
    return type(value(argument)) in (int, float, torch.SymInt, torch.SymFloat)


def needs_gradient(argument: object) -> bool:
    """Returns whether the value needs a gradient, or will after a later change in place."""
    found = value(argument)
    if isinstance(found, tuple | list):
        return any(map(needs_gradient, found))
    return isinstance(found, Tensor) and found.requires_grad


def hint(argument: object) -> Any:
    """Replaces each symbol by its value in this call, or by None if it depends on data."""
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
    """Returns the sizes in this call. Those that are 0 or 1 are the same in every call."""
    shape: Shape = hint(value(node).shape)
    return shape


def numel_of(node: Node) -> int:
    return math.prod(shape_of(node))


def sizes_of(node: Node) -> tuple[Any, ...]:
    """Returns the sizes as integers and expressions, which are equal only if they always are."""
    sizes = [size if isinstance(size, int) else size.node.expr for size in value(node).shape]
    return tuple(int(size) if getattr(size, "is_number", False) else size for size in sizes)


def strides_of(node: Node) -> Shape:
    strides: Shape = node.meta.get(STRIDES) or hint(value(node).stride())
    return strides


def order_of(node: Node) -> Order:
    """Returns the axes by falling stride. If it can, it also places those of size 1 exactly."""
    shape, strides = shape_of(node), strides_of(node)
    exact = tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))
    if layout.dense_strides(shape, exact) == strides:
        return exact
    return layout.memory_order(shape, strides)


def lies_in(node: Node, order: Order) -> bool:
    """Returns whether the tensor is dense in this order, apart from its axes of size 1."""
    return layout.is_dense(shape_of(node), strides_of(node), order)


def lies_exactly_in(node: Node, order: Order) -> bool:
    """Returns whether the tensor has this order's strides, even on its axes of size 1."""
    return strides_of(node) == layout.dense_strides(shape_of(node), order)


def varying_axes(shape: Shape, rank: int) -> Axes:
    """Returns the axes along which a tensor varies, once it is broadcast to this rank."""
    return tuple(axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1)
