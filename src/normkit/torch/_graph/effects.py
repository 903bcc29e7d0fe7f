"""Who could tell that nodes have moved, have gone, or have been written over.

Only what is known to be harmless passes. A node without a canonical name may write to all that it
can reach, keep it, or switch a mode. Any two inputs of a graph may overlap.
"""

from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn
from torch.fx import Graph, Node

from normkit._core import layout
from normkit.torch._graph import calls, operations
from normkit.torch._graph.calls import Call, Checked, Refused
from normkit.torch._graph.values import dtype_of, is_float, lies_in, needs_gradient, shape_of, value

_OUTSIDE = "memory that the graph did not allocate"
_INPUTS = "placeholder", "get_attr"
_RESHAPE_IN_PLACE = (
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "detach_", "requires_grad_"),
)


def is_understood(graph: Graph) -> bool:
    """After a reshape in place, a fake tensor no longer shows what the earlier nodes saw."""
    return not any(operations.spelled_name(node) in _RESHAPE_IN_PLACE for node in graph.nodes)


def is_unknown(node: Node) -> bool:
    return node.op not in _INPUTS and not operations.read(node).name


def is_fresh(node: Node) -> bool:
    operation = operations.read(node)
    if operation.name == "to" and operation.arguments:  # Those that do nothing are gone by now.
        return bool(value(node).dtype != value(operation.arguments["input"]).dtype)
    return operation.name in operations.FRESH and not operation.in_place


def is_query(node: Node) -> bool:
    name = operations.read(node).name
    return name in operations.QUERIES or name == "number"


def _shared_with(node: Node) -> list[Node]:
    """The inputs whose memory its result may be."""
    if is_fresh(node) or is_query(node):
        return []
    source = operations.read(node).arguments.get("input")
    return [source] if isinstance(source, Node) else node.all_input_nodes


