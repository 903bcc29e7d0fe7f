"""Moves the constants of a span into graphs of their own, whose results are kept."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from normkit.torch._graph import calls, effects, report
from normkit.torch._graph.emit import emit
from normkit.torch._graph.freeze.constants import Span
from normkit.torch._graph.freeze.recipes import recipe_of
from normkit.torch._graph.values import MAY_BE_AN_INPUT, NAME, STRIDES, VALUE
from normkit.torch._kernels.frozen import Frozen, Group, Values

# No later pass may write over what is kept, so it counts as the weights' own memory.
_KEPT = {NAME: "kept", MAY_BE_AN_INPUT: True}


def keep(span: Span) -> None:
    """Replaces the constants that other nodes read by values that are kept between calls.

    A view is not kept: it would keep its weight alive, and it costs nothing to make again.
    """
    staying: set[Node] = set()
    results: set[Node] = set()
    for node in sorted(span.constants, reverse=True):
        if any(user in staying or user not in span.constants for user in node.users):
            (results if effects.is_fresh(node) else staying).add(node)
    if results:
        _replace(_groups(results, span), results, span)
    for node in sorted(span.constants, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def _groups(results: set[Node], span: Span) -> list[set[Node]]:
    """Splits the constants that lead to results into connected sets, each renewed by itself."""
    group_of: dict[Node, set[Node]] = {}
    for node in sorted(span.constants, reverse=True):
        readers = [group_of[user] for user in node.users if user in group_of]
        if readers or node in results:
            group = {node}.union(*readers)
            group_of |= dict.fromkeys(group, group)
    return list({id(group): group for group in group_of.values()}.values())


def _replace(groups: list[set[Node]], results: set[Node], span: Span) -> None:
    """Adds one node that checks all the weights, and gives the results of all groups."""
    graph, nodes = span.start.graph, set().union(*groups)
    weights = _weights_of(nodes)
    frozen = Frozen([_as_group(group, weights, results) for group in groups])

    def normkit_frozen(*given: Tensor) -> Values:
        return frozen(*given)

    in_order = [result for group in groups for result in sorted(results & group)]
    with graph.inserting_before(min(nodes)):
        kept = graph.call_function(normkit_frozen, tuple(weights))
        kept.meta |= _KEPT
        report.note_kept(kept, filter(calls.is_call, sorted(nodes)))
        for place, result in enumerate(in_order):
            new = graph.call_function(operator.getitem, (kept, place))
            new.meta |= _about(result) | _KEPT
            if effects.reaches_the_caller(result):  # The caller may change it.
                new = graph.call_method("clone", (new,))
                new.meta |= _about(result)
            result.replace_all_uses_with(new)


def _weights_of(nodes: set[Node]) -> list[Node]:
    """Lists them as they are first read, since each graph has its own order of inputs."""
    sources = (source for node in sorted(nodes) for source in node.all_input_nodes)
    return list(dict.fromkeys(source for source in sources if source not in nodes))


def _about(node: Node) -> dict[str, object]:
    """Returns the entries of the node's `meta` that describe its tensor."""
    return {key: node.meta[key] for key in (VALUE, STRIDES) if key in node.meta}


def _as_group(nodes: set[Node], all_weights: list[Node], results: set[Node]) -> Group:
    """Copies the nodes into a graph of their own, which computes their results from weights."""
    graph, copies, weights = Graph(), {}, _weights_of(nodes)
    for weight in weights:
        copies[weight] = graph.placeholder(weight.name)
        copies[weight].meta |= _about(weight)
    for node in sorted(nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[result] for result in sorted(results & nodes)))
    recipe = recipe_of(graph)
    emit(graph)
    compute = GraphModule(torch.nn.Module(), graph).forward
    return Group(compute, recipe, places=[all_weights.index(weight) for weight in weights])
