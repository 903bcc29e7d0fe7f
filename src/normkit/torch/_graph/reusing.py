"""Lets the results that never leave a graph, and need no gradient, reuse a few buffers."""

from torch.fx import Graph, Node

from normkit.torch._graph import calls, effects, freeze, operations
from normkit.torch._graph.layout_plan import ANY_LAYOUT, LINEAR_LAYER
from normkit.torch._graph.values import is_plain, needs_gradient, tensors_in, value
from normkit.torch._kernels import packed, scratch
from normkit.torch._kernels.relayout import relayout


def intermediates(graph: Graph) -> list[Node]:
    """Returns the nodes whose results normkit allocates, and no caller or unknown code can see."""
    leaving: set[Node] = set()
    for node in reversed(graph.nodes):
        if effects.is_unknown(node) or needs_gradient(node):  # Autograd may save an input.
            leaving.update(node.all_input_nodes)
        elif node in leaving:
            leaving.update(effects.shared_with(node), _taken_over(node))
    return [node for node in graph.nodes if _allocates(node) and node not in leaving]


def _taken_over(node: Node) -> list[Node]:
    """Returns the inputs whose memory becomes the node's result, although that counts as new."""
    if calls.is_call(node):
        return [calls.read(node).x] if calls.read(node).in_place else []
    if node.target is packed.packed_convolution_into:
        return node.all_input_nodes[-1:]
    return node.all_input_nodes if operations.read(node).name == "result" else []


def _allocates(node: Node) -> bool:
    is_layer = ANY_LAYOUT in node.meta or operations.read(node).name == LINEAR_LAYER
    is_own = is_layer or calls.is_call(node) or node.target is relayout
    is_on_cpu = all(tensor.is_cpu for tensor in tensors_in(value(node)))
    return is_own and is_on_cpu and not needs_gradient(node)


def reuse_buffers(nodes: list[Node]) -> None:
    """Gives each emitted node the call's buffers. With frozen weights, they stay for the next."""
    if not nodes:
        return
    graph = nodes[0].graph
    inputs = [node for node in graph.find_nodes(op="placeholder") if is_plain(value(node))]
    weight = next(filter(freeze.depends_only_on_weights, inputs), None)
    with graph.inserting_before(nodes[0]):
        if weight is None:
            buffers = graph.call_function(scratch.for_one_call)
        else:
            buffers = graph.call_function(scratch.borrow, (weight,))
    for node in nodes:
        assert callable(node.target)
        node.target, node.args = scratch.using(node.target), (buffers, *node.args)
    if weight is not None:
        with graph.inserting_before(graph.find_nodes(op="output")[0]):
            graph.call_function(scratch.give_back, (buffers,))