def _origins(nodes: Iterable[Node]) -> set[Node]:
    """These nodes, and all that they may be views of."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += _shared_with(node)
    return found


def _memory(nodes: Iterable[Node]) -> set[object]:
    """Two nodes may overlap if their memories have a member in common."""
    origins = [node for node in _origins(nodes) if not _is_a_size(node)]
    is_outside = any(node.op in _INPUTS or is_unknown(node) for node in origins)
    return {*origins, _OUTSIDE} if is_outside else {*origins}


def _is_a_size(node: Node) -> bool:
    return is_query(node) or (node.op in _INPUTS and not isinstance(value(node), Tensor))


def written(node: Node) -> list[Node]:
    """The inputs that it may change."""
    operation = operations.read(node)
    if node.op == "output":
        return []
    if is_unknown(node):
        return node.all_input_nodes
    if calls.is_call(node):
        return calls.read(node).updated
    if operation.in_place:
        return _shared_with(node)
    names = ("running_mean", "running_var") if operation.arguments.get("training") else ()
    return [operation.arguments[name] for name in names if name in operation.arguments]


def _readers(nodes: Iterable[Node]) -> Iterator[tuple[Node, Node]]:
    """Each of the nodes and of their views, with each user of it."""
    seen, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            for user in node.users:
                yield node, user
                if node in _shared_with(user):
                    waiting.append(user)


def is_written(node: Node) -> bool:
    return any(alias in written(user) for alias, user in _readers([node]))


def may_write_to_inputs(node: Node) -> bool:
    """To those of the graph."""
    return _OUTSIDE in _memory(written(node))


def may_change_between(node: Node, first: Node, last: Node) -> bool:
    """Whether anything from `first` to just before `last` may write to its memory."""
    targets = [target for each in _between(first, last.prev) for target in written(each)]
    return bool(_memory(targets) & _memory([node]))


def may_switch_modes_between(first: Node, last: Node) -> bool:
    """From `first` to just before `last`."""
    return any(map(is_unknown, _between(first, last.prev)))


def reaches_the_caller(node: Node) -> bool:
    return any(user.op == "output" for _, user in _readers([node]))


def is_observable(node: Node) -> bool:
    """Whether the caller or a hook could ask for its gradient, and so needs all of it."""
    return needs_gradient(node) and any(is_unknown(user) for _, user in _readers([node]))


def must_be_one_tensor(node: Node) -> bool:
    """Whether something could tell if some of its readers got a copy.

    The caller and unknown code can see aliases and gradients, and a view would miss a change.
    """
    readers = list(_readers([node]))
    if any(is_unknown(user) for _, user in readers):
        return True
    has_view = any(
        alias in _shared_with(user) and not operations.read(user).in_place
        for alias, user in readers
    )
    return has_view and any(alias in written(user) for alias, user in readers)


def has_no_other_name(node: Node, reader: Node) -> bool:
    """Whether the graph made this tensor, and only `reader` can still reach it."""
    for user in node.users:
        is_done = user < reader and (is_fresh(user) or is_query(user))
        if user is not reader and not is_done and operations.read(user).name != "size":
            return False
    if any(map(is_unknown, _between(node, reader))):
        return False  # It may have switched modes, and autograd may then hold the tensor.
    operation = operations.read(node)
    if operation.in_place and isinstance(target := operation.arguments.get("input"), Node):
        return has_no_other_name(target, node)
    return is_fresh(node)


def _between(first: Node, last: Node) -> Iterator[Node]:
    """With both."""
    while first is not last:
        yield first
        first = first.next
    yield last


def survivors(nodes: Collection[Node], stored: Node | None = None) -> set[Node]:
    """Those that stay in the graph beside a call that stands for all, since others read them."""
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
    _check_moving(nodes, call)
    if needs_gradient(last):
        _check_kept(nodes, call, checked, stored)
    return checked


def _check_moving(nodes: Collection[Node], call: Call) -> None:
    """The call does at the last node what each of them did in its own place."""
    read: list[Node] = []
    has_updated = False
    for node in _between(min(nodes), max(nodes)):
        sources = [source for source in node.all_input_nodes if source not in nodes]
        if has_updated and any(_may_be_statistics(source, call) for source in sources):
            raise Refused("its running statistics may be read between its steps")
        if node in nodes:
            read += sources
            has_updated = has_updated or (calls.is_call(node) and bool(call.updated))
        elif is_unknown(node):
            raise Refused(f"{operations.spelled_name(node)} runs between its steps")
        elif (targets := written(node)) and _memory(targets) & _memory(read):
            raise Refused("another operator may change one of its inputs between its steps")


def _may_be_statistics(node: Node, call: Call) -> bool:
    """Another input of the graph may be, unless it is a parameter, a number or as large as x."""
    origins = _origins([node])
    return not origins.isdisjoint(_origins(call.updated)) or any(
        _is_data(origin) and shape_of(origin) not in ((), shape_of(call.x)) for origin in origins
    )


def _is_data(node: Node) -> bool:
    is_foreign = node.op in _INPUTS or is_unknown(node)
    return is_foreign and is_float(node) and not isinstance(value(node), nn.Parameter)


def _check_kept(nodes: Collection[Node], call: Call, checked: Checked, stored: Node | None) -> None:
    """Backward refuses a tensor that has changed, and the call may keep others than eager does."""
    last = max(nodes)
    named = {**call.tensors, "y": last, "total": stored}
    kept = {node for name in checked.kept() if (node := named[name]) is not None}
    if operations.read(last).name == "relu":  # PyTorch keeps these too.
        kept.discard(last)
    if call.is_native:
        anchor = next((node for node in nodes if calls.is_call(node)), None)
        x = call.x if anchor is None else calls.read(anchor).x
        # Of any other input, some of PyTorch's norms keep a contiguous or a wider copy.
        if lies_in(x, layout.contiguous_order(shape_of(x))) and dtype_of(x).itemsize > 2:
            kept.discard(x)
    origins = _origins(kept - set(nodes)) | (kept & set(nodes))
    is_changed = any(user > last and alias in written(user) for alias, user in _readers(origins))
    if not is_changed and any(map(_is_data, origins)):
        inputs = filter(_is_data, last.graph.find_nodes(op="placeholder"))
        is_changed = any(
            user > last and operations.read(user).in_place and alias in written(user)
            for alias, user in _readers(inputs)
        )
    if is_changed:
        raise Refused("a tensor that its backward pass needs may be changed later")
