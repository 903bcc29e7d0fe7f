"""Finds out whether a program could tell that nodes have moved, gone, or been written over.

`observation.py` finds what each node does. One that it cannot run is unknown: it may write to all
that it can reach, keep it, or switch a mode. Any two inputs of a graph may overlap.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from normkit._core import layout
from normkit.torch._graph import calls, observation, operations
from normkit.torch._graph.calls import Call, Checked, Refused
from normkit.torch._graph.observation import Effects
from normkit.torch._graph.values import (
    MAY_BE_AN_INPUT,
    NAME,
    UPDATED,
    dtype_of,
    is_float,
    lies_in,
    needs_gradient,
    shape_of,
    value,
)

_OUTSIDE = "memory that the graph did not allocate"
_INPUTS = "placeholder", "get_attr"


def why_not_understood(graph: Graph) -> str | None:
    """Returns the reason why no pass may touch this graph, if there is one."""
    names = {operations.spelled_name(node) for node in graph.nodes if node.op not in _INPUTS}
    if any(map(_changes_metadata, names)):
        return "the graph reshapes a tensor in place"
    if any(name.endswith("enter_dual_level") for name in names):
        return "the graph starts forward-mode differentiation"  # No call would notice that.
    return None


def _changes_metadata(name: str) -> bool:
    """Returns whether the operation changes a tensor's shape or flags in place.

    After such an operation, a fake tensor no longer shows what the earlier nodes saw.
    """
    name = name.partition(".")[0]
    if not name.endswith("_") or name.endswith("__") or not hasattr(torch.ops.aten, name):
        return False
    operators = getattr(torch.ops.aten, name)
    tags = [tag for each in operators.overloads() for tag in getattr(operators, each).tags]
    return torch.Tag.inplace_view in tags or name == "requires_grad_"


def _known_effects(node: Node) -> Effects[Node] | None:
    """Returns the node's effects, or None. A node that a pass has made declares its own."""
    if calls.is_call(node):
        return Effects(writes=calls.read(node).updated)
    if MAY_BE_AN_INPUT in node.meta:
        return Effects(aliases=node.all_input_nodes)
    is_declared = NAME in node.meta or operations.read(node).name == "result"
    if is_declared or is_query(node) or node.op in _INPUTS:
        return Effects(writes=node.meta.get(UPDATED, ()))
    return observation.effects_of(node)


def is_unknown(node: Node) -> bool:
    return _known_effects(node) is None


def is_fresh(node: Node) -> bool:
    """Returns whether the node's result is new memory."""
    found = _known_effects(node)
    gives_no_tensor = is_query(node) or (value(node) is None and NAME not in node.meta)
    return found is not None and not (found.aliases or gives_no_tensor or node.op in _INPUTS)


def is_query(node: Node) -> bool:
    """Returns whether the node gives a number, such as a size, and no tensor."""
    name = operations.read(node).name
    return name in operations.QUERIES or name == "number"


def is_pure(node: Node) -> bool:
    """Returns whether the node only computes its result, and the same one for the same inputs."""
    found = _known_effects(node)
    return found is not None and not found.writes and not found.draws


def shared_with(node: Node) -> Sequence[Node]:
    """Returns the inputs whose memory the node's result may share."""
    found = _known_effects(node)
    return node.all_input_nodes if found is None else found.aliases


def _origins(nodes: Iterable[Node]) -> set[Node]:
    """Returns these nodes, and all that they may be views of."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += shared_with(node)
    return found


def _memory(nodes: Iterable[Node]) -> set[object]:
    """Returns names for the nodes' memory. Two tensors may overlap if they share a name."""
    origins = [node for node in _origins(nodes) if not _is_a_size(node)]
    is_outside = any(node.op in _INPUTS or is_unknown(node) for node in origins)
    return {*origins, _OUTSIDE} if is_outside else {*origins}


def _is_a_size(node: Node) -> bool:
    return is_query(node) or (node.op in _INPUTS and not isinstance(value(node), Tensor))


