"""Moves the constants of a span into graphs of their own, whose results are kept."""

import operator
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from normkit.torch._graph import calls, effects, report
from normkit.torch._graph.emit import emit
from normkit.torch._graph.freeze.constants import Span
from normkit.torch._graph.values import NAME, STRIDES, VALUE, needs_gradient, shape_of, value
from normkit.torch._kernels.frozen import Frozen, Values


def keep(span: Span) -> None:
    """A view is not kept: it would keep its weight alive, and it costs nothing to make again."""
    staying: set[Node] = set()
    results: set[Node] = set()
    for node in sorted(span.constants, reverse=True):
        if any(user in staying or user not in span.constants for user in node.users):
            (results if effects.is_fresh(node) else staying).add(node)
    for group in _groups(results, span):
        _replace(group, sorted(results & group), span)
    for node in sorted(span.constants, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def _groups(results: set[Node], span: Span) -> list[set[Node]]:
    """The constants that lead to the results. A change of one layer renews only its own group."""
    group_of: dict[Node, set[Node]] = {}
    for node in sorted(span.constants, reverse=True):
        readers = [group_of[user] for user in node.users if user in group_of]
        if readers or node in results:
            group = {node}.union(*readers)
            group_of |= dict.fromkeys(group, group)
    return list({id(group): group for group in group_of.values()}.values())


def _replace(group: set[Node], results: list[Node], span: Span) -> None:
    graph, nodes = span.start.graph, sorted(group)
    weights = sorted({source for node in nodes for source in node.all_input_nodes} - group)
    statistics = [place for place, weight in enumerate(weights) if _may_be_statistics(weight)]
    frozen = Frozen(_as_function(nodes, weights, results), statistics)

    def normkit_frozen(*given: Tensor) -> Values:
        return frozen(*given)

    with graph.inserting_before(nodes[0]):
        kept = graph.call_function(normkit_frozen, tuple(weights))
        kept.meta[NAME] = "kept"
        report.note_kept(kept, filter(calls.is_call, nodes))
        for place, result in enumerate(results):
            new = graph.call_function(operator.getitem, (kept, place))
            new.meta |= _about(result) | {NAME: "kept"}
            if effects.reaches_the_caller(result):  # who may change it
                new = graph.call_method("clone", (new,))
                new.meta |= _about(result)
            result.replace_all_uses_with(new)


def _about(node: Node) -> dict[str, object]:
    return {key: node.meta[key] for key in (VALUE, STRIDES) if key in node.meta}


def _may_be_statistics(weight: Node) -> bool:
    is_vector = value(weight).is_floating_point() and len(shape_of(weight)) == 1
    return is_vector and not needs_gradient(weight)


def _as_function(
    nodes: Collection[Node], weights: list[Node], results: list[Node]
) -> Callable[..., Values]:
    graph, copies = Graph(), {}
    for weight in weights:
        copies[weight] = graph.placeholder(weight.name)
        copies[weight].meta |= _about(weight)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[result] for result in results))
    emit(graph)
    return GraphModule(torch.nn.Module(), graph).forward
