"""The pass in which a norm, a sum or a map takes in the elementwise nodes around it.

There is one rule. A region grows forward for as long as it has a single result, and backward
through the nodes that then need not exist. The largest region that may be replaced is the call.
"""

import math
from collections.abc import Iterator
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
    order_of,
    shape_of,
    value,
    varying_axes,
)

# Below this many elements an operator costs its call, and not its pass over memory.
_LARGE = 2**14
_MANY_STEPS = 4  # One call costs about as much as these do on small tensors.


class _Plan(NamedTuple):
    region: Region
    call: Call
    checked: Checked

    def carry_out(self) -> Node:
        return calls.replace(self.region.nodes, self.call, self.region.stored)


def fuse_norms(graph: Graph) -> None:
    for node in [node for node in graph.nodes if calls.is_call(node)]:
        grown: Node | None = node if calls.read(node).fusion is not None else None
        while grown is not None:
            plan = _largest(grown, grown)
            grown = views.absorb(plan.carry_out() if plan and plan.region.steps else grown)


def fuse_sums(graph: Graph) -> None:
    for node in list(graph.nodes):
        if _is_sum(node) and _sum_may_pay(node):
            _carry_out_if_it_pays(_largest(node, node))


def fuse_maps(graph: Graph) -> None:
    gone: set[Node] = set()
    for node in list(graph.nodes):
        if node not in gone and _can_end_a_call(node) and _map_may_pay(node):
            gone |= _carry_out_if_it_pays(_largest(node, None))


def _is_sum(node: Node) -> bool:
    name, arguments, _ = operations.read(node)
    is_read = name in ("sum", "mean", "norm") and bool(arguments)
    return is_read and has_known_sizes(node) and has_known_sizes(arguments["input"])


def _can_end_a_call(node: Node) -> bool:
    return is_elementwise(node) and is_float(node) and operations.read(node).name != "expand"


def _largest(first: Node, anchor: Node | None) -> _Plan | None:
    for later in reversed(list(_endings(first, anchor))):
        earlier = _feeding(anchor, later)
        if plan := _plan(anchor, [*later, *earlier]):
            return plan
        if earlier and (shortest := _plan(anchor, later)):
            longer = (_plan(anchor, later + earlier[:n]) for n in range(len(earlier) - 1, 0, -1))
            return next(filter(None, longer), shortest)
    return None


def _endings(first: Node, anchor: Node | None) -> Iterator[list[Node]]:
    """Ever longer runs of steps from `first`, in which others read only the last."""
    steps = [first] if anchor is None else []
    yield list(steps)
    waiting = set() if _is_sum(first) else set(first.users)
    while waiting and len(steps) < MOST_OPERATIONS:
        waiting.remove(node := min(waiting))
        if not is_elementwise(node) or shape_of(node) != shape_of(first):
            return
        if not {first, *steps}.intersection(elementwise.tensors_of(node)):
            return  # It only takes a dtype or a shape from them.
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
    """The node that a norm could return as its second result."""
    if anchor is None or not calls.is_call(anchor):
        return None
    norm = calls.read(anchor)
    if norm.fusion is None or norm.fusion.before != X:
        return None
    return operations.widened(norm.x) or norm.x


def _feeding(anchor: Node | None, later: list[Node]) -> list[Node]:
    """The steps before these that are worth taking in, the latest first."""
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
        elif not _is_cheaper_again(node):
            if node is not _storable(anchor):
                continue
            inside.add(node)
        found.append(node)
        waiting |= set(elementwise.tensors_of(node)) - inside - own_operands
    return found


def _full_size_inputs(node: Node) -> list[Node]:
    return [each for each in elementwise.tensors_of(node) if shape_of(each) == shape_of(node)]


def _is_cheaper_again(node: Node) -> bool:
    """Whether each of its readers should compute it, which reads no more than reading it does."""
    if operations.read(node).in_place or len(_full_size_inputs(node)) > 1:
        return False
    if operations.widened(node) is not None or operations.read(node).name == "expand":
        return True
    return any(map(_is_sum, node.users)) and all(
        _is_sum(user) or is_elementwise(user) for user in node.users
    )


