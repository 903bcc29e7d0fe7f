"""The pass in which a norm, a sum or a map takes in the elementwise nodes around it.

Those nodes are a region's steps. Its anchor is the norm or the sum, and a map has none. A region
grows forward for as long as it has a single result, and backward through the nodes that then need
not exist. The largest region that may be replaced is the candidate for a call.

Five estimates of cost, at the end of this file, decide the rest. For any region:

1. `_is_cheap_to_repeat`: a step that others read too is computed again, if that reads no more.
2. `_storing_saves_memory`: a norm returns its input too, if backward then keeps fewer tensors.

A norm's candidate always becomes a call. That of a sum or a map must pass three more:

3. `_sum_has_enough_work`, `_map_has_enough_work`: the steps outweigh a call's overhead.
4. `_keeps_input_for_nothing`: backward must not keep a large tensor where eager mode keeps none.
5. `_own_passes`, `_eager_passes`: the call reads and writes fewer whole tensors than eager mode.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from normkit._core.fusion import MOST_OPERATIONS, X
from normkit.torch._graph import calls, effects, elementwise, operations, regions, report, views
from normkit.torch._graph.calls import Call, Checked, Refused
from normkit.torch._graph.elementwise import is_elementwise
from normkit.torch._graph.regions import Region
from normkit.torch._graph.values import (
    has_known_sizes,
    is_float,
    lies_in,
    needs_gradient,
    numel_of,
    order_of,
    shape_of,
    value,
    varying_axes,
)

# Below this many elements an operator costs its call, and not its pass over memory.
_LARGE = 2**14
# On small tensors, one call costs about as much as this many of PyTorch's operators.
_STEPS_PER_CALL = 4
# A copy reads a tensor and writes another.
_PASSES_PER_COPY = 2


class _Plan(NamedTuple):
    region: Region
    call: Call
    checked: Checked

    def carry_out(self) -> Node:
        return calls.replace(self.region.nodes, self.call, self.region.stored)


def fuse_norms(graph: Graph) -> None:
    for node in [node for node in graph.nodes if calls.is_call(node)]:
        grown: Node | None = node if calls.read(node).can_grow else None
        while grown is not None:
            plan = _largest(grown, grown)
            grown = views.absorb(plan.carry_out() if plan and plan.region.steps else grown)


def fuse_sums(graph: Graph) -> None:
    for node in list(graph.nodes):
        if _is_sum(node) and _sum_has_enough_work(node):
            _carry_out_if_it_pays(_largest(node, node))


def fuse_maps(graph: Graph) -> None:
    gone: set[Node] = set()
    for node in list(graph.nodes):
        if node not in gone and _can_end_a_call(node) and _map_has_enough_work(node):
            gone |= _carry_out_if_it_pays(_largest(node, None))


def _carry_out_if_it_pays(plan: _Plan | None) -> set[Node]:
    """Makes the call of a sum or a map if that pays, and returns the nodes that have gone."""
    if plan is None or _keeps_input_for_nothing(plan) or _own_passes(plan) >= _eager_passes(plan):
        return set()
    gone = set(plan.region.nodes) - effects.survivors(plan.region.nodes)
    plan.carry_out()
    return gone


# Growing a region.


def _is_sum(node: Node) -> bool:
    name, arguments, _ = operations.read(node)
    is_read = name in ("sum", "mean", "norm") and bool(arguments)
    return is_read and has_known_sizes(node) and has_known_sizes(arguments["input"])


def _can_end_a_call(node: Node) -> bool:
    return is_elementwise(node) and is_float(node) and operations.read(node).name != "expand"


def _largest(first: Node, anchor: Node | None) -> _Plan | None:
    """Returns the plan of the largest region around `first` that may be replaced, if any may."""
    for later in reversed(list(endings(first, anchor))):
        earlier = feeding(anchor, later)
        if plan := _plan(anchor, [*later, *earlier]):
            return plan
        if earlier and (shortest := _plan(anchor, later)):
            longer = (_plan(anchor, later + earlier[:n]) for n in range(len(earlier) - 1, 0, -1))
            return next(filter(None, longer), shortest)
    return None


def endings(
    first: Node, anchor: Node | None, ignored: Collection[Node] = ()
) -> Iterator[list[Node]]:
    """Yields ever longer runs of steps from `first`, of which other nodes read only the last."""
    steps = [first] if anchor is None else []
    yield list(steps)
    waiting = set() if _is_sum(first) else set(first.users).difference(ignored)
    while waiting and len(steps) < MOST_OPERATIONS:
        waiting.remove(node := min(waiting))
        if not is_elementwise(node) or shape_of(node) != shape_of(first):
            return
        if not {first, *steps}.intersection(elementwise.tensors_of(node)):
            return  # The node takes only a dtype or a shape from the steps.
        steps.append(node)
        if not waiting and _can_end_a_call(node):
            yield list(steps)
        waiting |= node.users.keys()


def _input_of(anchor: Node) -> Node:
    if calls.is_call(anchor):
        return calls.read(anchor).x
    source: Node = operations.read(anchor).arguments["input"]
    return source


def _storable(anchor: Node | None) -> Node | None:
    """Returns the node that a norm could give as its second result, if there is one."""
    if anchor is None or not calls.is_call(anchor):
        return None
    norm = calls.read(anchor)
    if norm.fusion is None or norm.fusion.before != X:
        return None
    return operations.widened(norm.x) or norm.x


def feeding(anchor: Node | None, later: list[Node]) -> list[Node]:
    """Returns the steps to take in before the anchor and the `later` steps, the latest first."""
    waiting = {source for step in later for source in elementwise.tensors_of(step)}
    inside = set(later)
    if anchor is not None:
        waiting.add(_input_of(anchor))
        inside.add(anchor)
    shape = shape_of(later[0] if anchor is None else _input_of(anchor))
    own_operands = set() if anchor is None else set(anchor.all_input_nodes) - {_input_of(anchor)}
    waiting -= inside | own_operands
    found: list[Node] = []
    while waiting and len(found) < MOST_OPERATIONS:
        waiting.remove(node := max(waiting))
        if not is_elementwise(node) or shape_of(node) != shape:
            continue
        if node.users.keys() <= inside:
            inside.add(node)
        elif not _is_cheap_to_repeat(node):
            if node is not _storable(anchor):
                continue
            inside.add(node)
        found.append(node)
        waiting |= set(elementwise.tensors_of(node)) - inside - own_operands
    return found


def _plan(anchor: Node | None, steps: list[Node]) -> _Plan | None:
    """Returns the plan for exactly these steps, or notes on them why there is none."""
    region = Region(anchor, frozenset(steps))
    choices = [region]
    if (h := _storable(anchor)) is not None and h in region.steps:
        if h.users.keys() - region.nodes and not _is_cheap_to_repeat(h):
            choices = [region._replace(stored=h)]
        elif _storing_saves_memory(region, h):
            choices.insert(0, region._replace(stored=h))
    for choice in choices:
        try:
            call = regions.call_for(choice)
            return _Plan(choice, call, effects.check_replacement(choice.nodes, call, choice.stored))
        except Refused as reason:
            for step in steps:
                report.note_refusal(step, reason)
    return None


# The estimates of cost.


def _full_size_inputs(node: Node) -> list[Node]:
    return [each for each in elementwise.tensors_of(node) if shape_of(each) == shape_of(node)]


def _is_cheap_to_repeat(node: Node) -> bool:
    """Returns whether each reader should compute this step, from at most one large input.

    That holds for a widening cast, for `expand`, and for a step that only sums and maps read.
    """
    if operations.read(node).in_place or len(_full_size_inputs(node)) > 1:
        return False
    if operations.widened(node) is not None or operations.read(node).name == "expand":
        return True
    return any(map(_is_sum, node.users)) and all(
        _is_sum(user) or is_elementwise(user) for user in node.users
    )


def _storing_saves_memory(region: Region, h: Node) -> bool:
    """Returns whether backward could keep the norm's input `h` in the place of several tensors."""
    return needs_gradient(max(region.nodes)) and len(_full_size_inputs(h)) > 1


