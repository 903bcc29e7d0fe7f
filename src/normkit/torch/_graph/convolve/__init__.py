"""The pass that gives a convolution to normkit's kernel, with the norm and the steps around it.

`reading.py` says what a layer is, `growing.py` finds the largest, `binding.py` gets its kernel,
and `running.py` runs it, or else has `stepping.py` run its steps.

A layer that trains is a node from `autograd.py` around a call from `training.py`. That leaves its
norm to `before.py`, and to `native.py` each product that `rule.py` says is quicker in PyTorch.
"""

from collections.abc import Iterable, Mapping

import torch
from torch.fx import Graph, Node

from normkit._core.convolution import LayerKind
from normkit._core.winograd import DIRECT
from normkit._ops.convolution_lowering import lower
from normkit._ops.convolution_training import lower_training
from normkit.torch._graph import effects, freeze, operations, report
from normkit.torch._graph.calls import Refused
from normkit.torch._graph.convolve import binding, growing, reading, rule, running
from normkit.torch._graph.convolve.reading import Layer
from normkit.torch._graph.layout_plan import ANY_LAYOUT, LINEAR_LAYER
from normkit.torch._graph.values import (
    CALL,
    NAME,
    UPDATED,
    VALUE,
    dtype_of,
    fake_beside,
    order_of,
    sizes_of,
    value,
)

CHOICES = "auto", "native", "fused"
# The estimate must promise this speed-up, since it can be off by about as much.
_MARGIN = 1.1
# The estimate is closer for a convolution that transforms no weights in its call. That may then
# seem to lose a little, since the steps that it takes in are left out.
_CLOSE_MARGIN = 0.85
# A graph with dynamic sizes may have been captured on an input that is this much too small.
_GROWTH = 16