def _plan(anchor: Node | None, steps: list[Node]) -> _Plan | None:
    region = Region(anchor, frozenset(steps))
    choices = [region]
    if (h := _storable(anchor)) is not None and h in region.steps:
        if h.users.keys() - region.nodes and not _is_cheaper_again(h):
            choices = [region._replace(stored=h)]
        elif needs_gradient(max(region.nodes)) and len(_full_size_inputs(h)) > 1:
            choices.insert(0, region._replace(stored=h))  # Backward then keeps one tensor, not two.
    for choice in choices:
        try:
            call = regions.call_for(choice)
            return _Plan(choice, call, effects.check_replacement(choice.nodes, call, choice.stored))
        except Refused as reason:
            for step in steps:
                report.note_refusal(step, reason)
    return None


def _sum_may_pay(node: Node) -> bool:
    """The square within a 2-norm counts as a step."""
    steps = len(_feeding(node, [])) + (1 if operations.read(node).name == "norm" else 0)
    return steps >= (1 if math.prod(shape_of(_input_of(node))) >= _LARGE else 2)


def _map_may_pay(first: Node) -> bool:
    """A quick look, since most elementwise nodes stand alone or are small."""
    *_, later = _endings(first, None)
    steps = [*later, *_feeding(None, later)]
    passes = len(steps) + sum(map(_is_slow_in_pytorch, steps))
    return passes > 1 and (math.prod(shape_of(first)) >= _LARGE or _is_like_a_norm(steps))


def _is_slow_in_pytorch(step: Node) -> bool:
    """Whether its arithmetic costs PyTorch more than a further pass would, unlike a kernel."""
    return operations.read(step).name == "gelu_tanh" and value(step).device.type == "cpu"


def _is_like_a_norm(steps: list[Node]) -> bool:
    """Whether they apply small tensors to a larger one, and are not themselves applied so."""
    last = max(steps)
    shape = shape_of(last)
    if len(varying_axes(shape, len(shape))) < 2:
        return False
    if any(is_elementwise(user) and shape_of(user) != shape for user in last.users):
        return False
    inputs = {each for step in steps for each in elementwise.tensors_of(step)} - set(steps)
    full_size = [each for each in inputs if shape_of(each) == shape]
    return len(full_size) < len(inputs) and (len(full_size) == 1 or len(steps) >= _MANY_STEPS)


def _carry_out_if_it_pays(plan: _Plan | None) -> set[Node]:
    """Returns the nodes that have gone."""
    if plan is None or not _saves_a_pass(plan):
        return set()
    gone = set(plan.region.nodes) - effects.survivors(plan.region.nodes)
    plan.carry_out()
    return gone


def _saves_a_pass(plan: _Plan) -> bool:
    """It counts the reads and writes of whole tensors."""
    region, call, (op, specs) = plan
    is_linear = needs_gradient(max(region.nodes)) and not regions.backward_reads_elements(call)
    if is_linear and call.fusion is not None and call.fusion.after.primitive != "relu":
        return False  # The call would keep x for nothing.
    shape, order = shape_of(call.x), order_of(call.x)
    steps = [step for step in region.steps if operations.read(step).name != "expand"]
    eager = sum(len(_full_size_inputs(step)) + 1 for step in steps)
    eager += sum(map(_is_slow_in_pytorch, steps))
    inputs = [node for node in call.tensors.values() if shape_of(node) == shape]
    is_readable = op.collapse(specs, order) is not None
    copies = [node for node in inputs if not (is_readable and lies_in(node, order))]
    own = len(inputs) + 2 * len(copies)
    if call.reduction is not None:
        return own < eager + (2 if call.reduction.name == "norm" else 1)
    changes_layout = not is_readable or not lies_in(max(region.nodes), order)
    return own + (3 if changes_layout else 1) < eager
