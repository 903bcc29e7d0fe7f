"""Who could tell that a call has moved, has overwritten its input, or has changed layout."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from normkit._core import layout
from normkit._core.activations import ACTIVATIONS
from normkit.torch._graph.spelling import Call, hint, read, tensor, value

FUSED = "normkit_fused"
"""In the `meta` of a fused call: the inputs that it updates."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_POINTWISE = _words("add sub mul div neg sigmoid tanh hardtanh elu") | {
    row.function for row in ACTIVATIONS.values()
}
MATRIX_PRODUCTS = _words(
    "linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
# These give the same values for any layout.
_BLIND = (
    _POINTWISE
    | MATRIX_PRODUCTS
    | _words(
        "cat concat interpolate max_pool2d max_pool3d avg_pool2d avg_pool3d adaptive_avg_pool2d "
        "adaptive_avg_pool3d instance_norm batch_norm group_norm"
    )
)
# These return new memory whatever their inputs' strides, unless they work in place.
_FRESH = _BLIND | _words(
    "matmul bmm addmm layer_norm rms_norm normalize local_response_norm clone mean sum pow "
    "scaled_dot_product_attention softmax sqrt rsqrt exp stack embedding"
)
_QUERIES = _words("size dim numel")
_UPDATE_STATISTICS = _words("batch_norm instance_norm native_batch_norm")
# After one of these, Dynamo's fake tensor no longer shows what earlier nodes saw.
_RESHAPE_IN_PLACE = _words(
    "t transpose squeeze unsqueeze resize resize_as set as_strided detach requires_grad"
)
_EVERYTHING = frozenset(["everything"])


def order_of(x: Tensor) -> layout.Order:
    return layout.memory_order(hint(tuple(x.shape)), hint(x.stride()))


def is_understood(graph: Graph) -> bool:
    calls = map(read, graph.nodes)
    return not any(call.in_place and call.name in _RESHAPE_IN_PLACE for call in calls)


def _is_fresh(node: Node) -> bool:
    call = read(node)
    return FUSED in node.meta or (
        call.name in _FRESH and not call.in_place and "out" not in call.kwargs
    )


class Effects:
    def __init__(self, graph: Graph) -> None:
        self._memory: dict[Node, frozenset[Any]] = {}
        self._graph = graph
        for node in graph.nodes:
            self.note(node)

    def note(self, node: Node) -> None:
        """Find the memory that it may share. Strides can decide that, so assume that it does."""
        found = value(node)
        own: frozenset[Any] = frozenset([node])
        if node.op in ("placeholder", "get_attr") and isinstance(found, Tensor):
            # The caller may pass views of one tensor. Parameters and counters are not among them.
            is_data = found.is_floating_point() and found.ndim > 1
            is_data = is_data and not isinstance(found, torch.nn.Parameter)
            own |= {"the caller's"} if is_data else set()
            own |= {StorageWeakRef(found.untyped_storage())} if tensor(node) is not None else set()
        elif not _is_fresh(node) and not isinstance(found, int | torch.SymInt | torch.Size):
            is_known = read(node).name in ("to", "expand_as", "view_as") or read(node).in_place
            own |= self.memory(node.all_input_nodes[:1] if is_known else node.all_input_nodes)
        self._memory[node] = own

    def replace(self, old: Node, new: Node) -> None:
        """Its views have been found already, and go by the old node."""
        self._memory[new] = self._memory[old]

    def memory(self, nodes: Iterable[Any]) -> frozenset[Any]:
        return frozenset().union(*(self._memory.get(n, ()) for n in nodes if isinstance(n, Node)))

    def written(self, node: Node) -> frozenset[Any]:
        if FUSED in node.meta:
            return self.memory(node.meta[FUSED])
        if node.op in ("placeholder", "get_attr", "output"):
            return frozenset()
        call = read(node)
        # What returns nothing does something: it may switch autocast or gradients.
        if not call.name or (value(node) is None and not call.in_place):
            return _EVERYTHING
        targets = [*call.args[:1] * call.in_place, call.kwargs.get("out")]
        if call.name in _UPDATE_STATISTICS:
            targets += [n for n in node.all_input_nodes[1:] if getattr(value(n), "ndim", 0) == 1]
        flat = [n for t in targets for n in (t if isinstance(t, tuple | list) else [t])]
        return self.memory(flat)

    def can_join(
        self,
        nodes: Collection[Node],
        last: Node,
        inputs: Collection[Node],
        updated: Collection[Node],
    ) -> bool:
        """Whether one call at `last` can stand for these, reading `inputs` only then."""
        read_memory, updates, remaining = self.memory(inputs), self.memory(updated), set(nodes)
        for node in nodes:
            if node is not last and not set(node.users) <= set(nodes):
                return False
            if read(node).in_place and not self._changes_only_itself(node, nodes, read_memory):
                return False
        node = last
        while remaining:
            if node in remaining:
                remaining.remove(node)
            elif self.written(node) & (read_memory | _EVERYTHING) or updates & self.memory(
                node.all_input_nodes
            ):
                return False
            node = node.prev
        return True

    def _changes_only_itself(
        self, node: Node, nodes: Collection[Node], inputs: frozenset[Any]
    ) -> bool:
        target = node.args[0]
        if target not in nodes or self.memory([target]) & inputs:
            return False
        changed = self.memory([target])
        later = (other for other in nodes if other > node)
        # A later reader that names the old node, and not this one, gets the changed values.
        return not any(
            a < node and self.memory([a]) & changed for n in later for a in n.all_input_nodes
        )

    def reads_alike(
        self, early: Collection[Node], own: Collection[Node], last: Node, inputs: Collection[Node]
    ) -> bool:
        """Whether nodes that `last` reads through, and its inputs, are unchanged till then."""
        memory, node = self.memory([*early, *inputs]), min(early)
        while node is not last:
            if node not in own and self.written(node) & (memory | _EVERYTHING):
                return False
            node = node.next
        return not any(read(each).in_place for each in early)

    def is_changed_after(self, last: Node, nodes: Collection[Node]) -> bool:
        """By a known operator. Backward would refuse a tensor that it had kept."""
        memory, node = self.memory(nodes), last.next
        while node.op != "output":
            if self.written(node) & memory:
                return True
            node = node.next
        return False

    def may_overwrite(self, x: Node, call: Node) -> bool:
        """Whether the graph made `x`, and nothing reads it or has kept it after `call`."""
        others = [user for user in x.users if user is not call and read(user).name not in _QUERIES]
        is_done = (
            u < call and _is_fresh(u) and not getattr(value(u), "requires_grad", True)
            for u in others
        )
        return self._owns(x) and not value(x).requires_grad and all(is_done)

    def _owns(self, x: Node) -> bool:
        if _is_fresh(x):
            return True
        source = x.args[0] if read(x).in_place and read(x).name in _POINTWISE else None
        return isinstance(source, Node) and len(source.users) == 1 and self._owns(source)

    def nobody_sees_layout(self, node: Node, order: layout.Order) -> bool:
        """Whether its result may take this order. That spreads until a result has it anyway."""
        waiting, seen = list(node.users), set()
        while waiting:
            user = waiting.pop()
            call: Call = read(user)
            if user in seen or call.name in _QUERIES:
                continue
            seen.add(user)
            is_identity = call.name.startswith("dropout") and value(user) is value(call.args[0])
            if (
                not (call.name in _BLIND or is_identity or FUSED in user.meta)
                or tensor(user) is None
            ):
                return False
            if order_of(value(user)) != order:
                waiting += user.users
        return True
