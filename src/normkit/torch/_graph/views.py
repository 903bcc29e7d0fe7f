"""A norm over the last axis, between a view and its inverse, is a norm of the tensor itself."""

import dataclasses

from torch.fx import Node

from normkit import _ops
from normkit.torch._graph import calls, effects, operations
from normkit.torch._graph.calls import Call, Refused
from normkit.torch._graph.values import has_known_sizes, lies_in, order_of, sizes_of


def absorb(node: Node) -> Node | None:
    """Replaces the call and the two views by one call, and returns that, if it can."""
    call = calls.read(node)
    if not issubclass(call.operator, _ops.LayerNorm) or call.stores or len(node.users) != 1:
        return None
    (back,) = node.users
    there = operations.read(call.x)
    if there.name not in _RULES or operations.read(back).name != there.name:
        return None
    source = there.arguments.get("input")
    if operations.read(back).arguments.get("input") is not node or not isinstance(source, Node):
        return None
    if not has_known_sizes(source) or not has_known_sizes(back):
        return None
    has_groups = call.attributes.get("groups", 1) != 1
    is_last_axis = call.channel_axes == (len(sizes_of(node)) - 1,) and not has_groups
    if not is_last_axis or sizes_of(source) != sizes_of(back) or not lies_in(back, order_of(back)):
        return None
    if (wider := _RULES[there.name](call, back)) is None:
        return None
    tensors = {**call.tensors, "x": source}
    wider = dataclasses.replace(wider, tensors=tensors, order=order_of(back), is_native=False)
    try:
        effects.check_replacement([call.x, node, back], wider)
    except Refused:
        return None
    return calls.replace([call.x, node, back], wider)


def _over_another_axis(call: Call, back: Node) -> Call | None:
    there, inverse = (operations.read(each).arguments["dims"] for each in (call.x, back))
    if [there[axis] for axis in inverse] != sorted(there):
        return None
    if any(not set(axes) <= set(call.channel_axes) for axes in call.operand_axes.values()):
        return None
    return dataclasses.replace(
        call,
        attributes={**call.attributes, "channel_axis": there[-1]},
        channel_axes=(there[-1],),
        operand_axes={n: tuple(there[a] for a in axes) for n, axes in call.operand_axes.items()},
    )


def _in_groups(call: Call, back: Node) -> Call | None:
    """Returns the call as a norm in groups, if the view splits the last axis in two."""
    split, whole = sizes_of(call.x), sizes_of(back)
    if call.operand_axes or len(split) != len(whole) + 1 or split[:-2] != whole[:-1] or not whole:
        return None
    if not isinstance(groups := split[-2], int):
        return None
    return dataclasses.replace(
        call,
        attributes={**call.attributes, "channel_axis": None, "groups": groups},
        channel_axes=(len(whole) - 1,),
    )


_RULES = {"permute": _over_another_axis, "reshape": _in_groups}
