"""This pass turns each norm in the tables of `patterns.py` into a call."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from normkit import _ops
from normkit._core import layout
from normkit._core.expression import operand
from normkit._core.fusion import NORMALIZED, NUMBERS, TENSORS, Fusion
from normkit._core.layout import Shape
from normkit._ops.chained import Chained
from normkit.torch._graph import calls, checkpoints, effects, operations, patterns, report
from normkit.torch._graph.calls import Call, Refused
from normkit.torch._graph.matching import Match
from normkit.torch._graph.values import (
    dtype_of,
    has_known_sizes,
    hint,
    is_number,
    lies_in,
    order_of,
    shape_of,
    sizes_of,
    value,
)
from normkit.torch._operators import policy


def recognize(graph: Graph, leaves_to_inductor: bool = False) -> None:
    has_convolutions = any(operations.read(node).name == "conv2d" for node in graph.nodes)
    for node in list(graph.nodes):
        name = operations.read(node).name
        try:
            if name in patterns.FUNCTIONS:
                nodes: Collection[Node] = [node]
                call = of_function(node)
            elif name in ("mul", "div") and (found := _of_formula(node)) is not None:
                nodes, call = found
            else:
                continue
            if call.operator is _ops.InstanceNorm and call.updated and _is_checkpointed(graph):
                # PyTorch's stops before its update when it is run again, and a call would not.
                raise Refused("it updates running statistics under a checkpoint")
            if name == "weight_norm" and policy.has_fused_weight_norm(
                value(call.x), call.attributes
            ):
                raise Refused(report.NATIVE_IS_FUSED)
            if leaves_to_inductor:
                _refuse_what_inductor_does_better(call, has_convolutions)
            effects.check_replacement(nodes, call)
        except Refused as reason:
            report.note_refusal(node, reason)
        else:
            calls.replace(nodes, call)


def _is_checkpointed(graph: Graph) -> bool:
    return graph.owning_module is not None and checkpoints.BUFFERS in graph.owning_module.meta


def of_function(node: Node) -> Call:
    """Returns the call for one of PyTorch's functions. Its weight and bias become expressions."""
    name, given, _ = operations.read(node)
    operator, attributes = patterns.FUNCTIONS[name]
    if not has_known_sizes(node) or not has_known_sizes(given["input"]):
        raise Refused("its sizes depend on data")
    shape = shape_of(given["input"])
    tensors = {"x": given["input"]} | ({"gain": given["g"]} if "g" in given else {})
    own = attributes(given)
    if isinstance(own.get("p"), Node) or isinstance(own.get("axis"), Node):
        raise Refused("its power or its axis may change from call to call")
    if "g" in given and not _is_one_gain_per_slice(given["g"], shape, own["axis"]):
        raise Refused("its gain does not have the shape of its norms")
    channel_axes: tuple[int, ...] = (1,)
    if "normalized_shape" in given:
        sizes = hint(given["normalized_shape"])
        count = len(sizes) if isinstance(sizes, tuple) else 1
        channel_axes = tuple(range(len(shape) - count, len(shape)))
    elif operator is _ops.Normalize:
        channel_axes = operations.axes_of(given.get("dim"), len(shape)) or tuple(range(len(shape)))
    after = NORMALIZED
    operand_axes: dict[str, tuple[int, ...]] = {}
    for parameter in filter(given.__contains__, ("weight", "bias")):
        slot = TENSORS[len(operand_axes)]
        tensors[slot] = given[parameter]
        operand_axes[slot] = tuple(axis for axis in channel_axes if shape[axis] != 1)
        after = after * operand(slot) if parameter == "weight" else after + operand(slot)
    tensors |= {slot: given[slot] for slot in ("running_mean", "running_var") if slot in given}
    return Call(
        operator=operator,
        tensors=tensors,
        attributes=own,
        channel_axes=channel_axes,
        fusion=Fusion(after=after) if issubclass(operator, Chained) else None,
        operand_axes=operand_axes,
        dtype=dtype_of(node),
        order=order_of(node),
        is_native=True,
    )


def _is_one_gain_per_slice(gain: Node, shape: Shape, axis: int | None) -> bool:
    """PyTorch would broadcast a flat gain along the last axis, whichever axis the norms have."""
    if not has_known_sizes(gain):
        return False
    if axis is None:
        return shape_of(gain) in ((), calls.along((), shape))
    return shape_of(gain) == calls.along([axis % len(shape)], shape)


def _of_formula(node: Node) -> tuple[Collection[Node], Call] | None:
    for formula in patterns.FORMULAS:
        for match in formula.pattern.find(node, Match()):
            if (call := _call_for(formula, match, node)) is None:
                continue
            if any(operations.widened(n) is not call.x for n in effects.survivors(match.nodes)):
                raise Refused("another operator reads one of its values")
            return match.nodes, call
    return None


def _call_for(formula: patterns.Formula, match: Match, last: Node) -> Call | None:
    x, axes, eps = match.captures["x"], match.captures["axes"], match.captures.get("eps", 0.0)
    if not all(map(has_known_sizes, (x, *match.nodes))) or sizes_of(x) != sizes_of(last):
        return None
    sizes: list[Any] = [sizes_of(x)[axis] for axis in axes]
    count = math.prod(sizes)
    if "count" in match.captures and _as_size(match.captures["count"]) != count:
        return None
    if formula.eps is not None:
        eps = operations.settled(eps)
        if not isinstance(count, int) or count == 0 or isinstance(eps, Node):
            return None
        eps = formula.eps(eps, count)
    rank = len(shape_of(x))
    is_trailing = axes == tuple(range(rank - len(axes), rank))
    if formula.operator is _ops.Normalize:
        attributes = {"p": 2.0, "axis": axes, "eps": eps}
    elif is_trailing or len(axes) == 1:
        attributes = {"eps": eps, "channel_axis": None if is_trailing else axes[0]}
    else:
        return None
    numbers = () if formula.factor is None else (formula.factor(count),)
    return Call(
        operator=formula.operator,
        tensors={"x": x},
        attributes=attributes,
        channel_axes=axes,
        fusion=Fusion(after=NORMALIZED * operand(NUMBERS[0]) if numbers else NORMALIZED),
        numbers=numbers,
        dtype=dtype_of(last),
        order=order_of(last),
    )


def _as_size(number: object) -> object:
    """Returns the number in the form that `sizes_of` gives a size."""
    assert is_number(number)
    found = value(number)
    return found.node.expr if isinstance(found, torch.SymInt | torch.SymFloat) else found


def _refuse_what_inductor_does_better(call: Call, has_convolutions: bool) -> None:
    """Inductor cannot look into a call, so a call would keep it from these rewrites."""
    if call.attributes.get("training") is False:
        raise Refused("Inductor fuses a frozen norm with everything around it")
    shape = shape_of(call.x)
    if has_convolutions and len(shape) == 4 and lies_in(call.x, layout.contiguous_order(shape)):
        raise Refused("Inductor makes the images around it channels-last")
