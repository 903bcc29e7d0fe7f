"""The strides that each tensor of a graph has in eager mode, where its fake tensor has others.

On the CPU, a fake group norm of a channels-last tensor is planar from PyTorch 2.14, and a fake
batch norm of a transposed tensor stays transposed. The real operators do the opposite, as the
policy says. `real_strides.py` finds such mistakes in other operators. Every later fake tensor
inherits a mistake, so those nodes are run again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from normkit import _ops
from normkit._core import layout
from normkit._core.layout import Order, Shape
from normkit.torch._graph import (
    calls,
    checkpoints,
    observation,
    operations,
    patterns,
    recognize,
    values,
)
from normkit.torch._graph.real_strides import RealStrides
from normkit.torch._graph.values import STRIDES, hint, value
from normkit.torch._kernels import custom_ops
from normkit.torch._operators import policy

Corrected = dict[Node, Any]
"""A fake tensor with eager's strides, or a tuple with some, for each node that has needed one."""


class _NeedsTracedStrides(Exception):
    """Dynamo has built a fake tensor's strides into the graph, as after `if y.is_contiguous()`."""


def annotate(root: GraphModule) -> None:
    """Notes them for `values.strides_of`, in this graph and those within it."""
    corrected: Corrected = {}
    try:
        _correct(root, corrected)
    except _NeedsTracedStrides:
        return
    for node, found in corrected.items():
        if isinstance(found, Tensor):
            node.meta[STRIDES] = found.stride()


def _correct(module: GraphModule, corrected: Corrected) -> None:
    real = RealStrides(lambda node: hint(corrected.get(node, value(node)).stride()))
    for node in module.graph.nodes:
        if (region := checkpoints.region_of(module, node)) is not None:
            _correct_region(region, node, corrected)
        elif not _has_known_sizes(value(node)):
            continue
        elif (true := _true_strides(node, corrected, real)) is not None:
            if true != hint(value(node).stride()):
                corrected[node] = _stand_in(value(node), true)
        elif any(source in corrected for source in node.all_input_nodes):
            is_known = observation.is_pytorchs(node) or custom_ops.registered_as(node.target)
            if is_known and all(_has_known_sizes(value(n)) for n in _tensor_inputs(node)):
                corrected[node] = _run_again(node, corrected)


def _true_strides(node: Node, corrected: Corrected, real: RealStrides) -> Shape | None:
    """Returns None where a fake tensor is right for the inputs' strides."""
    if (order := _order_by_policy(node, corrected)) is None:
        return real.of(node)
    shape = values.shape_of(node)
    # A convolution or a concatenation takes its layout even from the strides of axes of size 1,
    # and the policies do not describe those.
    asked = real.of(node) if 1 in shape else None
    return asked or layout.dense_strides(shape, order)


def _correct_region(region: GraphModule, call: Node, corrected: Corrected) -> None:
    inputs: Any = call.args[1:]
    for placeholder, source in zip(region.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if source in corrected:
            corrected[placeholder] = corrected[source]
    _correct(region, corrected)
    (output,) = region.graph.find_nodes(op="output")
    if any(source in corrected for source in output.all_input_nodes):
        corrected[call] = map_arg(output.args[0], lambda n: corrected.get(n, value(n)))


def _order_by_policy(node: Node, corrected: Corrected) -> Order | None:
    """Of a norm's result, if the node is one whose real operator the policy describes."""
    name, _, in_place = operations.read(node)
    if name not in patterns.FUNCTIONS or in_place:
        return None
    try:
        call = recognize.of_function(node)
        op = calls.check(call).op
    except calls.Refused:
        return None
    x = corrected.get(call.x, value(call.x))
    if call.operator is _ops.WeightNorm:
        if not policy.has_fused_weight_norm(x, call.attributes):
            return None  # It is elementwise arithmetic, whose fake tensors are right.
    elif not x.is_cpu:  # There the policy keeps channels-last where PyTorch does not.
        return None
    return policy.POLICIES[call.operator.name].order(op, hint(tuple(x.shape)), hint(x.stride()))


def _tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if isinstance(value(source), Tensor)]


def _has_known_sizes(found: Any) -> bool:
    """Whether it is a plain fake tensor, or several, with no size that depends on data."""
    if isinstance(found, tuple | list):
        return bool(found) and all(map(_has_known_sizes, found))
    return values.has_known_sizes(found)


def _run_again(node: Node, corrected: Corrected) -> Any:
    def plain(found: Any) -> Any:
        return _stand_in(found, hint(found.stride())) if _has_known_sizes(found) else hint(found)

    if operations.spelled_name(node) == "as_strided":
        raise _NeedsTracedStrides
    given = map_arg((node.args, node.kwargs), lambda n: corrected.get(n, value(n)))
    args, kwargs = map_aggregate(given, plain)
    result = value(node)
    while not isinstance(result, Tensor):
        result = result[0]
    try:
        with result.fake_mode:  # type: ignore[attr-defined]
            return observation.function_of(node)(*args, **kwargs)
    except Exception as error:  # A view that these strides do not allow, above all.
        raise _NeedsTracedStrides from error


def _stand_in(fake: Any, strides: Shape) -> Tensor:
    """Without symbols, which would gain guards, and in float32, since autocast may be off now."""
    dtype = torch.float32 if fake.is_floating_point() else fake.dtype
    with fake.fake_mode:
        return torch.empty_strided(
            hint(tuple(fake.shape)), strides, dtype=dtype, device=fake.device
        )
