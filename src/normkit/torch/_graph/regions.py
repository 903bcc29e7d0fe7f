"""Writes a region of a graph as one call: its expressions, operands and numbers."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch.fx import Node

from normkit import _ops
from normkit._core import expression, layout
from normkit._core.activations import ACTIVATIONS
from normkit._core.evaluation import gradients
from normkit._core.expression import SYMBOLIC as xp
from normkit._core.expression import Expression, substitute
from normkit._core.fusion import (
    DY,
    MOST_NUMBERS,
    MOST_TENSORS,
    NORMALIZED,
    NUMBERS,
    TENSORS,
    Fusion,
    X,
    needs_x,
)
from normkit._core.primitives import PRIMITIVES
from normkit._ops import roles
from normkit._ops.moments import OverPositions
from normkit.torch._graph import calls, elementwise, operations
from normkit.torch._graph.calls import Call, Reduction, Refused
from normkit.torch._graph.values import (
    Axes,
    dtype_of,
    is_float,
    is_number,
    lies_in,
    needs_gradient,
    order_of,
    shape_of,
    varying_axes,
)
from normkit.torch._operators.arguments import dtype_name


class Region(NamedTuple):
    anchor: Node | None
    """The anchor is a norm's call or a reduction. A map has neither."""
    steps: frozenset[Node]
    """The steps are elementwise nodes of one shape, before or after the anchor."""
    stored: Node | None = None
    """This is the step that the norm reads, if the call returns it as a second result."""

    @property
    def nodes(self) -> frozenset[Node]:
        return self.steps if self.anchor is None else self.steps | {self.anchor}


class _Operand(NamedTuple):
    node: Node
    axes: Axes  # The operand varies along these axes.


