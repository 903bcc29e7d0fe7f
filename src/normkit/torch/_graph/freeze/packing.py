"""On a CPU, gives a convolution its packed weight, and the shortcut and activation after it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from normkit.torch._graph import convolutions, effects, elementwise, operations, report
from normkit.torch._graph.freeze import folding
from normkit.torch._graph.freeze.constants import Span
from normkit.torch._graph.layout_plan import PACKED
from normkit.torch._graph.values import (
    NAME,
    dtype_of,
    is_float,
    lies_exactly_in,
    needs_gradient,
    order_of,
    sizes_of,
    value,
)
from normkit.torch._kernels import packed
from normkit.torch._kernels.packed import InPlace, Packed
from normkit.torch._kernels.screened import Geometry

_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "relu": Tensor.relu_,
    "relu6": partial(F.hardtanh_, min_val=0.0, max_val=6.0),
    "hardtanh": F.hardtanh_,
    "leaky_relu": F.leaky_relu_,
    "elu": F.elu_,
    "silu": partial(F.silu, inplace=True),
    "hardswish": partial(F.hardswish, inplace=True),
    "hardsigmoid": partial(F.hardsigmoid, inplace=True),
    "sigmoid": Tensor.sigmoid_,
    "tanh": Tensor.tanh_,
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
}
"""A convolution applies these activations to its own result. Each takes its numbers by name."""


class _Activation(NamedTuple):
    """An activation as data, which can be compared with another graph's."""

    name: str
    numbers: dict[str, float]


def pack(convolution: Node, span: Span, unfolded: Node | None) -> bool:
    """Packs the convolution if it can, and returns whether it did. It then runs `unfolded` too."""
    if not _can_be_packed(convolution):
        return False
    if (geometry := convolutions.screened_geometry(convolution)) is None:
        return False
    given = convolutions.arguments_of(convolution)
    report.note_frozen(convolution)
    shortcut = _take_shortcut(convolution, span)
    activation = _take_activation(convolution, span)
    weight = span.add(_packed, given["weight"], given["bias"], geometry, unfolded, activation)
    convolution.target = packed.packed_convolution
    convolution.args = given["input"], weight, *([] if shortcut is None else [shortcut])
    convolution.meta |= {NAME: "packed", PACKED: True}
    return True


def _packed(
    weight: Tensor,
    bias: Tensor | None,
    geometry: Geometry,
    unfolded: InPlace | None,
    activation: _Activation | None,
) -> Packed:
    function = partial(_IN_PLACE[activation.name], **activation.numbers) if activation else None
    return packed.pack(weight, bias, geometry, unfolded, function)


def _can_be_packed(node: Node) -> bool:
    if operations.read(node).name not in ("conv2d", "conv3d") or not value(node).is_cpu:
        return False
    is_offered = packed.is_available(dtype_of(node))
    return is_offered and convolutions.has_fixed_geometry(node) and _is_dense(node)


def _is_dense(node: Node) -> bool:
    """Returns whether the strides are exactly dense, so that the layout pass can restore them."""
    return lies_exactly_in(node, order_of(node))


def _next_step(convolution: Node, span: Span) -> Node | None:
    step = folding.only_reader(convolution)
    if step is None or not step < span.end or not elementwise.is_elementwise(step):
        return None
    return step if folding.can_stand_for(convolution, step) and _is_dense(step) else None


def _take_shortcut(convolution: Node, span: Span) -> Node | None:
    """Takes in the sum after the convolution, and returns the other term, if that is possible.

    The sum moves up to the convolution. So where two convolutions are added, the later one takes
    it.
    """
    if (total := _next_step(convolution, span)) is None:
        return None
    name, arguments, in_place = operations.read(total)
    if name != "add" or len(arguments) != 2:
        return None
    shortcut: Node = arguments["other" if arguments["input"] is convolution else "input"]
    if not is_float(shortcut) or not shortcut < convolution or needs_gradient(shortcut):
        return None
    if sizes_of(shortcut) != sizes_of(convolution) or dtype_of(shortcut) != dtype_of(convolution):
        return None
    is_changed = in_place and arguments["input"] is shortcut
    if is_changed and not effects.has_no_other_name(shortcut, total):
        return None
    if effects.may_change_between(shortcut, convolution, total):
        return None
    folding.take_in(convolution, total, "add")
    return shortcut


def _take_activation(convolution: Node, span: Span) -> _Activation | None:
    """Takes in the activation after the convolution, and returns it, if there is one."""
    name, arguments, _ = operations.read(step := _next_step(convolution, span))
    numbers = {key: number for key, number in arguments.items() if key != "input"}
    if (
        step is None
        or name not in _IN_PLACE
        or not all(map(operations.is_settled, numbers.values()))
    ):
        return None
    folding.take_in(convolution, step, name)
    return _Activation(name, {key: operations.settled(n) for key, n in numbers.items()})


def add_in_place(graph: Graph) -> None:
    """Lets each convolution add into a shortcut that is dead. No later pass may add a reader."""
    for node in graph.find_nodes(op="call_function", target=packed.packed_convolution):
        _x, _weight, *shortcuts = node.all_input_nodes  # No shortcut is left if it is x itself.
        if shortcuts and effects.has_no_other_name(shortcuts[0], node):
            is_kept = any(map(needs_gradient, shortcuts[0].users))
            if not is_kept:
                node.target = packed.packed_convolution_into
