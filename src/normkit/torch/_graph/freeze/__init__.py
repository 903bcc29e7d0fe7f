"""The pass of `options={"freeze": True}`: what depends only on weights is computed once."""

from torch.fx import Graph

from normkit.torch._graph.freeze import constants, folding, keeping, packing
from normkit.torch._graph.freeze.constants import depends_only_on_weights, mark_weights
from normkit.torch._graph.freeze.packing import add_in_place

__all__ = ["add_in_place", "depends_only_on_weights", "freeze", "mark_weights"]


def freeze(graph: Graph) -> None:
    for span in constants.spans(graph):
        products = [node for node in span.nodes if folding.has_constant_weight(node, span)]
        unfolded = {product: folding.fold(product, span) for product in products}
        for product, steps in unfolded.items():
            if not packing.pack(product, span, steps) and steps is not None:
                folding.run_unfolded_after(product, steps)
        keeping.keep(span)
