"""The pass that gives a convolution to normkit's kernel, with the norm and the steps around it.

`reading.py` says what a layer is, `growing.py` finds the largest, and `running.py` runs one.
"""

from collections.abc import Mapping

from torch.fx import Graph, Node

from normkit.torch._graph import effects, freeze, operations, report
from normkit.torch._graph.calls import Refused
from normkit.torch._graph.convolve import growing, reading, running
from normkit.torch._graph.convolve.reading import Layer
from normkit.torch._graph.layout_plan import ANY_LAYOUT
from normkit.torch._graph.values import (
    CALL,
    NAME,
    VALUE,
    dtype_of,
    fake_beside,
    order_of,
    sizes_of,
    value,
)

CHOICES = "auto", "native", "fused"
_CONVOLUTIONS = "conv1d", "conv2d", "conv3d"
# The estimate must promise this speed-up, since it can be off by about as much.
_MARGIN = 1.1
# A graph with dynamic sizes may have been captured on an input that is this much too small.
_GROWTH = 16


def fuse_convolutions(graph: Graph, choice: str) -> None:
    """With "auto" it takes the convolutions that should gain, and with "fused" all that it can."""
    layers = []
    for node in [n for n in graph.nodes if operations.read(n).name in _CONVOLUTIONS]:
        try:
            layer = reading.layer_of(node)
        except Refused as reason:
            if choice == "fused":
                report.note_own(node, operations.read(node).name, str(reason))
        else:
            if choice == "fused" or _pays(layer):
                layers.append(layer)
    layers = growing.grow(layers)
    links = _links(layers)
    channels: dict[Node, Node] = {}
    for layer in layers:
        if any(layer.last in linked.values() for linked in links.values()):
            channels[layer.last] = _add(layer.last, "moments")
    for layer in layers:
        measured = {name: channels[node] for name, node in links[layer.last].items()}
        _replace(layer, measured, channels.get(layer.last), insists=choice == "fused")
    for node in sorted({n for layer in layers for n in layer.nodes - {layer.last}}, reverse=True):
        if not node.users:
            graph.erase_node(node)


def _pays(layer: Layer) -> bool:
    """A layer with dynamic sizes decides again for each size, so it need only pay for some."""
    problem = reading.problem_for(layer)
    if not all(isinstance(size, int) for size in sizes_of(layer.convolution)):
        problem = problem._replace(samples=problem.samples * _GROWTH)
    estimate = running.device().estimate_convolution(problem, _keeps_filters(layer))
    return estimate.speedup >= _MARGIN


def _keeps_filters(layer: Layer) -> bool:
    return all(map(freeze.depends_only_on_weights, layer.weights.values()))


def _links(layers: list[Layer]) -> dict[Node, dict[str, Node]]:
    """Returns those of each layer's sources that an earlier layer can measure for its norm."""
    results = {layer.last for layer in layers}
    return {
        layer.last: {
            name: node
            for name, node in layer.sources.items()
            if layer.needs_moments and node in results
            if not effects.may_change_between(node, node.next, layer.last)
        }
        for layer in layers
    }


def _add(before: Node, name: str, *inputs: Node) -> Node:
    """Adds a node that gives an empty dictionary, for a layer to fill."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(running.empty_dictionary, inputs)
    node.meta[NAME] = name
    return node


def _replace(layer: Layer, measured: Mapping[str, Node], own: Node | None, insists: bool) -> None:
    """Makes the layer's last node run it. Other layers may name that node, so it stays the same."""
    node, kept = layer.last, None
    if _keeps_filters(layer):
        # Freezing makes this node a constant, which is renewed whenever a weight changes.
        kept = _add(node, "filters", *layer.weights.values())
        weight = layer.weights["weight"]
        kept.meta[VALUE] = fake_beside(value(weight), (), (), dtype_of(weight))
    function = running.function_for(layer, measures=own is not None, insists=insists)
    name, stack = layer.describe(), layer.convolution.meta.get("nn_module_stack", {})
    for query in growing.size_queries(layer.convolution) if node is not layer.convolution else ():
        query.replace_input_with(layer.convolution, node)
    node.op, node.target = "call_function", function
    node.args = layer.tensors, tuple(layer.settings), dict(measured), own, kept
    node.kwargs = {"order": order_of(node)}
    node.meta.pop(CALL, None)
    node.meta |= {NAME: "convolution", ANY_LAYOUT: True, "nn_module_stack": stack}
    report.note_own(node, name if kept is None else f"frozen {name}")
