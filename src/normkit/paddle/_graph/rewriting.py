"""Makes two programs of each that `to_static` traces: one to run, and one to save.

A call is traced as Paddle's own operators, and noted. In the program that runs, kernels then take
their place. The other one gets the operators that the model would hold without normkit, so whatever
saves or exports it never sees a kernel. Paddle has no public hook between tracing and running.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.base.dygraph.base import switch_to_static_graph
from paddle.jit.dy2static import pir_partial_program

from normkit._devices import BACKEND
from normkit._ops import keywords
from normkit._ops.chained import Chained
from normkit._ops.operator import Operator
from normkit.paddle._graph import custom_ops
from normkit.paddle._operators import fallback
from normkit.paddle._operators.dtypes import dtype_name
from normkit.paddle._operators.policy import Use

Tensors = Mapping[str, Tensor]
# Paddle's type hints do not describe a graph's classes.
Node = Any
Program = Any

_native_partial_program_from = pir_partial_program.partial_program_from

# This maps a graph's operators to the kernels' activations, for those that take no setting.
_ACTIVATIONS = {f"pd_op.{name}": name for name in ("relu", "relu6", "silu", "hardswish")}
_ACTIVATIONS["pd_op.swish"] = "silu"


class _Port(NamedTuple):
    """An operand or a result of a node. A value itself would dangle if its node were removed."""

    node: int
    position: int


class _TracedCall(NamedTuple):
    op: Operator
    nodes: list[int]
    inputs: Mapping[str, _Port]
    results: Mapping[str, _Port]


_traced: dict[int, _TracedCall] = {}
"""Each call is kept by the id of its last node, until its program is complete."""

after_tracing: list[Callable[[], object]] = []
"""Each of these functions is called once, when the program that is being traced is complete."""


def trace(op: Operator, arrays: Tensors, out_dtype: str) -> Tensors:
    """Adds the call as Paddle's own operators, and notes those for `_partial_program_from`."""
    vars(pir_partial_program)["partial_program_from"] = _partial_program_from
    values = {name: paddle.pir.core._convert_into_value(array) for name, array in arrays.items()}
    block = paddle.pir.get_current_insertion_point().block()
    first = len(block.ops)
    results = fallback.results(op, values, out_dtype)
    nodes = block.ops[first:]
    inputs = _ports(values, nodes, lambda node: node.operands_source())
    outputs = _ports(results, nodes, lambda node: node.results())
    if len(inputs) == len(values) and len(outputs) == len(results):
        _traced[nodes[-1].id()] = _TracedCall(op, [node.id() for node in nodes], inputs, outputs)
    return results


def _ports(
    wanted: Tensors, nodes: list[Node], values_of: Callable[[Node], list[Any]]
) -> dict[str, _Port]:
    return {
        name: _Port(node.id(), position)
        for node in nodes
        for position, value in enumerate(values_of(node))
        for name, each in wanted.items()
        if value.is_same(each)
    }


def _partial_program_from(traced: Any, from_method: bool = False) -> Any:
    """Rewrites a traced program. Paddle calls this once for each, and runs what it returns."""
    while after_tracing:
        after_tracing.pop()()
    ids = [node.id() for node in _nodes_of(traced.main_program.global_block())]
    calls = [_traced.pop(each) for each in ids if each in _traced]
    if not calls:
        return _native_partial_program_from(traced, from_method)
    running = _clone(traced)
    is_on_cpu = paddle.device.get_device() == "cpu" and not traced.kwargs["backend"].is_cinn()
    if is_on_cpu and BACKEND != "framework":
        _rewrite(running, ids, calls, _use_kernels)
    _rewrite(traced, ids, calls, _use_saved_form)
    return _native_partial_program_from(running, from_method)


def _nodes_of(block: Any) -> Iterator[Node]:
    """Yields the block's nodes, and also those in its branches and loops."""
    for node in block.ops:
        yield node
        for inner in node.blocks():
            yield from _nodes_of(inner)


def _clone(traced: Any) -> Any:
    mapping = paddle.pir.IrMapping()
    twin = copy.copy(traced)
    twin.main_program = traced.main_program.clone(mapping)

    def mapped(value: object) -> object:
        return mapping.look_up(value) if isinstance(value, paddle.pir.Value) else value

    twin.inputs = paddle.utils.map_structure(mapped, traced.inputs)
    twin.outputs = paddle.utils.map_structure(mapped, traced.outputs)
    tensors, values = traced.parameters
    twin.parameters = list(tensors), [mapped(value) for value in values]
    return twin


