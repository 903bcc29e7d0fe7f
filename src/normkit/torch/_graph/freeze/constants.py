"""Finds the nodes that depend only on a model's weights, and moves them to the front."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from normkit.torch import _private
from normkit.torch._graph import effects, operations, report
from normkit.torch._graph.values import NAME, STATE, is_plain, needs_gradient, sizes_of, value
from normkit.torch._kernels import routes

_WEIGHT = "normkit_weight"
_NO_VERSIONS = "PyTorch does not count the changes of a tensor that was made in inference mode"
_REFILLED = "FSDP gathers it again for each call"


def mark_weights(graph: Graph, example_inputs: Sequence[object]) -> list[report.Finding]:
    """Marks the inputs that are parameters or buffers, and returns those that cannot be frozen."""
    left: list[report.Finding] = []
    if _private.is_transformed() or _private.has_tangents(example_inputs):
        return left
    for node, given in zip(graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        if not isinstance(given, Tensor) or not _has_fixed_sizes(node) or given.is_meta:
            continue
        is_exported = STATE in node.meta
        if not (is_exported or isinstance(given, nn.Parameter) or _private.is_buffer(node)):
            continue
        if given.is_inference() or _private.version(given) is None:
            left.append(report.Finding(node.name, "unfrozen weight", _NO_VERSIONS))
        elif not is_exported and _private.is_gathered_by_fsdp(node):
            left.append(report.Finding(node.name, "unfrozen weight", _REFILLED))
        elif routes.are_plain([given]):
            node.meta[_WEIGHT] = True
    return left


def depends_only_on_weights(node: Node) -> bool:
    """Returns whether all the tensors that the node is computed from have been marked."""
    seen, waiting = {node}, [node]
    while waiting:
        current = waiting.pop()
        if current.op == "placeholder" and is_plain(value(current)) and _WEIGHT not in current.meta:
            return False
        sources = [each for each in current.all_input_nodes if not operations.is_settled(each)]
        waiting += set(sources) - seen
        seen.update(sources)
    return True


def _has_fixed_sizes(node: Node) -> bool:
    return is_plain(value(node)) and all(isinstance(size, int) for size in sizes_of(node))


@dataclass
class Span:
    """A run of nodes in which no mode is switched, and nothing writes to an input of the graph."""

    weights: frozenset[Node]
    start: Node
    """The constants stand before this mark, and the other nodes after it."""
    end: Node
    """This is the first node after the span."""
    nodes: list[Node] = field(default_factory=list)
    constants: set[Node] = field(default_factory=set)

    def is_constant(self, argument: object) -> bool:
        return argument in self.constants or argument in self.weights

    def add(self, function: Callable[..., object], *args: Any) -> Node:
        """Adds a constant that the function computes, into new memory."""
        with self.start.graph.inserting_before(self.start):
            node = self.start.graph.call_function(function, args)
        node.meta[NAME] = "folded"
        self.constants.add(node)
        return node


def spans(graph: Graph) -> Iterator[Span]:
    """Yields each span of the graph, with its constants moved to its front."""
    inputs = graph.find_nodes(op="placeholder")
    weights = frozenset(n for n in inputs if _WEIGHT in n.meta and not effects.is_written(n))
    previous = max(inputs, default=None)
    for end in [n for n in graph.nodes if effects.is_unknown(n) or effects.may_write_to_inputs(n)]:
        if weights and previous is not None and previous < end:
            # The start is a node of its own, since any other may be replaced.
            with graph.inserting_after(previous):
                span = Span(weights, start=graph.call_function(tuple), end=end)
            _gather(span)
            yield span
            graph.erase_node(span.start)
            previous = end


def _gather(span: Span) -> None:
    node = span.start.next
    while node is not span.end:
        following = node.next
        if _can_be_constant(node, span):
            span.start.prepend(node)
            span.constants.add(node)
        else:
            span.nodes.append(node)
        node = following


def _can_be_constant(node: Node, span: Span) -> bool:
    """Returns whether the node depends only on weights. If so, its numbers become literals."""
    tensors = [each for each in node.all_input_nodes if not operations.is_settled(each)]
    if not tensors or not all(map(span.is_constant, tensors)):
        return False
    if not effects.is_pure(node) or effects.is_query(node) or effects.is_written(node):
        return False
    if effects.is_fresh(node) and (not _has_fixed_sizes(node) or needs_gradient(node)):
        return False
    node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), operations.settled)
    return True
