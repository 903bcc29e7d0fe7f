"""A fused call as data. Passes `read` it from its node, change it, and `write` it back."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from normkit import _ops
from normkit._core.fusion import Fusion, X
from normkit._core.layout import Order, Shape
from normkit._core.slots import CHANNELS, ELEMENTS, ArraySpec
from normkit._ops import checks, keywords, roles
from normkit._ops.checks import ArgumentError
from normkit._ops.lowering import plan_backward
from normkit._ops.operator import Operator
from normkit.torch._graph import operations
from normkit.torch._graph.values import (
    CALL,
    STRIDES,
    VALUE,
    Axes,
    dtype_of,
    has_known_sizes,
    hint,
    is_float,
    needs_gradient,
    shape_of,
    value,
    varying_axes,
)
from normkit.torch._kernels import routes
from normkit.torch._operators.arguments import dtype_name

FOR_INDUCTOR = "normkit_for_inductor"
"""This key of a graph module's `meta` is true if the calls will become custom operators."""


class Refused(Exception):
    """No call can stand for these nodes. The message is the reason, for the report."""


class Reduction(NamedTuple):
    """The operation that a sum stands for. PyTorch finishes the kernel's small result."""

    name: str  # It is "sum", "mean" or "norm".
    axes: Axes
    keepdim: bool


@dataclass(frozen=True, kw_only=True)
class Call:
    operator: type[Operator]
    tensors: Mapping[str, Node]
    """These are x, then t0 and so on, and any others, by the names of the operator's slots."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """These are the norm's own. Like `numbers`, they may be nodes whose values change."""
    channel_axes: Axes = (1,)
    fusion: Fusion | None = None
    """This is None for an operator that takes no expressions, such as weight norm."""
    operand_axes: Mapping[str, Axes] = field(default_factory=dict)
    """This has the axes of x along which t0, t1 and so on vary."""
    numbers: tuple[float | Node, ...] = ()
    reduction: Reduction | None = None
    dtype: torch.dtype
    order: Order
    """The results' axes lie in memory in this order."""
    is_native: bool = False
    """If the call stands for a function, its policy knows the result's strides for any input."""
    has_fixed_order: bool = False
    """If this is true, `order` holds whatever strides the input turns out to have."""
    in_place: bool = False
    steps: tuple[str, ...] = ()
    """The report names these operations, which the call has taken in."""

    @property
    def x(self) -> Node:
        return self.tensors["x"]

    @property
    def can_grow(self) -> bool:
        """Whether it can take in its neighbours. Past `lengths`, theirs would be left out."""
        return self.fusion is not None and "lengths" not in self.tensors

    @property
    def stores(self) -> bool:
        return self.fusion is not None and self.fusion.stores

    @property
    def updated(self) -> list[Node]:
        names = ("running_mean", "running_var") if self.attributes.get("training") else ()
        return [self.tensors[name] for name in names if name in self.tensors]

    @property
    def settings(self) -> list[Node]:
        """The nodes among its attributes and numbers."""
        found: list[Node] = []
        map_arg((dict(self.attributes), self.numbers), found.append)
        return found

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(dtype_of(self.x), torch.float32)

    def role(self, name: str) -> str:
        """Returns the role of one of the operands t0, t1 and so on."""
        x, axes = shape_of(self.x), self.operand_axes[name]
        has_norm = not issubclass(self.operator, _ops.Map)
        if has_norm and set(axes) <= set(self.channel_axes) and shape_of(self.tensors[name]) != x:
            return CHANNELS  # A weight stays one, even beside a single row.
        return roles.role_for(along(axes, x), x, self.channel_axes)

    def operand_dtype(self, name: str) -> torch.dtype:
        """A mask is widened. So is an expanded operand, since its gradient is then a long sum."""
        node, x = self.tensors[name], shape_of(self.x)
        in_role = roles.shape_of(self.role(name), x, self.channel_axes)
        is_expanded = self.operand_axes[name] != varying_axes(in_role, len(x))
        if is_expanded or not is_float(node) or dtype_of(node) == torch.float64:
            return self.compute_dtype
        return dtype_of(node)

    def fixed_attributes(self) -> dict[str, Any]:
        """Returns the record's attributes that follow from the fields here, whatever the sizes."""
        if self.fusion is None:
            return {}
        found: dict[str, Any] = {
            "expressions": self.fusion,
            "tensor_roles": tuple(map(self.role, self.operand_axes)),
        }
        if issubclass(self.operator, _ops.Map):
            found["axis"] = self.channel_axes
        if self.reduction is not None:
            x = shape_of(self.x)
            kept = [axis for axis in range(len(x)) if axis not in self.reduction.axes]
            found["keeps"] = roles.role_for(along(kept, x), x, self.channel_axes)
        return found

    def plain_affine(self) -> keywords.Affine | None:
        """Returns the weight and the bias, if they are all the operands and `before` is just x."""
        if self.fusion is None or self.fusion.before != X:
            return None
        channel_axes = set(self.channel_axes)
        by_channel = [name for name, axes in self.operand_axes.items() if set(axes) <= channel_axes]
        affine = keywords.affine_part(self.fusion.after, by_channel)
        return affine if len(affine.slots) == len(self.operand_axes) else None

    def attributes_for(
        self, x: Sequence[int], trained: Collection[str], value_of: Callable[[Node], Any]
    ) -> dict[str, Any]:
        """Returns the record's other attributes, for one run with an input of shape `x`."""
        found: dict[str, Any] = dict(map_arg(dict(self.attributes), value_of))
        if issubclass(self.operator, _ops.LayerNorm):
            found["normalized_shape"] = tuple([x[axis] for axis in self.channel_axes])
        if self.fusion is not None:
            frozen = tuple(name for name in self.operand_axes if name not in trained)
            # A weight and a bias get their gradients in any case, as they do in a public function.
            found["frozen_tensors"] = frozen if self.plain_affine() is None else ()
            found["number_values"] = tuple(map_arg(self.numbers, value_of))
        return found