class _Subgraph(NamedTuple):
    """A call's place in one program."""

    op: Operator
    nodes: list[Node]
    inputs: Tensors
    results: Mapping[str, Any]

    @property
    def out_dtype(self) -> str:
        return dtype_name(self.results["y"].dtype)

    def is_closed(self) -> bool:
        """Tells whether other nodes read only the results. A gradient in the graph reads more."""
        own = {node.id() for node in self.nodes}
        return all(
            user.id() in own
            for node in self.nodes
            for value in node.results()
            if not any(value.is_same(result) for result in self.results.values())
            for user in value.all_used_ops()
        )

    def replace(self, results: Tensors) -> None:
        for name, old in self.results.items():
            results[name].stop_gradient = old.stop_gradient
            old.replace_all_uses_with(results[name])
        for node in reversed(self.nodes):
            node.get_parent_block().remove_op(node)


@switch_to_static_graph
def _rewrite(
    traced: Any, ids: list[int], calls: list[_TracedCall], rule: Callable[[_Subgraph], None]
) -> None:
    """Applies `rule` to each call whose inner values no other node reads.

    `ids` are those of the traced program's nodes, which a clone has in the same order.
    """
    program: Program = traced.main_program
    block = program.global_block()
    nodes = dict(zip(ids, _nodes_of(block), strict=True))
    with paddle.static.program_guard(program), paddle.amp.auto_cast(False):
        # Each output gets a node that reads it, so that it is replaced like any other value.
        readers = paddle.utils.map_structure(functools.partial(_reader, program), traced.outputs)
        for call in calls:
            inputs = {n: nodes[p.node].operand_source(p.position) for n, p in call.inputs.items()}
            results = {n: nodes[p.node].result(p.position) for n, p in call.results.items()}
            subgraph = _Subgraph(call.op, [nodes[each] for each in call.nodes], inputs, results)
            if subgraph.is_closed():
                paddle.pir.set_insertion_point(subgraph.nodes[0])
                rule(subgraph)
                paddle.pir.set_insertion_point_to_block_end(block)
        traced.outputs = paddle.utils.map_structure(_remove_reader, readers)


def _reader(program: Program, output: object) -> object:
    if not isinstance(output, paddle.pir.Value):
        return output
    block = program.global_block()
    paddle.base.libpaddle.pir.append_shadow_output(program, output, "output", len(block.ops))
    return block.ops[-1]


def _remove_reader(reader: Any) -> object:
    if not isinstance(reader, paddle.pir.Operation):
        return reader
    output = reader.operand_source(0)
    reader.get_parent_block().remove_op(reader)
    return output


def _use_saved_form(call: _Subgraph) -> None:
    traced_form = fallback.form_for(call.op, call.inputs, Use.ANY)
    if fallback.form_for(call.op, call.inputs, Use.SAVED) is not traced_form:
        call.replace(fallback.results(call.op, call.inputs, call.out_dtype, Use.SAVED))


def _use_kernels(call: _Subgraph) -> None:
    is_sharded = any(value.is_dist() for value in call.inputs.values())
    if is_sharded or not call.op.has_kernels:
        return
    call = _with_next_activation(call)
    call.replace(custom_ops.results(call.op, call.inputs, call.out_dtype))


def _with_next_activation(call: _Subgraph) -> _Subgraph:
    """Extends the call by the activation that alone reads its result, if a kernel can apply it."""
    op, y = call.op, call.results["y"]
    if (
        not isinstance(op, Chained)
        or op.activations
        or op.expressions.stores
        or not y.has_one_use()
    ):
        return call
    (reader,) = y.all_used_ops()
    activation = _activation_of(reader)
    is_beside = reader.get_parent_block() == call.nodes[0].get_parent_block()
    if activation is None or not is_beside:
        return call
    after, numbers = keywords.activated(op.expressions.after, activation, slope_from_right=True)
    expressions = op.expressions._replace(after=after)
    op = dataclasses.replace(op, expressions=expressions, number_values=numbers)
    return _Subgraph(op, [*call.nodes, reader], call.inputs, {"y": reader.result(0)})


def _activation_of(node: Node) -> Any:
    if node.name() == "pd_op.gelu":
        return "gelu_tanh" if node.attrs()["approximate"] else "gelu"
    if node.name() == "pd_op.leaky_relu":
        return "leaky_relu", node.attrs()["negative_slope"]
    if node.name() == "pd_op.elu":
        return "elu", node.attrs()["alpha"]
    return _ACTIVATIONS.get(node.name())
