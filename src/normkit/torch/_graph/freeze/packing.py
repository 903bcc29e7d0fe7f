"""On a CPU, gives a convolution its packed weight, and the shortcut and activation after it."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from normkit._core import layout
from normkit.torch._graph import convolutions, effects, elementwise, operations, report
from normkit.torch._graph.freeze import folding
from normkit.torch._graph.freeze.constants import Span
from normkit.torch._graph.layout_plan import PACKED
from normkit.torch._graph.values import (
    NAME,
    dtype_of,
    is_float,
    needs_gradient,
    order_of,
    shape_of,
    sizes_of,
    strides_of,
    value,
)
from normkit.torch._kernels import packed
from normkit.torch._kernels.packed import InPlace, Packed

_IN_PLACE: dict[str, Callable[..., Tensor]] = {
    "relu": Tensor.relu_,
    "relu6": partial(F.hardtanh_, min_val=0.0, max_val=6.0),
    "hardtanh": F.hardtanh_,
    "leaky_relu": F.leaky_relu_,
    "silu": partial(F.silu, inplace=True),
    "hardswish": partial(F.hardswish, inplace=True),
    "hardsigmoid": partial(F.hardsigmoid, inplace=True),
    "sigmoid": Tensor.sigmoid_,
    "tanh": Tensor.tanh_,
    "gelu": torch.ops.aten.gelu_,
    "gelu_tanh": partial(torch.ops.aten.gelu_, approximate="tanh"),
}
"""The activations that a convolution applies to its own result. Each takes its numbers by name."""


def pack(convolution: Node, span: Span, unfolded: Node | None) -> bool:
    """Returns whether it has packed the convolution, which then runs the `unfolded` steps too."""
    if not _can_be_packed(convolution):
        return False
    if (geometry := convolutions.screened_geometry(convolution)) is None:
        return False
    given = convolutions.arguments_of(convolution)
    report.note_frozen(convolution)
    shortcut = _take_shortcut(convolution, span)
    activation = _take_activation(convolution, span)
    shape = shape_of(given["input"])

    def pack_weight(weight: Tensor, bias: Tensor | None, steps: InPlace | None) -> Packed:
        return packed.pack(weight, bias, geometry, shape, steps, activation)

    weight = span.add(pack_weight, given["weight"], given["bias"], unfolded)
    convolution.target = packed.packed_convolution
    convolution.args = given["input"], weight, *([] if shortcut is None else [shortcut])
    convolution.meta |= {NAME: "packed", PACKED: True}
    return True


def _can_be_packed(node: Node) -> bool:
    if operations.read(node).name not in ("conv2d", "conv3d") or not value(node).is_cpu:
        return False
    is_offered = packed.is_available(dtype_of(node))
    return is_offered and convolutions.has_fixed_geometry(node) and _is_dense(node)


def _is_dense(node: Node) -> bool:
    """Even in its axes of size 1, so that the layout pass can give its strides back."""
    return strides_of(node) == layout.dense_strides(shape_of(node), order_of(node))


def _next_step(convolution: Node, span: Span) -> Node | None:
    step = folding.only_reader(convolution)
    if step is None or not step < span.end or not elementwise.is_elementwise(step):
        return None
    return step if folding.can_stand_for(convolution, step) and _is_dense(step) else None


def _take_shortcut(convolution: Node, span: Span) -> Node | None:
    """The sum moves up to the convolution. Of two convolutions, the later one so takes it."""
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


def _take_activation(convolution: Node, span: Span) -> InPlace | None:
    name, arguments, _ = operations.read(step := _next_step(convolution, span))
    numbers = {key: number for key, number in arguments.items() if key != "input"}
    if (
        step is None
        or name not in _IN_PLACE
        or not all(map(operations.is_settled, numbers.values()))
    ):
        return None
    folding.take_in(convolution, step, name)
    return partial(_IN_PLACE[name], **{key: operations.settled(n) for key, n in numbers.items()})


def add_in_place(graph: Graph) -> None:
    """A convolution adds into a shortcut that is dead. No later pass may give it a reader."""
    for node in graph.find_nodes(op="call_function", target=packed.packed_convolution):
        _x, _weight, *shortcuts = node.all_input_nodes  # No shortcut is left if it is x itself.
        if shortcuts and effects.has_no_other_name(shortcuts[0], node):
            is_kept = any(map(needs_gradient, shortcuts[0].users))
            if not is_kept:
                node.target = packed.packed_convolution_into