def along(axes: Collection[int], x: Sequence[int]) -> Shape:
    """Returns the shape with the input's sizes on these axes, and 1 elsewhere."""
    return tuple(size if axis in axes else 1 for axis, size in enumerate(x))


class Checked(NamedTuple):
    """The call as the operator will see it, for the sizes of the first run."""

    op: Operator
    specs: dict[str, ArraySpec]

    def kept(self) -> list[str]:
        """Returns the tensors and results that the backward pass reads."""
        fusion = self.op.fusion(self.specs["x"].dtype)
        return list(plan_backward(self.op, self.specs, fusion).kept.values())


def check(call: Call) -> Checked:
    """Runs the operator's own check, and raises `Refused` if no kernel can run the call."""
    if not all(map(has_known_sizes, call.tensors.values())):
        raise Refused("it takes a tensor that is not a plain one, or whose sizes depend on data")
    if reason := routes.why_unsupported(value(call.x)):
        raise Refused(reason)
    module = call.x.graph.owning_module
    is_for_inductor = module is not None and module.meta.get(FOR_INDUCTOR)
    if is_for_inductor and not all(map(operations.is_settled, call.settings)):
        raise Refused("one of its numbers may change, and Inductor would compile for each value")
    x, specs = shape_of(call.x), {}
    if call.fusion is not None and 0 in x:
        raise Refused("its input is empty")
    for name, node in call.tensors.items():
        shape, dtype = shape_of(node), dtype_of(node)
        if name in call.operand_axes:
            role = call.role(name)
            if role == ELEMENTS and call.operand_axes[name] != varying_axes(x, len(x)):
                raise Refused("an operand would have to be expanded to the input's size")
            if role == ELEMENTS and not is_float(node):
                raise Refused("a mask is as large as the input")
            shape, dtype = roles.shape_of(role, x, call.channel_axes), call.operand_dtype(name)
        elif call.operator.slots[name].state and needs_gradient(node):
            raise Refused("its running statistics need a gradient")
        specs[name] = ArraySpec(shape, dtype_name(dtype), str(value(node).device))
    trained = [name for name, node in call.tensors.items() if needs_gradient(node)]
    attributes = call.fixed_attributes() | call.attributes_for(x, trained, hint)
    if call.fusion is not None:  # A number that depends on data has no value yet.
        attributes["number_values"] = [1.0 if n is None else n for n in attributes["number_values"]]
    try:
        op = call.operator.check(specs, **attributes)
        checks.result(specs["x"], dtype_name(call.dtype), False)
    except ArgumentError as argument_error:
        raise Refused(argument_error.message(call.operator.name, {})) from None
    if not op.has_kernels:
        raise Refused("no kernel for these arguments")
    return Checked(op, specs)


def fused(tensors: object, attributes: object, numbers: object) -> NoReturn:
    """A call's node has this function for its target, until it is emitted."""
    raise AssertionError("the back end has left a call that it did not emit")


def is_call(node: Node) -> bool:
    return CALL in node.meta


def read(node: Node) -> Call:
    """Returns the node's call. Its nodes are arguments, and so follow the graph's replacements."""
    arguments: Any = node.args
    tensors, attributes, numbers = arguments
    call: Call = node.meta[CALL]
    return dataclasses.replace(call, tensors=tensors, attributes=attributes, numbers=numbers)


def write(node: Node, call: Call) -> None:
    node.args = dict(call.tensors), dict(call.attributes), tuple(call.numbers)
    node.meta[CALL] = call


def result_of(node: Node) -> Node:
    """Returns the node of a call's first result."""
    return min(node.users) if node.meta[CALL].stores else node


def replace(nodes: Collection[Node], call: Call, stored: Node | None = None) -> Node:
    """Puts the call where the last of the nodes is, and erases those that nothing else reads.

    `stored` is the node for which the second result stands.
    """
    last = max(nodes)
    graph = last.graph
    with graph.inserting_before(last):
        node = graph.call_function(fused)
        results = {last: node}
        if stored is not None:
            pair = [graph.call_function(operator.getitem, (node, index)) for index in (0, 1)]
            results = dict(zip((last, stored), pair, strict=True))
            node.meta |= last.meta | {VALUE: (value(last), value(stored))}
            node.meta.pop(STRIDES, None)
    for old, new in results.items():
        new.meta |= {key: entry for key, entry in old.meta.items() if key != CALL}
        for user in [user for user in old.users if user not in nodes]:
            user.replace_input_with(old, new)
    named = [each for each in sorted(nodes) if is_call(each)] or [last]
    node.meta["nn_module_stack"] = named[0].meta.get("nn_module_stack", {})
    write(node, call)
    for old in sorted(nodes, reverse=True):
        if not old.users:
            graph.erase_node(old)
    return node
