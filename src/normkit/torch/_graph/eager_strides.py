"""The strides that each tensor of a graph has in eager mode, where its fake tensor has others.

On the CPU, a fake group norm of a channels-last tensor is planar from PyTorch 2.14, and a fake
batch norm of a transposed tensor stays transposed. The real operators do the opposite.
`real_strides.py` finds such mistakes. Every later fake tensor inherits a mistake, so those nodes
are run again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from normkit._core.layout import Shape
from normkit.torch._graph import checkpoints, observation, operations, values
from normkit.torch._graph.real_strides import RealStrides
from normkit.torch._graph.values import STRIDES, fake_beside, hint, tensors_in, value
from normkit.torch._kernels import custom_ops

Corrected = dict[Node, Any]
"""This maps a node to a fake tensor with eager's strides, or to a tuple with such tensors."""


class _NeedsTracedStrides(Exception):
    """Dynamo has built a fake tensor's strides into the graph, as after `if y.is_contiguous()`."""


def annotate(root: GraphModule) -> None:
    """Notes eager's strides for `values.strides_of`, in this graph and those within it."""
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
        elif (true := real.of(node)) is not None:
            if true != hint(value(node).stride()):
                corrected[node] = _stand_in(value(node), true)
        elif any(source in corrected for source in node.all_input_nodes):
            is_known = observation.is_pytorchs(node) or custom_ops.registered_as(node.target)
            tensors = [value(n) for n in node.all_input_nodes if isinstance(value(n), Tensor)]
            if is_known and all(map(_has_known_sizes, tensors)):
                corrected[node] = _run_again(node, corrected)


def _correct_region(region: GraphModule, call: Node, corrected: Corrected) -> None:
    """Carries the corrections into a checkpointed region, and out of it."""
    inputs: Any = call.args[1:]
    for placeholder, source in zip(region.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if source in corrected:
            corrected[placeholder] = corrected[source]
    _correct(region, corrected)
    (output,) = region.graph.find_nodes(op="output")
    if any(source in corrected for source in output.all_input_nodes):
        corrected[call] = map_arg(output.args[0], lambda n: corrected.get(n, value(n)))


def _has_known_sizes(found: Any) -> bool:
    """Returns whether the value is one or more plain tensors, with no size that depends on data."""
    if isinstance(found, tuple | list):
        return bool(found) and all(map(_has_known_sizes, found))
    return values.has_known_sizes(found)


def _run_again(node: Node, corrected: Corrected) -> Any:
    """Returns the node's fake result for its corrected inputs."""

    def plain(found: Any) -> Any:
        return _stand_in(found, hint(found.stride())) if _has_known_sizes(found) else hint(found)

    if operations.spelled_name(node) == "as_strided":
        raise _NeedsTracedStrides
    given = map_arg((node.args, node.kwargs), lambda n: corrected.get(n, value(n)))
    args, kwargs = map_aggregate(given, plain)
    try:
        with tensors_in(value(node))[0].fake_mode:  # type: ignore[attr-defined]
            return observation.function_of(node)(*args, **kwargs)
    except Exception as error:  # Most often, these strides do not allow a view.
        raise _NeedsTracedStrides from error


def _stand_in(fake: Any, strides: Shape) -> Tensor:
    """Returns a fake with these strides, and without symbols, which would gain guards."""
    dtype = torch.float32 if fake.is_floating_point() else fake.dtype  # Autocast may be off now.
    return fake_beside(fake, hint(tuple(fake.shape)), strides, dtype)
