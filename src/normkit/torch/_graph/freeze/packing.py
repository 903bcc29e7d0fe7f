"""On a CPU, gives a convolution its packed weight, and the shortcut and activation after it."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from normkit._core import layout
from normkit.torch._graph import effects, elementwise, operations, report
from normkit.torch._graph.freeze import folding
from normkit.torch._graph.freeze.constants import Span, is_fixed_number
from normkit.torch._graph.layout_plan import PACKED
from normkit.torch._graph.values import (
    NAME,
    dtype_of,
    has_known_sizes,
    is_float,
    needs_gradient,
    order_of,
    shape_of,
    sizes_of,
    strides_of,
    value,
)
from normkit.torch._kernels import packed
from normkit.torch._kernels.packed import Activation, Geometry

_ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    "relu": lambda: Activation("relu"),
    "relu6": lambda: Activation("hardtanh", (0.0, 6.0)),
    "hardtanh": lambda min_val, max_val: Activation("hardtanh", (min_val, max_val)),
    "leaky_relu": lambda negative_slope: Activation("leaky_relu", (negative_slope,)),
    "silu": lambda: Activation("swish"),
    "hardswish": lambda: Activation("hardswish"),
    "hardsigmoid": lambda: Activation("hardsigmoid"),
    "sigmoid": lambda: Activation("sigmoid"),
    "tanh": lambda: Activation("tanh"),
    "gelu": lambda: Activation("gelu", algorithm="none"),
    "gelu_tanh": lambda: Activation("gelu", algorithm="tanh"),
}
"""Each takes the operation's numbers by name."""


def pack(convolution: Node, span: Span) -> None:
    given = folding.arguments_of(convolution)
    if not _can_be_packed(convolution, given) or (geometry := _geometry(given)) is None:
        return
    report.note_frozen(convolution)
    shortcut = _take_shortcut(convolution, span)
    activation = _take_activation(convolution, span, only_relu=shortcut is not None)
    settings = geometry, activation, shortcut is not None, shape_of(given["input"])
    weight = span.add(packed.pack, given["weight"], given["bias"], *settings)
    convolution.target = packed.packed_convolution
    convolution.args = given["input"], weight, *([] if shortcut is None else [shortcut])
    convolution.meta |= {NAME: "packed", PACKED: True}


def _can_be_packed(node: Node, given: dict[str, Any]) -> bool:
    if operations.read(node).name not in ("conv2d", "conv3d") or not value(node).is_cpu:
        return False
    x, weight = given["input"], given["weight"]
    if not has_known_sizes(x) or len(shape_of(x)) != len(shape_of(weight)) or 0 in shape_of(x):
        return False
    return packed.is_available(dtype_of(node)) and _is_dense(node)


def _is_dense(node: Node) -> bool:
    """Even in its axes of size 1, so that the layout pass can give its strides back."""
    return strides_of(node) == layout.dense_strides(shape_of(node), order_of(node))


def _geometry(given: dict[str, Any]) -> Geometry | None:
    """None if it pads one side more than the other, or if a number is not known."""
    filter_sizes = shape_of(given["weight"])[2:]

    def by_axis(argument: object) -> tuple[Any, ...]:
        numbers = operations.settled(argument if isinstance(argument, tuple | list) else [argument])
        return tuple(numbers) * len(filter_sizes) if len(numbers) == 1 else tuple(numbers)

    stride, dilation = by_axis(given["stride"]), by_axis(given["dilation"])
    padding = by_axis(0 if given["padding"] in ("valid", "same") else given["padding"])
    if any(type(number) is not int for number in (*stride, *dilation, *padding)):
        return None
    if given["padding"] == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, filter_sizes, strict=True)]
        if any(total % 2 for total in totals):
            return None
        padding = tuple(total // 2 for total in totals)
    return Geometry(padding, stride, dilation, given["groups"])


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


def _take_activation(convolution: Node, span: Span, only_relu: bool) -> Activation:
    """After a shortcut, PyTorch's operator offers no other."""
    name, arguments, _ = operations.read(step := _next_step(convolution, span))
    numbers = {key: number for key, number in arguments.items() if key != "input"}
    if step is None or name not in _ACTIVATIONS or (only_relu and name != "relu"):
        return Activation()
    if not all(map(is_fixed_number, numbers.values())):
        return Activation()
    folding.take_in(convolution, step, name)
    return _ACTIVATIONS[name](**{key: float(operations.settled(n)) for key, n in numbers.items()})


def add_in_place(graph: Graph) -> None:
    """A convolution adds into a shortcut that is dead. No later pass may give it a reader."""
    for node in graph.find_nodes(op="call_function", target=packed.packed_convolution):
        _x, _weight, *shortcuts = node.all_input_nodes  # No shortcut is left if it is x itself.
        if shortcuts and effects.has_no_other_name(shortcuts[0], node):
            is_kept = any(map(needs_gradient, shortcuts[0].users))
            if not is_kept:
                node.target = packed.packed_convolution_into
