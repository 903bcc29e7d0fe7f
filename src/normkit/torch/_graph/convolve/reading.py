"""A layer is a convolution with the nodes that it has taken in. This reads one, and checks it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Node

from normkit._core.convolution import AFTER, SOURCES
from normkit._core.layout import Order, Shape
from normkit._core.slots import ArraySpec, Specs
from normkit._ops.checks import ArgumentError
from normkit._ops.convolution import Convolution, Depthwise, Linear, Side, Transposed, same_padding
from normkit._ops.maps import Map
from normkit.torch._graph import calls, convolutions, effects, elementwise, operations, regions
from normkit.torch._graph.calls import Call, Refused
from normkit.torch._graph.values import (
    dtype_of,
    has_known_sizes,
    hint,
    is_float,
    lies_exactly_in,
    needs_gradient,
    order_of,
    shape_of,
    strides_of,
    value,
)
from normkit.torch._kernels import routes
from normkit.torch._operators.arguments import dtype_name

# These operations pass a weight's values on, beside norms and elementwise arithmetic.
_PASSING_ON = "weight_norm", "reshape", "permute", "contiguous", "cat", "pad"


@dataclass(frozen=True, kw_only=True)
class Layer:
    convolution: Node
    record: type[Convolution]
    nodes: frozenset[Node]
    """The layer computes all of these. One that others read too stays in the graph."""
    sources: Mapping[str, Node]
    upsampling: tuple[Shape, ...]
    padding: tuple[tuple[int, int], ...]
    """This includes `pad_amounts`."""
    pad_amounts: tuple[int, ...] = ()
    """These are the arguments of a `pad` that the layer has taken in."""
    stride: Shape
    dilation: int
    weights: Mapping[str, Node]
    """These are `weight`, and `gain` if the layer has taken in `weight_norm`."""
    weight_norm: Node | None = None
    bias: Node | None
    before: Call | None = None
    after: Call | None = None

    @property
    def last(self) -> Node:
        return max(self.nodes)

    @property
    def staying(self) -> frozenset[Node]:
        """The nodes that also run by themselves, since another node or an operand needs them."""
        operands = self.nodes.intersection(self.tensors.values())
        # Questions about the convolution's sizes move to the last node.
        return operands | effects.survivors(self.nodes - operands, stored=self.convolution)

    @property
    def sides(self) -> dict[str, Call]:
        """The calls before and after the convolution, by the prefix of their operands."""
        both = {"": self.before, AFTER: self.after}
        return {prefix: call for prefix, call in both.items() if call is not None}

    @property
    def tensors(self) -> dict[str, Node]:
        found = {**self.sources, **self.weights} | ({"bias": self.bias} if self.bias else {})
        for prefix, call in self.sides.items():
            found |= {prefix + name: node for name, node in call.tensors.items() if name != "x"}
        return found

    @property
    def settings(self) -> list[Node]:
        """The nodes that give the sides' numbers."""
        return [node for call in self.sides.values() for node in call.settings]

    @property
    def trains(self) -> bool:
        return any(map(needs_gradient, self.nodes))

    @property
    def needs_moments(self) -> bool:
        before = self.before
        return before is not None and before.operator is not Map and not is_frozen(before)

    @property
    def geometry(self) -> Convolution:
        """The record without its sides, which knows the shapes."""
        return self.record(self.padding, self.stride, self.dilation, self.upsampling)

    @property
    def channel_axes(self) -> tuple[int]:
        return (self.record.channel_axis % len(shape_of(self.convolution)),)

    def describe(self) -> str:
        """Names what the layer computes, in the order of the graph."""
        words = []
        for node in sorted(self.nodes):
            call = calls.read(node) if calls.is_call(node) else None
            words += [call.operator.name, *call.steps] if call else [operations.read(node).name]
        shown = [word for word in words if word not in ("to", "expand", "contiguous")]
        place = shown.index(operations.read(self.convolution).name)
        return " + ".join([*dict.fromkeys(shown[:place]), *dict.fromkeys(shown[place:])])


def is_frozen(norm: Call) -> bool:
    """Returns whether the norm applies its running statistics."""
    return norm.attributes.get("training") is False


def side_of(call: Call, value_of: Callable[[Node], Any]) -> Side:
    trained = [name for name, node in call.tensors.items() if needs_gradient(node)]
    attributes = call.fixed_attributes() | call.attributes_for(shape_of(call.x), trained, value_of)
    record: Any = call.operator
    return Side(record, attributes)


def layer_of(convolution: Node) -> Layer:
    """Returns the layer of the convolution alone, or raises `Refused`."""
    given = convolutions.arguments_of(convolution)
    x, weight = given["input"], given["weight"]
    if not all(map(has_known_sizes, (convolution, x, weight))):
        raise Refused("it takes a tensor that is not a plain one, or whose sizes depend on data")
    if not value(x).is_cpu or routes.why_unsupported(value(x)):
        raise Refused("it needs normkit's kernels for a CPU")
    if not convolutions.has_fixed_geometry(convolution):
        raise Refused("its filter or its padding may change from call to call")
    lengths = shape_of(weight)[2:]
    settings = convolutions.settings_of(convolution)
    stride = _for_each_axis(settings.stride, len(lengths))
    dilation, *others = set(_for_each_axis(settings.dilation, len(lengths))) or {1}
    if others:
        raise Refused("its axes have different dilations")
    record = _record_for(convolution, operations.settled(settings.groups), shape_of(weight))
    padding = _padding(settings.padding, lengths, dilation)
    if record is Transposed:
        extra = _for_each_axis(settings.output_padding, len(lengths))
        if not all(0 <= more < step for more, step in zip(extra, stride, strict=True)):
            raise Refused("its output_padding is not smaller than its stride")
        padding = tuple((a, b - more) for (a, b), more in zip(padding, extra, strict=True))
    if not _comes_from_a_parameter(weight):
        # A filter of constants often counts, or finds exact zeros, and transforms keep neither.
        raise Refused("its filter is not computed from a parameter")
    layer = Layer(
        convolution=convolution,
        record=record,
        nodes=frozenset([convolution]),
        sources={SOURCES[0]: x},
        upsampling=((1,) * len(lengths),),
        padding=padding,
        stride=stride,
        dilation=dilation,
        weights={"weight": weight},
        bias=given["bias"],
    )
    check(layer)
    return layer


