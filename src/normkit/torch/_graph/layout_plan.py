"""Finds the tensors of a graph that can lie in another order than eager's, where nobody can tell.

Channels-last starts at convolutions, and spreads through every operation whose values have been
found not to depend on the layout. Any other reader gets a copy with eager's strides.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Graph, Node

from normkit import _ops
from normkit._core import layout
from normkit._core.layout import Order
from normkit._ops import roles
from normkit.torch._graph import calls, effects, operations
from normkit.torch._graph.calls import Call, Refused
from normkit.torch._graph.elementwise import is_elementwise
from normkit.torch._graph.values import (
    has_known_sizes,
    is_float,
    lies_exactly_in,
    lies_in,
    needs_gradient,
    order_of,
    shape_of,
    strides_of,
)
from normkit.torch._kernels import screened

PACKED = "normkit_channels_last"
"""This key of `meta` marks a convolution with packed weights. Its result is channels-last."""
ANY_LAYOUT = "normkit_any_layout"
"""This key marks normkit's own convolution. It reads any layout, and its keyword `order` gives
that of its result. It is quickest channels-last."""
LINEAR_LAYER = "linear layer"
"""This names a linear layer that runs in the same kernel. Its result keeps eager's order."""

CONVOLUTIONS = operations.MATRIX_PRODUCTS - {"linear"}
# The result of each of these has its input's layout, in two and three dimensions.
_SPREADING = operations.POOLS | {"interpolate", "pad", "pixel_shuffle"}
_LIKE_ELEMENTWISE = {"cat", "prelu", "softplus", "unfolded"}
# These read any layout, and their result's does not depend on it.
_ENDING = {"linear", LINEAR_LAYER, "sum", "mean", "size", "dim", "numel"}


@dataclass
class Plan:
    """The layouts that a graph's tensors would get, and the copies that those need."""

    orders: dict[Node, Order] = field(default_factory=dict)
    """This has the order of each result whose strides may differ from eager's. A wrong order costs
    only speed, since the copies look at the real strides."""
    restored_at_once: set[Node] = field(default_factory=set)
    """All readers of one of these results must get the same tensor, with eager's strides."""
    inputs: dict[Node, dict[Node, Order]] = field(default_factory=dict)
    """This maps each node that takes any layout to the inputs that are first converted for it."""

    def is_converted(self, node: Node) -> bool:
        return node in self.orders and node not in self.restored_at_once

    def order(self, node: Node) -> Order:
        return self.orders[node] if self.is_converted(node) else order_of(node)

    def outside_readers(self, node: Node) -> list[Node]:
        """Returns the node's readers that need eager's strides."""
        if node in self.restored_at_once:
            return list(node.users)
        return [user for user in node.users if user not in self.inputs]


def always_starts_a_region(node: Node) -> bool:
    return PACKED in node.meta or ANY_LAYOUT in node.meta


def is_convolution(node: Node) -> bool:
    """Returns whether the node convolves a batch, with its input and weight given by position."""
    if always_starts_a_region(node):
        return True
    name = operations.read(node).name
    if name not in CONVOLUTIONS or len(node.args) < 2 or not _can_be_restored(node):
        return False
    rank = int(name[-2]) + 2
    return all(_is_readable(n) and len(shape_of(n)) == rank for n in node.args[:2])  # type: ignore[arg-type]


def plan(graph: Graph, starts: Collection[Node]) -> Plan:
    """Returns the plan in which the convolutions and calls in `starts` give channels-last."""
    found = Plan()
    for node in graph.nodes:
        if node in starts and not calls.is_call(node):
            _plan_convolution(found, node)
        elif calls.is_call(node):
            _plan_call(found, node, starts)
        elif any(map(found.is_converted, node.all_input_nodes)):
            _plan_reader(found, node)
    return found


def _take(found: Plan, node: Node, order: Order, converts_inputs: bool = True) -> None:
    """Plans that the node takes any layout, and computes its result in this order."""
    found.inputs[node] = {}
    for source in _large_inputs(node) if converts_inputs else []:
        has_order = found.order(source) == order and (
            found.is_converted(source) or lies_exactly_in(source, order)
        )
        if not has_order:
            found.inputs[node][source] = order
    is_untouched = not found.inputs[node] and not any(map(found.is_converted, node.all_input_nodes))
    if not (is_untouched and lies_exactly_in(node, order) and PACKED not in node.meta):
        found.orders[node] = order
        if effects.must_be_one_tensor(node):
            found.restored_at_once.add(node)


def _plan_convolution(found: Plan, node: Node) -> None:
    """Plans a channels-last convolution.

    If it is channels-last in eager mode too, its input gets a channels-last gradient there. A
    conversion would change that gradient's strides, so such an input is not converted.
    """
    order, x = layout.channels_last_order(len(shape_of(node))), node.all_input_nodes[0]
    is_planar = lies_in(node, layout.contiguous_order(shape_of(node)))
    converts = ANY_LAYOUT not in node.meta and (is_planar or not needs_gradient(x))
    _take(found, node, order, converts_inputs=converts)


