"""The first pass. It removes the differences of spelling that `operations.read` cannot hide."""

from torch.fx import Graph, Node

from normkit.torch import _private
from normkit.torch._graph import effects, elementwise, operations, patterns
from normkit.torch._graph.values import (
    has_known_sizes,
    is_plain,
    sizes_of,
    strides_of,
    value,
)


def canonicalize(graph: Graph) -> None:
    for node in list(graph.nodes):
        operation = operations.read(node)
        source = operation.arguments.get("input")
        if _is_an_unused_question(node):
            graph.erase_node(node)
        elif operation.name == "size":
            _ask_an_earlier_tensor(node)
        elif operation.in_place:
            for target in effects.written(node):
                if value(target) is value(node):
                    _name_the_new_value(target, node)
        elif isinstance(source, Node) and is_plain(value(node)):
            is_same = value(node) is value(source)
            is_idle_cast = is_same and operation.name == "to"
            if is_idle_cast or _is_dropout_at_rest(operation) or _is_idle_reshape(node, source):
                node.replace_all_uses_with(source)
                graph.erase_node(node)


def _is_an_unused_question(node: Node) -> bool:
    """Returns whether normkit's routing has left this node, which would count as a reader."""
    return (node.target is getattr or node.target is _private.is_transformed) and not node.users


def _is_dropout_at_rest(operation: operations.Operation) -> bool:
    """Returns whether this is a dropout that returns its input, although its fake is a copy."""
    given = operation.arguments
    return operation.name == "dropout" and (given["training"] is False or given["p"] == 0)


def _is_idle_reshape(node: Node, source: Node) -> bool:
    """Returns whether the node is a view just like its input, which only known operators read."""
    if operations.read(node).name != "reshape" or not all(map(has_known_sizes, (node, source))):
        return False
    is_alike = sizes_of(node) == sizes_of(source) and strides_of(node) == strides_of(source)
    return is_alike and not effects.must_be_one_tensor(node)


def _name_the_new_value(target: Node, change: Node) -> None:
    """Makes later readers of a changed tensor read the change, so that a node has one value."""
    for user in list(target.users):
        if user > change:
            user.replace_input_with(target, change)


def _ask_an_earlier_tensor(query: Node) -> None:
    """Points a query for sizes at the earliest tensor that has the same sizes.

    A value between two steps is then read by nothing else, and need not exist.
    """
    while elementwise.is_elementwise(asked := query.all_input_nodes[0]) or (
        operations.read(asked).name in patterns.FUNCTIONS and has_known_sizes(asked)
    ):
        sources = filter(has_known_sizes, elementwise.tensors_of(asked))
        alike = [source for source in sources if sizes_of(source) == sizes_of(asked)]
        if not alike:
            return
        query.replace_input_with(asked, alike[0])
