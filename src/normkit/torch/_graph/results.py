"""These passes give a call's result another dtype or other memory, where nobody can tell."""

import dataclasses
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from normkit.torch._graph import calls, effects, operations
from normkit.torch._graph.calls import Call
from normkit.torch._graph.values import (
    VALUE,
    dtype_of,
    is_float,
    lies_in,
    needs_gradient,
    value,
)


def _full_size_calls(graph: Graph) -> Iterator[tuple[Node, Call]]:
    for node in filter(calls.is_call, graph.nodes):
        if (call := calls.read(node)).reduction is None:
            yield node, call


def narrow_for_autocast(graph: Graph) -> None:
    """Where each reader would first round a result to 16 bits, the call does so itself."""
    for node, call in _full_size_calls(graph):
        y = calls.result_of(node)
        dtypes = {_autocast_dtype(user, y) for user in y.users}
        # The gradients from several readers are added in float32.
        is_summed = needs_gradient(y) and len(y.users) > 1
        if call.dtype != torch.float32 or len(dtypes) != 1 or is_summed:
            continue
        if (dtype := dtypes.pop()) is not None:
            calls.write(node, dataclasses.replace(call, dtype=dtype))
            with value(y).fake_mode:
                y.meta[VALUE] = value(y).to(dtype)


def _autocast_dtype(reader: Node, y: Node) -> torch.dtype | None:
    is_product = operations.read(reader).name in operations.MATRIX_PRODUCTS and is_float(reader)
    if is_product and dtype_of(reader).itemsize == 2 and reader.args[:1] == (y,):
        return dtype_of(reader)
    return None


def write_in_place(graph: Graph) -> None:
    """Without gradients, a call writes over an input that is dead. No pass may follow this one."""
    for node, call in _full_size_calls(graph):
        x = call.x
        if call.stores or not call.operator.offers_inplace:
            continue
        is_alike = call.dtype == dtype_of(x) and lies_in(x, call.order)
        is_once = list(call.tensors.values()).count(x) == 1
        is_kept = any(map(needs_gradient, (x, *x.users)))
        if is_alike and is_once and not is_kept and effects.has_no_other_name(x, node):
            calls.write(node, dataclasses.replace(call, in_place=True))