def written(node: Node) -> Sequence[Node]:
    """Returns the inputs that the node may change."""
    if node.op == "output":
        return []
    found = _known_effects(node)
    return node.all_input_nodes if found is None else found.writes


def _readers(nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """Yields each of the nodes and of their views, paired with each of its users."""
    seen, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            for user in node.users:
                yield node, user
                if node in shared_with(user):
                    waiting.append(user)


def is_written(node: Node) -> bool:
    return any(alias in written(user) for alias, user in _readers([node]))


def may_write_to_inputs(node: Node) -> bool:
    """Returns whether the node may change memory that the graph did not allocate."""
    return _OUTSIDE in _memory(written(node))


def may_change_between(node: Node, first: Node, last: Node) -> bool:
    """Returns whether anything from `first` to just before `last` may change the node's memory."""
    targets = [target for each in _between(first, last.prev) for target in written(each)]
    return bool(_memory(targets) & _memory([node]))


def may_switch_modes_between(first: Node, last: Node) -> bool:
    """Returns whether an unknown node runs from `first` to just before `last`."""
    return any(map(is_unknown, _between(first, last.prev)))


def reaches_the_caller(node: Node) -> bool:
    return any(user.op == "output" for _, user in _readers([node]))


def is_exposed(node: Node) -> bool:
    """Returns whether code outside the graph may hold the node's memory."""
    is_given_out = any(is_unknown(user) for _, user in _readers(_origins([node])))
    return is_given_out or _OUTSIDE in _memory([node])


def is_observable(node: Node) -> bool:
    """Returns whether the caller or a hook could ask for the node's gradient."""
    return needs_gradient(node) and any(is_unknown(user) for _, user in _readers([node]))


def must_be_one_tensor(node: Node) -> bool:
    """Returns whether something could tell if some of the node's readers got a copy.

    The caller and unknown code can see aliases and gradients. A change would be missed by a view,
    and by any later reader that does not name the changed tensor.
    """
    readers = list(_readers([node]))
    if any(is_unknown(user) for _, user in readers):
        return True
    has_view = any(
        alias in shared_with(user) and alias not in written(user) for alias, user in readers
    )
    changes = [(alias, user) for alias, user in readers if alias in written(user)]
    return any(has_view or user < max(alias.users) for alias, user in changes)


def has_no_other_name(node: Node, reader: Node) -> bool:
    """Returns whether the graph made this tensor, and only `reader` can still reach it."""
    for user in node.users:
        is_done = user < reader and (is_fresh(user) or is_query(user))
        if user is not reader and not is_done and operations.read(user).name != "size":
            return False
    if any(map(is_unknown, _between(node, reader))):
        return False  # That node may switch modes, and autograd may then hold the tensor.
    operation = operations.read(node)
    if operation.in_place and isinstance(target := operation.arguments.get("input"), Node):
        return has_no_other_name(target, node)
    return is_fresh(node)


def _between(first: Node, last: Node) -> Iterator[Node]:
    """Yields the nodes from `first` to `last`, including both."""
    while first is not last:
        yield first
        first = first.next
    yield last


def survivors(nodes: Collection[Node], stored: Node | None = None) -> set[Node]:
    """Returns the nodes that others read, and that so stay beside a call that stands for all."""
    found: set[Node] = set()
    for node in sorted(nodes, reverse=True)[1:]:
        if node is not stored and any(u in found or u not in nodes for u in node.users):
            found.add(node)
    return found


def check_replacement(nodes: Collection[Node], call: Call, stored: Node | None = None) -> Checked:
    """Raises `Refused` unless `calls.replace` with these arguments keeps the graph's meaning."""
    checked = calls.check(call)
    last, staying = max(nodes), survivors(nodes, stored)
    for node in nodes:
        operation = operations.read(node)
        if operation.in_place and (
            node in staying or not has_no_other_name(operation.arguments["input"], node)
        ):
            raise Refused("it changes a tensor that something else can read")
    bypassed = staying if stored is None else {*staying, stored}
    if any(map(is_observable, bypassed)):
        raise Refused("the gradient of one of its values can be observed")
    if stored is not None:
        readers = [user for user in stored.users if user in staying or user not in nodes]
        if any(user < last for user in readers):
            raise Refused("its input is read before the call")
    check_moving(nodes, call)
    if needs_gradient(last):
        _check_kept(nodes, call, checked, stored)
    return checked


def check_moving(nodes: Collection[Node], call: Call | None = None) -> None:
    """Raises `Refused` unless the work of all the nodes may move to the place of the last.

    `call` is needed if one of the nodes updates running statistics.
    """
    read: list[Node] = []
    has_updated = False
    for node in _between(min(nodes), max(nodes)):
        sources = [source for source in node.all_input_nodes if source not in nodes]
        if call and has_updated and any(_may_be_statistics(source, call) for source in sources):
            raise Refused("its running statistics may be read between its steps")
        if node in nodes:
            read += [*sources, node]  # The call computes the node again, without any change to it.
            has_updated = has_updated or (calls.is_call(node) and bool(call and call.updated))
        elif is_unknown(node):
            raise Refused(f"{operations.spelled_name(node)} runs between its steps")
        elif (targets := written(node)) and _memory(targets) & _memory(read):
            raise Refused("another operator may change one of its values between its steps")


def _may_be_statistics(node: Node, call: Call) -> bool:
    """Returns whether the node may share memory with the call's running statistics.

    Any input of the graph may, unless it is a parameter, a scalar or of x's shape.
    """
    origins = _origins([node])
    return not origins.isdisjoint(_origins(call.updated)) or any(
        _is_data(origin) and shape_of(origin) not in ((), shape_of(call.x)) for origin in origins
    )


def _is_data(node: Node) -> bool:
    """Returns whether the node is a float tensor from outside the graph, and no parameter."""
    is_foreign = node.op in _INPUTS or is_unknown(node)
    return is_foreign and is_float(node) and not isinstance(value(node), nn.Parameter)


def _check_kept(nodes: Collection[Node], call: Call, checked: Checked, stored: Node | None) -> None:
    """Raises `Refused` if a later node may change a tensor that the call keeps for backward.

    Autograd refuses such a tensor, and the call may keep other tensors than eager mode does.
    """
    last = max(nodes)
    named = {**call.tensors, "y": last, "total": stored}
    kept = {node for name in checked.kept() if (node := named[name]) is not None}
    if operations.read(last).name == "relu":  # PyTorch keeps a ReLU's result too.
        kept.discard(last)
    if call.is_native:
        anchor = next((node for node in nodes if calls.is_call(node)), None)
        x = call.x if anchor is None else calls.read(anchor).x
        # Of any other input, some of PyTorch's norms keep a contiguous or a wider copy.
        if lies_in(x, layout.contiguous_order(shape_of(x))) and dtype_of(x).itemsize > 2:
            kept.discard(x)
    check_unchanged(kept, nodes)


def check_unchanged(kept: set[Node], nodes: Collection[Node]) -> None:
    """Raises `Refused` if a node after all `nodes` may change a tensor that those keep."""
    last = max(nodes)
    origins = _origins(kept - set(nodes)) | (kept & set(nodes))
    is_changed = any(user > last and alias in written(user) for alias, user in _readers(origins))
    if not is_changed and any(map(_is_data, origins)):
        inputs = filter(_is_data, last.graph.find_nodes(op="placeholder"))
        is_changed = any(
            user > last and _changes_in_place(user) and alias in written(user)
            for alias, user in _readers(inputs)
        )
    if is_changed:
        raise Refused("a tensor that its backward pass needs may be changed later")


def _changes_in_place(node: Node) -> bool:
    """Returns whether the node is known to write, and not just to its running statistics."""
    return not is_unknown(node) and (operations.read(node).in_place or value(node) is None)
