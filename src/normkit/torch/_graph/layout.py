"""The pass that runs each region of convolutions channels-last, if that pays."""

import dataclasses

from torch import Tensor
from torch.fx import Graph, Node

from normkit import _ops
from normkit._core import layout
from normkit._core.layout import Order
from normkit.torch._graph import calls, convolutions, layout_costs, layout_plan, operations
from normkit.torch._graph.layout_plan import (
    ANY_LAYOUT,
    Plan,
    always_starts_a_region,
    is_convolution,
)
from normkit.torch._graph.values import (
    MAY_BE_AN_INPUT,
    NAME,
    STRIDES,
    VALUE,
    lies_in,
    needs_gradient,
    numel_of,
    order_of,
    shape_of,
    strides_of,
    value,
)
from normkit.torch._kernels import convolving, relayout

_AS_CONTIGUOUS = {NAME: "contiguous", MAY_BE_AN_INPUT: True}


def choose_layouts(graph: Graph) -> None:
    """Plans all regions as a trial, and then converts those that pay or that must be."""
    gains = {node: gain for node in graph.nodes if (gain := _gain(node)) is not None}
    if not gains:
        return
    trial = layout_plan.plan(graph, gains)
    starts = {node for node in gains if always_starts_a_region(node)}
    for region in _regions(trial):
        gain = sum(gains.get(node, 0) + _gain_beside(trial, node) for node in region)
        if layout_costs.pays(gain) or not starts.isdisjoint(region):
            starts |= region & gains.keys()
    _carry_out(graph, layout_plan.plan(graph, starts))


def _gain(node: Node) -> float | None:
    """Returns the time that the node saves channels-last, or None if no region can start there."""
    if calls.is_call(node):
        # PyTorch's instance norm makes a channels-last input planar. A call need not.
        call = calls.read(node)
        is_last = order_of(call.x) == layout.channels_last_order(len(shape_of(call.x)))
        transposes = call.operator is _ops.InstanceNorm and is_last and not call.stores
        if not transposes or lies_in(node, order_of(call.x)):
            return None
        return numel_of(node)
    if not is_convolution(node):
        return None
    if always_starts_a_region(node):
        return 0
    rates = layout_costs.rates_for(node)
    if rates is None or convolutions.screened_geometry(node) is None:
        return None
    x, weight = node.all_input_nodes[0], node.args[1]
    assert isinstance(weight, Node)
    last = layout.channels_last_order(len(shape_of(node)))
    if order_of(node) == last and not lies_in(node, layout.contiguous_order(last)):
        return 0  # The convolution is channels-last in eager mode too.
    return layout_costs.convolution_gain(node, x, weight, rates)


def _gain_beside(plan: Plan, node: Node) -> float:
    """Returns what the node gains if it is a max pooling, less the cost of its conversions."""
    gain = -sum(map(layout_costs.conversion_cost, plan.inputs[node]))
    tensor = calls.result_of(node) if calls.is_call(node) else node
    if node in plan.orders and not lies_in(tensor, plan.orders[node]):
        is_restored = bool(plan.outside_readers(node))
        transposes = calls.is_call(node) and plan.order(calls.read(node).x) != plan.orders[node]
        if is_restored or transposes:
            gain -= layout_costs.conversion_cost(tensor)
    if operations.read(node).name.startswith("max_pool"):
        gain += layout_costs.PER_POOLED_ELEMENT * numel_of(node.all_input_nodes[0])
    return gain


def _regions(plan: Plan) -> list[set[Node]]:
    """Returns the sets of nodes that pass converted tensors to each other."""
    regions: dict[Node, set[Node]] = {}
    for node in plan.inputs:
        region = regions[node] = {node}
        for source in filter(plan.is_converted, node.all_input_nodes):
            if (other := regions[source]) is not region:
                region, other = (region, other) if len(region) > len(other) else (other, region)
                region |= other
                regions |= dict.fromkeys(other, region)
    return list({id(region): region for region in regions.values()}.values())


def _carry_out(graph: Graph, plan: Plan) -> None:
    """Inserts the plan's conversions, and adapts each node to its new layout."""
    outside = {node: plan.outside_readers(node) for node in plan.orders}
    eager_orders = {node: order_of(node) for node, readers in outside.items() if readers}
    copies: dict[Node, Node] = {}
    for node, conversions in plan.inputs.items():
        for source, order in conversions.items():
            # A source that is restored at once has been replaced by its copy.
            given = copies[source] if source in plan.restored_at_once else source
            with graph.inserting_before(node):
                node.replace_input_with(given, _converted(graph, given, order))
        if node not in plan.orders:
            _adapt(graph, node, None)
            continue
        readers = outside[node]
        can_transpose = calls.is_call(node) or ANY_LAYOUT in node.meta
        if can_transpose and len(readers) == len(node.users):
            _adapt(graph, node, None)  # The node transposes for its readers as it writes.
            copies[node] = node
            continue
        _adapt(graph, node, plan.orders[node])
        if isinstance(value(node), Tensor):  # A call's pair of results has no strides.
            node.meta[STRIDES] = layout.dense_strides(shape_of(node), plan.orders[node])
        if readers:
            with graph.inserting_after(node):
                copies[node] = _converted(graph, node, eager_orders[node])
            for reader in readers:
                reader.replace_input_with(node, copies[node])


def _converted(graph: Graph, source: Node, order: Order) -> Node:
    node = graph.call_function(relayout.relayout, (source, order))
    node.meta |= {VALUE: value(source), STRIDES: layout.dense_strides(shape_of(source), order)}
    node.meta |= _AS_CONTIGUOUS
    return node


def _adapt(graph: Graph, node: Node, order: Order | None) -> None:
    """Adapts the node to its converted inputs. `order` is the result's, or None for eager's."""
    name = operations.read(node).name
    if calls.is_call(node):
        call = calls.read(node)
        call = layout_plan.reading_in(call, order_of(call.x)) or call
        if call.reduction is not None:
            order = order_of(call.x)
        order = order or call.order
        calls.write(node, dataclasses.replace(call, order=order, has_fixed_order=True))
    elif ANY_LAYOUT in node.meta and order is not None:
        node.kwargs = {"order": order}
    elif name == "contiguous" and order is not None:
        node.op, node.target = "call_function", relayout.relayout
        node.args = node.all_input_nodes[0], order
        node.meta |= _AS_CONTIGUOUS
    elif name in layout_plan.CONVOLUTIONS and order is not None:
        _adapt_convolution(graph, node, name)


def _adapt_convolution(graph: Graph, node: Node, name: str) -> None:
    given = convolutions.arguments_of(node)
    x, weight = given.pop("input"), given.pop("weight")
    is_fixed = convolutions.has_fixed_geometry(node) and convolutions.has_fixed_image(node)
    planar = layout.dense_strides(shape_of(weight), layout.contiguous_order(shape_of(weight)))
    if needs_gradient(node) and needs_gradient(weight) and strides_of(weight) == planar:
        with graph.inserting_before(node):
            weight = graph.call_function(convolving.with_planar_gradient, (weight,))
        weight.meta |= {VALUE: value(weight.args[0])} | _AS_CONTIGUOUS
    if is_fixed:
        node.target, node.args = convolving.CONVOLUTIONS[name], (x, weight)
    else:
        node.target, node.args = convolving.convolve_if_screened, (name, x, weight)
    node.kwargs, node.meta[NAME] = given, name
