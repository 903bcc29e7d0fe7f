"""Turns normkit's custom operators back into plain calls, which can take their neighbours in."""

from typing import Any

from torch.fx import Graph, Node

from normkit.torch import _dispatch, _private
from normkit.torch._graph.effects import FUSED
from normkit.torch._graph.spelling import hint, read, tensor
from normkit.torch._kernels import custom_ops
from normkit.torch._operators.policy import POLICIES


def plain_call(name: str, arrays: Any, attributes: Any) -> Any:
    return _dispatch.apply(POLICIES[name].record, arrays, attributes)


def restore(graph: Graph) -> None:
    for node in list(graph.nodes):
        is_question = read(node).name == "getattr" or node.target is _private.is_transformed
        if is_question and not node.users:  # Routing asked it, and it would count as a reader.
            graph.erase_node(node)
        elif registered := custom_ops.registered_as(node.target):
            _restore(graph, node, registered)


def _restore(graph: Graph, call: Node, registered: Any) -> None:
    arrays, attributes, dtype, order = registered.split(*call.args)
    record, x = registered.record, tensor(arrays["x"])
    is_plain = all(tensor(node) is not None for node in arrays.values()) and order is None
    if not is_plain or dtype != x.dtype or "residual" in arrays or not call.users:
        return
    y, *updates = sorted(call.users)
    if y.args[1:] != (0,):
        return
    with graph.inserting_before(y):
        plain = graph.call_function(plain_call, (record.name, arrays, attributes))
    updated = record(*hint(attributes)).updated(arrays)
    plain.meta = y.meta | {FUSED: [arrays[name] for name in updated]}
    y.replace_all_uses_with(plain)
    for update in updates:  # `primitives.assign`
        (values,) = update.users
        (assignment,) = values.users
        for node in assignment, *assignment.all_input_nodes, update:
            graph.erase_node(node)
    graph.erase_node(y)
    graph.erase_node(call)
