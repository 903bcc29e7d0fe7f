"""This pass lets a renorm that changes its input write only the slices that are over the limit.

Passes may move a call, since none changes its input yet. This renorm does, so it becomes a plain
function, which later passes treat as unknown.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from normkit.torch import functional
from normkit.torch._graph import calls, effects, operations, recognize, report
from normkit.torch._graph.calls import Refused
from normkit.torch._graph.values import needs_gradient


def clip_in_place(graph: Graph) -> None:
    for node in list(graph.nodes):
        name, given, in_place = operations.read(node)
        if name == "renorm" and in_place:
            try:
                calls.check(recognize.of_function(node))
            except Refused as reason:
                report.note_refusal(node, reason)
            else:
                _write(node, given["input"], given["p"], given["dim"], given["maxnorm"])
        elif (renorm := _copied_back(node)) is not None:
            call = calls.read(renorm)
            _write(node, call.x, *(call.attributes[name] for name in ("p", "axis", "max_norm")))
            graph.erase_node(renorm)


def _copied_back(node: Node) -> Node | None:
    """Returns the call in `x.copy_(renorm(x, ...))`. Our `inplace=True` is traced so too."""
    if node.op != "call_method" or node.target != "copy_" or len(node.args) != 2:
        return None
    target, source = node.args
    if not isinstance(source, Node) or not calls.is_call(source) or needs_gradient(source):
        return None
    call = calls.read(source)
    is_renorm_of_target = call.operator.name == "renorm" and call.x is target
    if not is_renorm_of_target or len(source.users) > 1:
        return None
    if needs_gradient(node) and effects.may_switch_modes_between(source, node):
        return None
    return None if effects.may_change_between(call.x, source, node) else source


def _write(node: Node, x: Node, p: object, dim: object, maxnorm: object) -> None:
    node.op, node.target = "call_function", renorm_
    node.args, node.kwargs = (x, p, dim, maxnorm), {}  # type: ignore[assignment]
    report.note_own(node, "renorm in place")


def renorm_(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if torch.is_grad_enabled() and input.requires_grad:
        return input.renorm_(p, dim, maxnorm)  # Its backward pass needs a copy of the input.
    return functional.renorm(input, p, dim, maxnorm, inplace=True)