class _Writer:
    """Turns a region's nodes into expressions. Until `finish`, tensors are named v0, v1, …."""

    def __init__(self, region: Region, large_node: Node, norm: Call | None) -> None:
        self._region, self._norm, self._shape = region, norm, shape_of(large_node)
        self.operands: dict[str, _Operand] = {}
        self._numbers: list[float | Node] = []
        self._written: dict[Node, Expression] = {}
        self._has_coefficients = norm is not None and issubclass(norm.operator, OverPositions)

    def _tensor(self, node: Node, axes: Axes) -> Expression:
        known = {operand: name for name, operand in self.operands.items()}
        name = known.get(_Operand(node, axes), f"v{len(known)}")
        self.operands[name] = _Operand(node, axes)
        return expression.operand(name)

    def _number(self, number: float | Node) -> Expression:
        if repr(number) in ("0", "0.0", "1", "1.0"):
            assert not isinstance(number, Node)
            return expression.constant(number)
        if number not in self._numbers:
            self._numbers.append(number)
        if len(self._numbers) > MOST_NUMBERS:
            raise Refused(f"it has more than {MOST_NUMBERS} numbers")
        return expression.operand(NUMBERS[self._numbers.index(number)])

    def read(self, argument: Node | float, reader: Node) -> Expression:
        """Returns the argument's expression, rounded to its dtype. A boolean becomes 1 or 0."""
        if not isinstance(argument, Node) or is_number(argument):
            return self._number(argument)
        if argument not in self._region.nodes:
            return self._tensor(argument, varying_axes(shape_of(argument), len(self._shape)))
        exact, own = self.exact(argument), dtype_of(argument)
        if own == torch.bool:
            return xp.where(exact, 1.0, 0.0)
        if own.itemsize == 2 and not self._is_within_the_norm(argument, reader):
            return expression.rounded(exact, dtype_name(own))
        return exact

    def _is_within_the_norm(self, argument: Node, reader: Node) -> bool:
        """Returns whether the argument reaches its reader without the rounding of eager mode.

        It does so between a norm over positions and its offset, its affine steps or its activation.
        A rounding between those steps would keep them out of the norm's coefficients.
        """
        if not self._has_coefficients:
            return False
        if reader is self._region.anchor:
            terms = elementwise.tensors_of(argument)
            is_offset = [shape_of(term) == self._shape for term in terms].count(True) == 1
            return operations.read(argument).name == "add" and is_offset
        continues = self._is_affine(reader) or operations.read(reader).name in ACTIVATIONS
        return continues and self._is_affine(argument) and dtype_of(argument) == dtype_of(reader)

    def _is_affine(self, node: Node) -> bool:
        """Returns whether the node is the norm's result, times or plus values from outside."""
        if node is self._region.anchor:
            return True
        inside = [each for each in elementwise.tensors_of(node) if each in self._region.nodes]
        is_linear = operations.read(node).name in ("add", "mul") and len(inside) == 1
        return is_linear and self._is_affine(inside[0])

    def _operand(self, node: Node, parameter: str) -> Expression:
        """Returns an argument of a step, converted to the step's dtype as PyTorch converts it."""
        argument = operations.read(node).arguments[parameter]
        dtype = elementwise.common_dtype(node)
        is_converted = is_number(argument) or dtype_of(argument) not in (dtype, torch.bool)
        is_rounded = is_converted and dtype.itemsize == 2 and operations.read(node).name != "to"
        if not is_rounded or elementwise.stays_float32(node, parameter):
            return self.read(argument, node)
        if isinstance(argument, Node):
            return expression.rounded(self.read(argument, node), dtype_name(dtype))
        wide = torch.tensor(argument, dtype=torch.float32, device="cpu")
        return self._number(wide.to(dtype).item())

    def _condition(self, argument: Node, reader: Node) -> Expression:
        if argument in self._region.steps and dtype_of(argument) == torch.bool:
            return self.exact(argument)
        return xp.logical_not(xp.eq(self.read(argument, reader), 0.0))

    def exact(self, node: Node) -> Expression:
        """Returns the value of one of the region's nodes, before it is rounded to its dtype."""
        if node not in self._written:
            is_norm = node is self._region.anchor
            self._written[node] = self.around_norm().after if is_norm else self._step(node)
        return self._written[node]

    def _step(self, node: Node) -> Expression:
        name, arguments, _ = operations.read(node)
        given = {}
        for parameter, argument in arguments.items():
            if name in elementwise.LOGIC or parameter in elementwise.CONDITIONS:
                given[parameter] = self._condition(argument, node)
            else:
                given[parameter] = self._operand(node, parameter)
        return elementwise.row_for(node)(**given)

    def around_norm(self) -> Fusion:
        """Returns the expressions that the norm's call has already, in this region's names."""
        norm, (anchor, _, stored) = self._norm, self._region
        assert norm is not None and norm.fusion is not None and anchor is not None
        new = {"x": self.exact(stored) if stored else self.read(norm.x, anchor)}
        new |= {n: self._tensor(norm.tensors[n], axes) for n, axes in norm.operand_axes.items()}
        new |= {name: self._number(n) for name, n in zip(NUMBERS, norm.numbers, strict=False)}
        before, after, _ = norm.fusion
        return Fusion(substitute(before, new), substitute(after, new))

    def full_size(self, whole: Expression) -> list[str]:
        """Returns those of the expression's operands that could be x."""
        nodes = {n: self.operands[n].node for n in expression.operands(whole) if n in self.operands}
        every_axis = varying_axes(self._shape, len(self._shape))
        return [
            name
            for name, node in nodes.items()
            if shape_of(node) == self._shape
            and self.operands[name].axes == every_axis
            and is_float(node)
        ]

    def finish(self, call: Call, fusion: Fusion, x: str) -> Call:
        """Names the operands in the order of first use, so that equal calls share a kernel."""
        used = expression.operands(fusion.before, fusion.after)
        others = [name for name in used if name in self.operands and name != x]
        numbers = [name for name in used if name in NUMBERS]
        if len(others) > MOST_TENSORS:
            raise Refused(f"it has more than {MOST_TENSORS} operands")
        tensors = {x: "x"} | dict(zip(others, TENSORS, strict=False))
        names = tensors | dict(zip(numbers, NUMBERS, strict=False))
        new = {old: expression.operand(name) for old, name in names.items()}
        running = {n: node for n, node in call.tensors.items() if n.startswith("running")}
        return dataclasses.replace(
            call,
            tensors={name: self.operands[old].node for old, name in tensors.items()} | running,
            operand_axes={names[old]: self.operands[old].axes for old in others},
            numbers=tuple(self._numbers[NUMBERS.index(old)] for old in numbers),
            fusion=Fusion(
                substitute(fusion.before, new), substitute(fusion.after, new), fusion.stores
            ),
        )


def call_for(region: Region, preferred_x: Node | None = None) -> Call:
    """Returns the region's call, or raises `Refused`. It leaves the graph's order to `effects`."""
    has_norm = region.anchor is not None and calls.is_call(region.anchor)
    call = _around_norm(region) if has_norm else _without_norm(region, preferred_x)
    is_double = dtype_of(call.x) == torch.float64
    dtypes = [*map(dtype_of, region.nodes), *map(elementwise.common_dtype, region.steps)]
    if any(each.is_floating_point and (each == torch.float64) != is_double for each in dtypes):
        raise Refused("only a part of it is computed in float64")
    _check_gradients_reach(call)
    names = [operations.read(step).name for step in sorted(region.steps)]
    steps = [name for name in (*call.steps, *names) if name not in ("to", "expand")]
    return dataclasses.replace(call, steps=tuple(dict.fromkeys(steps)))


