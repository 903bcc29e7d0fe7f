"""Gives Python operators in a graph a gradient, for which Paddle has no registry.

Paddle's own way is a `pylayer` around them. That runs an interpreter of its own on each call, which
costs many times a small norm, and it fails in a loop. So three functions that Paddle's autodiff
calls are wrapped. They answer for the operators in `_rules`, and pass all others on.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.autograd import backward_utils, ir_backward

_core = vars(paddle.base.core)
_native_call_vjp = _core["call_vjp"]


class Backward(NamedTuple):
    """The values of a node that Paddle is differentiating, in the order of the node's own."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    upstream: Sequence[Tensor]
    is_wanted: Sequence[bool]


Rule = Callable[[Backward], Sequence[Tensor | None]]
"""A rule adds the gradients of a node's inputs to the graph, and returns them."""

_rules: dict[str, Rule] = {}


def define(node_name: str, rule: Rule) -> None:
    _rules[node_name] = rule
    _core["call_vjp"] = _call_vjp
    vars(ir_backward).update(op_has_vjp=_has_vjp, get_grad_semantic_info=_differentiable_inputs)


def _has_vjp(node: Any) -> Any:
    return node.name() in _rules or backward_utils.op_has_vjp(node)


def _differentiable_inputs(node: Any) -> Any:
    if node.name() in _rules:
        return [True] * node.num_operands()
    return backward_utils.get_grad_semantic_info(node)


def _call_vjp(node: Any, *groups: list[list[Any]]) -> Any:
    """Paddle wraps each value in a list, since some of its operators take several as one."""
    if node.name() not in _rules:
        return _native_call_vjp(node, *groups)
    inputs, outputs, upstream, stops = ([value for (value,) in group] for group in groups)
    backward = Backward(inputs, outputs, upstream, is_wanted=[not stop for stop in stops])
    return [[gradient] for gradient in _rules[node.name()](backward)]
