"""The pass that turns normkit's custom operators into calls, which can take their neighbours in."""

import dataclasses
from typing import Any

from torch.fx import Graph, Node

from normkit._core import expression
from normkit._core.fusion import Fusion
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._ops.fused import NUMBERS, TENSORS
from normkit._ops.operator import Operator
from normkit._ops.rows import OverChannels
from normkit.torch._graph import calls, operations
from normkit.torch._graph.calls import Call, Refused
from normkit.torch._graph.regions import substitute
from normkit.torch._graph.values import dtype_of, has_known_sizes, hint, order_of, shape_of
from normkit.torch._kernels import custom_ops
from normkit.torch._operators.arguments import dtype_name

_STEPS = "activation", "gate_first", "rounds_after"


def recognize_own_calls(graph: Graph) -> None:
    for node in list(graph.nodes):
        if registered := custom_ops.registered_as(node.target):
            _recognize(node, registered)


def _recognize(node: Node, registered: custom_ops.Registered) -> None:
    parsed: Any = registered.parse(node.args)
    tensors = parsed.arrays
    if "residual" in tensors or not node.users or not all(map(has_known_sizes, tensors.values())):
        return
    y, *updates = sorted(node.users)
    if y.args[1:] != (0,) or parsed.order is not None or parsed.dtype != dtype_of(tensors["x"]):
        return
    op = registered.record(**hint(parsed.attributes))
    call = Call(
        operator=registered.record,
        tensors=tensors,
        attributes=parsed.attributes,
        dtype=dtype_of(y),
        order=order_of(y),
        is_native=True,
    )
    if isinstance(op, OverChannels):
        call = dataclasses.replace(call, channel_axes=tuple(op.axes(len(shape_of(y)))))
    try:
        if call.operator in calls.FUSED and "lengths" not in tensors:
            call = _with_fusion(call, op)
        calls.check(call)
    except Refused:
        return  # It runs as the custom operator.
    for update in updates:  # `primitives.assign`, which the call does itself.
        (values,) = update.users
        (assignment,) = values.users
        for each in assignment, *assignment.all_input_nodes, update:
            node.graph.erase_node(each)
    calls.replace([node, y], call)


def _with_fusion(call: Call, op: Operator) -> Call:
    """The keywords, as the expressions that they stand for."""
    x = shape_of(call.x)
    specs = calls.check(call).specs
    before, after, _ = fusion = op.fusion(specs, dtype_name(call.dtype))
    operands = [name for name in fusion.operands if name in specs and name != "x"]
    renamed = dict(zip(operands, TENSORS, strict=False)) | dict(
        zip(op.numbers, NUMBERS, strict=False)
    )
    operand_axes = {}
    for name in operands:
        role = op.role(name, specs)
        axes = call.channel_axes if role == CHANNELS else (0, *call.channel_axes)
        every = range(len(x)) if role == ELEMENTS else axes
        operand_axes[renamed[name]] = tuple(axis for axis in every if x[axis] != 1)
    new = {old: expression.operand(name) for old, name in renamed.items()}
    activation = call.attributes["activation"]
    attributes = {name: given for name, given in call.attributes.items() if name not in _STEPS}
    if "axis" in attributes:
        attributes["axis"] = operations.settled(attributes["axis"])
    return dataclasses.replace(
        call,
        tensors={renamed.get(name, name): node for name, node in call.tensors.items()},
        attributes=attributes,
        fusion=Fusion(substitute(before, new), substitute(after, new)),
        operand_axes=operand_axes,
        numbers=tuple(op.numbers.values()),
        steps=(activation,) if isinstance(activation, str) else tuple(activation or ())[:1],
    )