def fuse_convolutions(graph: Graph, choice: str) -> None:
    """With "auto" it takes the convolutions that should gain, and with "fused" all that it can."""
    layers = []
    for node in [n for n in graph.nodes if operations.read(n).name in operations.MATRIX_PRODUCTS]:
        try:
            layer = reading.layer_of(node)
        except Refused as reason:
            if choice == "fused":
                report.note_own(node, operations.read(node).name, str(reason))
        else:
            layers.append(layer)
    if choice == "auto":
        layers = _those_that_pay(layers)
    layers = sorted(growing.grow(layers), key=lambda layer: layer.last)
    links, filters = _links(layers), _add_filters(layers)
    measuring = {node for sources in links.values() for node in sources.values()}
    mailboxes = {node: _add(node, "moments") for node in sorted(measuring)}
    for layer in layers:
        measured = {name: mailboxes[node] for name, node in links[layer.last].items()}
        own, kept = mailboxes.get(layer.last), filters.get(layer.last)
        _replace(layer, measured, own, kept, insists=choice == "fused")
    for node in sorted({n for layer in layers for n in layer.nodes - {layer.last}}, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _those_that_pay(layers: list[Layer]) -> list[Layer]:
    """In training, a layer's cost depends on what it would take in beside the others."""
    judged = [layer for layer in layers if not layer.trains]
    judged += growing.grow([layer for layer in layers if layer.trains])
    paying = {layer.convolution for layer in judged if _pays(layer)}
    return [layer for layer in layers if layer.convolution in paying]


def _pays(layer: Layer) -> bool:
    """A layer with dynamic sizes chooses again for each size, so it need only pay for some."""
    if layer.trains:
        plan = lower_training(*_at_largest(layer))
        return rule.choose(plan, binding.device(), insists=False).pays
    problem = lower(*_at_largest(layer))
    keeps_filters = _keeps_filters(layer)
    estimate = binding.device().estimate_convolution(problem, keeps_filters)
    if problem.kind is LayerKind.LINEAR:  # The estimate knows no other library.
        return estimate.speedup >= _MARGIN and torch.backends.mkl.is_available()
    is_close = keeps_filters or estimate.tiling == DIRECT
    return estimate.speedup >= (_CLOSE_MARGIN if is_close else _MARGIN)


def _at_largest(layer: Layer) -> reading.Checked:
    """Returns the layer with a larger batch if its sizes are dynamic. It serves only estimates."""
    checked = reading.checked(layer)
    if all(isinstance(size, int) for size in sizes_of(layer.convolution)):
        return checked
    samples, *others = (x := checked.specs["x"]).shape
    larger = x._replace(shape=(samples * _GROWTH, *others))
    return checked._replace(specs={**checked.specs, "x": larger})


def _keeps_filters(layer: Layer) -> bool:
    return not layer.trains and all(map(freeze.depends_only_on_weights, layer.weights.values()))


def _links(layers: list[Layer]) -> dict[Node, dict[str, Node]]:
    """Returns those of each layer's sources that an earlier layer can measure for its norm."""
    results = {layer.last for layer in layers if layer.record.kind is not LayerKind.LINEAR}
    return {
        layer.last: {
            name: node
            for name, node in layer.sources.items()
            if layer.needs_moments and node in results and _arrives_unchanged(node, layer)
        }
        for layer in layers
    }


def _arrives_unchanged(source: Node, layer: Layer) -> bool:
    """Looks only as far as the layer's first reader, since the layer's check covers the rest."""
    reader = min(layer.nodes.intersection(source.users))
    return reader is source.next or not effects.may_change_between(source, source.next, reader)


def _add_filters(layers: list[Layer]) -> dict[Node, Node]:
    """Adds the nodes that keep transformed weights, and returns them by each layer's last node.

    Freezing makes such a node a constant, which is renewed whenever a weight changes. Layers with
    the same weights share one, as those of a module in a loop do.
    """
    found: dict[Node, Node] = {}
    latest: dict[tuple[Node, ...], Node] = {}
    for layer in filter(_keeps_filters, layers):
        weights = tuple(layer.weights.values())
        kept = latest.get(weights)
        if kept is None or _may_change(weights, kept, layer.last):
            kept = latest[weights] = _add(layer.last, "filters", *weights)
            kept.meta[VALUE] = fake_beside(value(weights[0]), (), (), dtype_of(weights[0]))
        found[layer.last] = kept
    return found


def _may_change(weights: Iterable[Node], first: Node, last: Node) -> bool:
    """An unknown node may change a weight that it is not even given."""
    is_written = any(effects.may_change_between(weight, first, last) for weight in weights)
    return is_written or effects.may_switch_modes_between(first, last)


def _add(before: Node, name: str, *inputs: Node) -> Node:
    """Adds a node that gives an empty dictionary, for a layer to fill."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(running.empty_dictionary, inputs)
    node.meta[NAME] = name
    return node


def _replace(
    layer: Layer, measured: Mapping[str, Node], own: Node | None, kept: Node | None, insists: bool
) -> None:
    """Makes the layer's last node run it. Other layers may name that node, so it stays the same."""
    node = layer.last
    function = running.function_for(layer, measures=own is not None, insists=insists)
    is_linear = layer.record.kind is LayerKind.LINEAR
    name, stack = layer.describe(), layer.convolution.meta.get("nn_module_stack", {})
    for query in growing.size_queries(layer.convolution) if node is not layer.convolution else ():
        query.replace_input_with(layer.convolution, node)
    node.op, node.target = "call_function", function
    node.args = layer.tensors, tuple(layer.settings), dict(measured), own, kept
    node.kwargs = {"order": order_of(node)}
    node.meta.pop(CALL, None)
    node.meta["nn_module_stack"] = stack
    node.meta[UPDATED] = [] if layer.before is None else layer.before.updated
    node.meta |= {NAME: LINEAR_LAYER} if is_linear else {NAME: "convolution", ANY_LAYOUT: True}
    report.note_own(node, name if kept is None else f"frozen {name}")
