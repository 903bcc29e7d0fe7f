"""Describes what a graph of constants computes, so that other graphs can share its results."""

from collections.abc import Hashable, Mapping

from torch.fx import Graph, Node

from normkit.torch._graph import calls


def recipe_of(graph: Graph) -> Hashable:
    """Returns a key that two graphs have in common only if they compute the same.

    Nodes are named by their places. Functions are compared by identity, so a pass must give a
    constant its settings as arguments: a closure would never be shared.
    """
    places = {node: place for place, node in enumerate(graph.nodes)}
    return tuple(_as_key(_what_runs(node), places) for node in graph.nodes)


def _what_runs(node: Node) -> object:
    if node.op == "placeholder":
        return None  # Its target is its name.
    if calls.is_call(node):
        return vars(calls.read(node))
    return node.op, node.target, node.args, node.kwargs


def _as_key(given: object, places: Mapping[Node, int]) -> Hashable:
    """Keeps apart what Python finds equal, such as 1 and 1.0, or 0.0 and −0.0."""
    if isinstance(given, Node):
        return Node, places[given]
    if isinstance(given, Mapping):
        return Mapping, _as_key(list(given.items()), places)
    if isinstance(given, slice):
        return slice, _as_key((given.start, given.stop, given.step), places)
    if isinstance(given, tuple | list):
        return type(given), *(_as_key(each, places) for each in given)
    if isinstance(given, float | complex):
        return float, repr(given)
    return (type(given), given) if isinstance(given, Hashable) else object()
