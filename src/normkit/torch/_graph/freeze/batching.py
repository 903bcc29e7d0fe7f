"""Runs a block of packed convolutions a few samples at a time, where it is wide inside.

An inverted bottleneck's inner tensors then stay in the cache. For a whole batch they would also be
fresh pages in every call, which cost more than the convolution that fills them.
"""

from torch.fx import Graph, Node

from normkit.torch._graph import effects, report
from normkit.torch._graph.layout_plan import PACKED
from normkit.torch._graph.values import numel_of, shape_of
from normkit.torch._kernels import packed

# The block's result is copied once more, so it must be this much smaller than an inner tensor.
_NARROWER = 2


def run_blocks_in_parts(graph: Graph) -> None:
    block: list[Node] = []
    for node in [node for node in graph.nodes if PACKED in node.meta]:
        if block and not _continues(block[-1], node):
            _join(block)
            block = []
        block.append(node)
    _join(block)


def _continues(earlier: Node, node: Node) -> bool:
    """Returns whether only `node` reads `earlier`, as its input, and nothing writes in between."""
    if list(earlier.users) != [node] or earlier in node.args[1:]:
        return False
    between = earlier.next
    while between is not node and not (effects.is_unknown(between) or effects.written(between)):
        between = between.next
    return between is node


def _join(block: list[Node]) -> None:
    """Makes one node of the block, without the convolutions at its end that widen again."""
    while block and max(map(numel_of, block)) < _NARROWER * numel_of(block[-1]):
        block = block[:-1]
    if not block or shape_of(block[0])[0] == 1:
        return
    x, last = block[0].all_input_nodes[0], block[-1]
    growth = max(map(numel_of, block)) / numel_of(x)
    layers = [node.args[1:] for node in block]
    last.target, last.args = packed.packed_block, (x, layers, growth)
    report.note_joined(block)
    for node in reversed(block[:-1]):
        node.graph.erase_node(node)