def _around_norm(region: Region) -> Call:
    assert region.anchor is not None
    norm, last, stored = calls.read(region.anchor), max(region.nodes), region.stored
    writer = _Writer(region, last, norm)
    fusion = Fusion(writer.around_norm().before, writer.exact(last), stored is not None)
    choices = writer.full_size(fusion.before)
    if stored is not None:
        choices = [n for n in choices if dtype_of(writer.operands[n].node) == dtype_of(stored)]
        if stored.users.keys() - region.nodes and order_of(stored) != order_of(last):
            raise Refused("its two results have different layouts")
    if not choices:
        raise Refused("no input has the size and the dtype of the result")
    # A term that `before` only adds is the best x, since the backward pass then needs only h.
    summands = {"add": fusion.before.arguments, "multiply_add": fusion.before.arguments[2:]}
    terms = summands.get(fusion.before.primitive, ())
    x = min(choices, key=lambda name: expression.operand(name) not in terms)
    call = writer.finish(norm, fusion, x)
    assert call.fusion is not None
    if stored is not None and needs_gradient(last):
        trained = tuple(name for name in call.operand_axes if needs_gradient(call.tensors[name]))
        if needs_x(call.fusion, trained, keeps_y=False):
            raise Refused("its backward pass would keep more than the norm's input")
    return dataclasses.replace(call, dtype=dtype_of(last), order=order_of(last))


def _without_norm(region: Region, preferred_x: Node | None) -> Call:
    last, reduction = max(region.nodes), None
    if region.anchor is None:
        large_node, writer = last, _Writer(region, last, None)
        after = writer.exact(last)
    else:
        name, given, _ = operations.read(region.anchor)
        large_node, reduction = given["input"], Reduction(name, given["dim"], given["keepdim"])
        if not lies_in(last, layout.contiguous_order(shape_of(last))):
            raise Refused("its result is not contiguous")
        writer = _Writer(region, large_node, None)
        after = writer.read(large_node, region.anchor)
        after = after * after if name == "norm" else after
    if not (choices := writer.full_size(after)):
        raise Refused("no input has the size of the result")
    choices = [name for name in choices if writer.operands[name].node is preferred_x] or choices
    # The best x lies in the result's layout, since kernels work in that of x. Among those it is
    # one that the gradients read, since the backward pass keeps x in any case.
    read_again = _read_by_gradients(after, writer.operands)
    order = order_of(large_node)
    x = min(
        choices,
        key=lambda n: (not lies_in(writer.operands[n].node, order), n not in read_again),
    )
    shape, node = shape_of(large_node), writer.operands[x].node
    shapes = [calls.along(each.axes, shape) for each in writer.operands.values()]
    if reduction is not None:
        shapes.append(calls.along(set(range(len(shape))) - set(reduction.axes), shape))
    call = Call(
        operator=_ops.Map if reduction is None else _ops.Sum,
        tensors={},
        channel_axes=roles.channel_axes_for(shape, order_of(node), shapes),
        reduction=reduction,
        dtype=dtype_of(last),
        order=order if reduction is None else order_of(node),
    )
    return writer.finish(call, Fusion(after=after), x)


def _read_by_gradients(after: Expression, operands: Mapping[str, _Operand]) -> Collection[str]:
    trained = [name for name, operand in operands.items() if needs_gradient(operand.node)]
    terms = gradients([(after, DY)]) if trained else {}
    return expression.operands(*(terms[name] for name in trained if name in terms))


def backward_reads_elements(call: Call) -> bool:
    """Returns whether a gradient reads a large tensor. If none does, eager mode keeps none."""
    assert call.fusion is not None
    x = shape_of(call.x)
    operands = {name: _Operand(node, ()) for name, node in call.tensors.items()}
    read = _read_by_gradients(call.fusion.after, operands)
    return any(name in operands and shape_of(operands[name].node) == x for name in read)


def _check_gradients_reach(call: Call) -> None:
    """Refuses a tensor that is only compared: its gradient would be zeros, and eager's is None."""
    assert call.fusion is not None
    before, after, _ = call.fusion
    steps = [node.primitive for node in expression.nodes(before, after) if node.arguments]
    if not any(PRIMITIVES[step].is_condition for step in steps):
        return
    reached = set(gradients([(after, DY)]))
    if NORMALIZED.name in reached:
        reached |= set(gradients([(before, DY)]))
    for name in X.name, *call.operand_axes:
        if name not in reached and needs_gradient(call.tensors[name]):
            raise Refused("a tensor that needs a gradient is only compared")
