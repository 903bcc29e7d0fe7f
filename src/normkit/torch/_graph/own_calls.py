"""This pass turns normkit's custom operators into calls, which can take their neighbours in."""

import dataclasses
from typing import Any

from torch.fx import Graph, Node

from normkit import _ops
from normkit._core.fusion import TENSORS
from normkit._ops import roles
from normkit._ops.chained import STEP_FIELDS, Chained
from normkit.torch._graph import calls, operations
from normkit.torch._graph.calls import Call, Refused
from normkit.torch._graph.values import dtype_of, has_known_sizes, hint, order_of, shape_of
from normkit.torch._kernels import custom_ops


def recognize_own_calls(graph: Graph) -> None:
    for node in list(graph.nodes):
        if registered := custom_ops.registered_as(node.target):
            _recognize(node, registered)


def _recognize(node: Node, registered: custom_ops.Registered) -> None:
    parsed: Any = registered.parse(node.args)
    tensors = parsed.arrays
    if not node.users or not all(map(has_known_sizes, tensors.values())):
        return
    y, *updates = sorted(node.users)
    if y.args[1:] != (0,) or parsed.order is not None or parsed.dtype != dtype_of(tensors["x"]):
        return
    hinted = {n: a if n in STEP_FIELDS else hint(a) for n, a in parsed.attributes.items()}
    op = registered.record(**hinted)
    if isinstance(op, _ops.Map) or (isinstance(op, Chained) and op.expressions.stores):
        return
    call = Call(
        operator=registered.record,
        tensors=tensors,
        attributes=parsed.attributes,
        dtype=dtype_of(y),
        order=order_of(y),
        is_native=True,
    )
    if isinstance(op, Chained):
        call = _with_expressions(call, op)
    try:
        calls.check(call)
    except Refused:
        return  # It runs as the custom operator.
    for update in updates:  # The call does what `primitives.assign` has done.
        (values,) = update.users
        (assignment,) = values.users
        for each in assignment, *assignment.all_input_nodes, update:
            node.graph.erase_node(each)
    calls.replace([node, y], call)


def _with_expressions(call: Call, op: Chained) -> Call:
    """Moves the steps around the norm from the attributes to the fields that passes read."""
    x = shape_of(call.x)
    channel_axes = tuple(op.channel_axes(len(x)))
    operand_axes = {
        slot: tuple(axis for axis in roles.axes_of(role, len(x), channel_axes) if x[axis] != 1)
        for slot, role in zip(TENSORS, op.tensor_roles, strict=False)
    }
    own = {name: given for name, given in call.attributes.items() if name not in STEP_FIELDS}
    if "axis" in own:
        own["axis"] = operations.settled(own["axis"])
    return dataclasses.replace(
        call,
        attributes=own,
        channel_axes=channel_axes,
        fusion=op.expressions,
        operand_axes=operand_axes,
        numbers=op.number_values,
        steps=tuple(op.activations),
    )
