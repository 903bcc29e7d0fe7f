"""The pass that computes many weight norms in one call, where the first of them stood."""

import operator
from collections.abc import Sequence
from typing import NoReturn

from torch import nn
from torch.fx import Graph, Node

from normkit import _ops
from normkit.torch._graph import calls, effects, report
from normkit.torch._graph.values import CALL, NAME, VALUE, hint, needs_gradient, sizes_of, value

GATHERED = "normkit_gathered"
"""In the `meta` of the node: its calls. Its arguments are the direction and gain of each."""

# A call's gradients all arrive at once. DDP can send one call's while it computes the next one's.
_MOST_BYTES = 32 << 20
# A GPU kernel takes 4 KiB of arguments, and backward has six addresses for each weight.
_MOST_WEIGHTS = 64


def gathered(*parameters: object) -> NoReturn:
    """The target of the node, until it is emitted."""
    raise AssertionError("the back end has left weight norms that it did not emit")


def gather_weight_norms(graph: Graph) -> None:
    groups: list[list[Node]] = []
    growing: dict[object, list[Node]] = {}
    for node in graph.nodes:
        if effects.is_unknown(node) or effects.may_write_to_inputs(node):
            growing.clear()  # No norm may move up past this node.
        elif _is_norm_of_parameters(node):
            group = growing.get(kind := _kind(node))
            if group is None or not _has_room(group, node):
                groups.append(group := [])
                growing[kind] = group
            group.append(node)
    for group in groups:
        if len(group) > 1:
            _replace(graph, group)


def _is_norm_of_parameters(node: Node) -> bool:
    """Parameters are leaves, so the shared node brings no other node into a backward pass."""
    if not calls.is_call(node) or not node.users:
        return False
    call = calls.read(node)
    has_fixed_sizes = all(isinstance(size, int) for size in sizes_of(call.x))
    return (
        call.operator is _ops.WeightNorm
        and has_fixed_sizes
        and all(_is_parameter(source) for source in node.all_input_nodes)
    )


def _is_parameter(node: Node) -> bool:
    return node.op == "placeholder" and isinstance(value(node), nn.Parameter)


def _kind(node: Node) -> object:
    """Norms of one kind can share kernels, and an autograd node."""
    nodes = node, *calls.read(node).tensors.values()
    return tuple((value(each).dtype, value(each).device, needs_gradient(each)) for each in nodes)


def _has_room(group: Sequence[Node], node: Node) -> bool:
    size = sum(hint(value(each).numel()) * value(each).itemsize for each in (*group, node))
    return len(group) < _MOST_WEIGHTS and size <= _MOST_BYTES


def _replace(graph: Graph, group: Sequence[Node]) -> None:
    members = [calls.read(node) for node in group]
    parameters = [call.tensors[name] for call in members for name in ("x", "gain")]
    with graph.inserting_before(group[0]):
        joined = graph.call_function(gathered, tuple(parameters))
    joined.meta |= {GATHERED: members, NAME: "gathered", VALUE: tuple(map(value, group))}
    report.note_gathered(joined, group)
    for place, node in enumerate(group):
        node.target, node.args = operator.getitem, (joined, place)
        node.meta[NAME] = "result"
        del node.meta[CALL]