def _plan_reader(found: Plan, node: Node) -> None:
    """Plans a node that reads a converted tensor. A node that is left out gets eager's strides."""
    name, arguments, in_place = operations.read(node)
    source = next(filter(found.is_converted, node.all_input_nodes))
    if name in _ENDING and (arguments or name not in ("sum", "mean")):
        found.inputs[node] = {}
    elif not _can_be_restored(node):
        return
    elif name == "result":  # The node picks one of a call's two results.
        _take(found, node, found.order(source), converts_inputs=False)
    elif name == "permute" and arguments:
        order = tuple(arguments["dims"].index(axis) for axis in found.order(source))
        _take(found, node, order, converts_inputs=False)
    elif name == "contiguous" and strides_of(node) == strides_of(source) and not node.kwargs:
        _take(found, node, found.order(source), converts_inputs=False)
    elif in_place and is_elementwise(node):
        found.inputs[node] = {}
        if found.is_converted(target := arguments["input"]):
            # The other operands are converted too, so that their gradients get their strides back.
            _take(found, node, found.order(target))
    elif not in_place and _follows_its_inputs(node, name):
        leaders = list(filter(found.is_converted, _large_inputs(node)))
        if leaders:
            _take(found, node, found.order(leaders[0]))


def _follows_its_inputs(node: Node, name: str) -> bool:
    """Returns whether the result has its inputs' layout, and the same values in any layout."""
    if name in _SPREADING:
        arguments = {
            key: operations.settled(a) for key, a in operations.read(node).arguments.items()
        }
        return screened.covers_operation(name, len(shape_of(node)), arguments)
    return name in _LIKE_ELEMENTWISE or (is_elementwise(node) and name != "expand")


def _plan_call(found: Plan, node: Node, starts: Collection[Node]) -> None:
    """Plans a fused call, which follows a converted input or transposes for convolutions."""
    call = calls.read(node)
    if not all(map(_can_be_restored, node.users if call.stores else [node])):
        return
    leaders = [each for each in _large_inputs(node) if found.is_converted(each)]
    order = found.order(leaders[0]) if leaders else found.order(call.x)
    if (leaders or node in starts) and reading_in(call, order) is None:
        return
    if call.reduction is not None:
        if leaders:
            found.inputs[node] = {n: order for n in _large_inputs(node) if found.order(n) != order}
    elif leaders or node in starts:
        _take(found, node, order)
    elif call.stores:
        return
    elif needs_gradient(call.x):
        return  # The gradient would keep the result's layout, wherever the kernels copy the input.
    elif call.can_grow and len(_large_inputs(node)) == 1 and _only_feeds(node, starts):
        _take(found, node, layout.channels_last_order(len(order)), converts_inputs=False)


def _only_feeds(node: Node, starts: Collection[Node]) -> bool:
    firsts = [user.all_input_nodes[0] if user in starts else None for user in node.users]
    return bool(firsts) and all(first is node for first in firsts)


def reading_in(call: Call, order: Order) -> Call | None:
    """Returns the call for inputs in this order, or None if its kernels would have to copy them."""
    if issubclass(call.operator, _ops.Map):
        x = shape_of(call.x)
        shapes = [calls.along(axes, x) for axes in call.operand_axes.values()]
        if call.reduction is not None:
            shapes.append(calls.along(set(range(len(x))) - set(call.reduction.axes), x))
        call = dataclasses.replace(call, channel_axes=roles.channel_axes_for(x, order, shapes))
    elif not call.can_grow and call.operator is not _ops.LocalResponseNorm:
        return None
    try:
        op, specs = calls.check(call)
    except Refused:
        return None
    return None if op.collapse(specs, order) is None else call


def _large_inputs(node: Node) -> list[Node]:
    """Returns the inputs whose layout matters to the node's speed. They get the result's."""
    name = operations.read(node).name
    if name in CONVOLUTIONS or name in _SPREADING:
        return node.all_input_nodes[:1]
    tensors = list(filter(_is_readable, node.all_input_nodes))
    if name == "cat":
        return [each for each in tensors if len(shape_of(each)) == len(shape_of(node))]
    shape = shape_of(calls.read(node).x if calls.is_call(node) else node)
    first = node.all_input_nodes[:1] if PACKED in node.meta else []
    return list(dict.fromkeys(first + [each for each in tensors if shape_of(each) == shape]))


def _is_readable(argument: object) -> bool:
    if not (isinstance(argument, Node) and is_float(argument) and has_known_sizes(argument)):
        return False
    return 0 not in shape_of(argument)


def _can_be_restored(node: Node) -> bool:
    """Returns whether a copy in some order has exactly eager's strides for this node."""
    return _is_readable(node) and lies_exactly_in(node, order_of(node))