def _record_for(convolution: Node, groups: int, weight: Shape) -> type[Convolution]:
    name = operations.read(convolution).name
    if name == "linear":
        return Linear
    if groups == 1:
        return Transposed if "transpose" in name else Convolution
    if "transpose" in name or weight[:2] != (groups, 1):
        raise Refused("it has groups, and is not depthwise")
    return Depthwise


def _for_each_axis(argument: object, rank: int) -> Shape:
    given = operations.settled(argument if isinstance(argument, tuple | list) else [argument])
    found: Shape = given * rank if len(given) == 1 else given
    return found


def _padding(argument: object, lengths: Shape, dilation: int) -> tuple[tuple[int, int], ...]:
    if argument == "same":
        return same_padding(lengths, dilation)
    amounts = _for_each_axis(0 if argument == "valid" else argument, len(lengths))
    return tuple((amount, amount) for amount in amounts)


def _comes_from_a_parameter(weight: Node) -> bool:
    seen, waiting = set(), [weight]
    while waiting:
        if isinstance(value(node := waiting.pop()), nn.Parameter):
            return True
        is_step = elementwise.is_elementwise(node)
        is_arithmetic = calls.is_call(node) or (is_step and is_float(node))
        if node not in seen and (is_arithmetic or operations.read(node).name in _PASSING_ON):
            seen.add(node)
            waiting += elementwise.tensors_of(node) if is_step else node.all_input_nodes
    return False


def check(layer: Layer) -> None:
    """Raises `Refused` unless the kernel can run the layer, in the place of its last node."""
    last = layer.last
    if not all(map(has_known_sizes, layer.tensors.values())):
        raise Refused("it takes a tensor that is not a plain one, or whose sizes depend on data")
    x = convolutions.arguments_of(layer.convolution)["input"]
    if any(dtype_of(node) != torch.float32 for node in (x, layer.convolution, last)):
        raise Refused("it is not in float32")
    if not lies_exactly_in(last, order_of(last)):
        raise Refused("its result is not dense")
    if any(operations.read(node).in_place for node in layer.staying):
        raise Refused("it would repeat a change in place")
    checked(layer)
    effects.check_moving(layer.nodes, layer.before)
    if layer.trains:
        _check_backward(layer)


def _check_backward(layer: Layer) -> None:
    if any(map(effects.is_observable, layer.staying)):
        raise Refused("the gradient of one of its values can be observed")
    before = layer.before
    operands = [] if before is None else [before.tensors[name] for name in before.operand_axes]
    effects.check_unchanged(
        {*layer.sources.values(), layer.weights["weight"], *operands}, layer.nodes
    )
    is_frozen_linear = layer.record is Linear and not needs_gradient(layer.weights["weight"])
    if is_frozen_linear and before is not None and not regions.backward_reads_elements(before):
        raise Refused("its backward pass would keep an input that eager mode does not")
    for source in layer.sources.values():
        readers = layer.nodes.intersection(source.users)
        has_trained_norm = any(calls.is_call(each) and needs_gradient(each) for each in readers)
        eager_keeps_it = has_trained_norm or layer.convolution in readers
        if not eager_keeps_it and effects.is_exposed(source):
            raise Refused("the caller may change a tensor that its backward pass would need")


class Checked(NamedTuple):
    """These are the arguments for lowering the layer."""

    op: Convolution
    specs: Specs
    strides: Mapping[str, Shape]
    order: Order


def checked(layer: Layer) -> Checked:
    """Runs the operator's own check for the sizes of the first call."""
    specs = {
        name: ArraySpec(shape_of(node), dtype_name(dtype_of(node)), str(value(node).device))
        for name, node in layer.tensors.items()
    }
    sides: dict[str, Any] = {}
    for prefix, call in layer.sides.items():
        own = calls.check(call).specs
        specs |= {prefix + name: spec for name, spec in own.items() if name != "x"}
        sides["after" if prefix else "before"] = side_of(call, _hint_or_one)
    try:
        op = layer.geometry.check_with(specs, trains=layer.trains, **sides)
    except ArgumentError as error:
        raise Refused(error.message(layer.record.name, {})) from None
    strides = {name: strides_of(node) for name, node in layer.sources.items()}
    return Checked(op, specs, strides, order_of(layer.last))


def _hint_or_one(node: Node) -> Any:
    """A number that depends on data has no value yet."""
    return 1.0 if (found := hint(node)) is None else found


def is_read_only_by(node: Node, readers: Collection[Node]) -> bool:
    return all(user in readers for user in node.users)