def _sum_has_enough_work(node: Node) -> bool:
    """Returns whether a large sum has one step before it, or a small one has two."""
    steps = len(feeding(node, [])) + _has_a_square(node)
    return steps >= (1 if numel_of(_input_of(node)) >= _LARGE else 2)


def _has_a_square(total: Node) -> bool:
    """Returns whether the sum is a 2-norm, whose square counts as a step."""
    return operations.read(total).name == "norm"


def _map_has_enough_work(first: Node) -> bool:
    """Returns whether a map would have several steps, and be large or a part of a norm."""
    *_, later = endings(first, None)
    steps = [*later, *feeding(None, later)]
    work = len(steps) + sum(map(_is_slow_in_pytorch, steps))
    return work > 1 and (numel_of(first) >= _LARGE or _is_like_a_norm(steps))


def _is_slow_in_pytorch(step: Node) -> bool:
    """Returns whether the step's arithmetic costs PyTorch as much as one more pass over memory."""
    return operations.read(step).name == "gelu_tanh" and value(step).device.type == "cpu"


def _is_like_a_norm(steps: list[Node]) -> bool:
    """Returns whether the steps apply small tensors to a larger one, as a norm's last half does.

    Steps whose own result is broadcast over a still larger tensor do not count.
    """
    last = max(steps)
    shape = shape_of(last)
    if len(varying_axes(shape, len(shape))) < 2:
        return False
    if any(is_elementwise(user) and shape_of(user) != shape for user in last.users):
        return False
    inputs = {each for step in steps for each in elementwise.tensors_of(step)} - set(steps)
    full_size = [each for each in inputs if shape_of(each) == shape]
    return len(full_size) < len(inputs) and (len(full_size) == 1 or len(steps) >= _STEPS_PER_CALL)


def _keeps_input_for_nothing(plan: _Plan) -> bool:
    """Returns whether the call would keep x for backward, where eager mode keeps nothing large.

    That is so if no gradient reads a large input. Eager mode does keep the result of a last ReLU.
    """
    region, call, _ = plan
    is_linear = needs_gradient(max(region.nodes)) and not regions.backward_reads_elements(call)
    return is_linear and call.fusion is not None and call.fusion.after.primitive != "relu"


def _eager_passes(plan: _Plan) -> int:
    """Counts the reads and writes of whole tensors that PyTorch makes for a sum or a map."""
    anchor, all_steps, _ = plan.region
    steps = [step for step in all_steps if operations.read(step).name != "expand"]
    reads = sum(len(_full_size_inputs(step)) for step in steps)
    in_steps = reads + len(steps) + sum(map(_is_slow_in_pytorch, steps))
    return in_steps if anchor is None else in_steps + 1 + _has_a_square(anchor)


def _own_passes(plan: _Plan) -> int:
    """Counts the same for the call, which copies each tensor that lies in another order than x."""
    region, call, (op, specs) = plan
    tensors = [node for node in call.tensors.values() if shape_of(node) == shape_of(call.x)]
    if call.reduction is None:  # A map also writes a whole tensor.
        tensors.append(max(region.nodes))
    order = order_of(call.x)
    is_readable = op.collapse(specs, order) is not None
    copies = [node for node in tensors if not (is_readable and lies_in(node, order))]
    return len(tensors) + _PASSES_PER_COPY * len(copies)
