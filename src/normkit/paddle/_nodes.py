"""Makes a computed tensor a node of Paddle's autograd graph, out of Paddle's own operators.

A `PyLayer` is freed by the first backward pass, drops what hooks return, and fails when only some
gradients are asked for. So the graph gets a product of one-element stand-ins for the inputs. One
hook takes the result's gradient before the product sees it, and one on each stand-in replaces
what comes out:

    input -> reshape -> stand-in -> product (with the result's memory) -> reshape -> result
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops

from normkit._core.slots import Arrays
from normkit.paddle._memory import Tensor

_after_backward: Any = vars(paddle.base.core.eager)["_add_backward_final_hook"]

Backward = Callable[[Tensor, bool], Arrays]
"""From the result's gradient, and whether a graph is wanted, to the inputs' gradients."""


def attach(result: Tensor, inputs: Mapping[str, Tensor], backward: Backward, memory: Any) -> Tensor:
    """`backward` is let go when Paddle lets go of the tensors that its operators have saved."""
    node = _Node(backward, memory.one(result.dtype))
    # The product saves this factor, so its memory lives exactly as long as a backward pass can run.
    owner = np.ones(1, np.float32)
    product, node.watcher = memory.borrow(owner), weakref.ref(owner, node.release)
    product.stop_gradient = False
    for name, tensor in inputs.items():
        dtype, stand_in = tensor.dtype, _C_ops.reshape(tensor, tensor.shape)
        memory.one(dtype)._share_underline_tensor_to(stand_in)
        stand_in._register_grad_hook(functools.partial(node.give, name))
        product = _C_ops.multiply(product, _cast(stand_in, paddle.float32))
    product = _cast(product, result.dtype)
    result._share_underline_tensor_to(product)
    product._register_grad_hook(node.take)
    return _C_ops.reshape(product, result.shape)  # A user's hooks run here, before `take`.


def _cast(tensor: Tensor, dtype: Any) -> Tensor:
    return tensor if tensor.dtype is dtype else _C_ops.cast(tensor, dtype)


class _Node:
    """Only hooks hold it."""

    watcher: Any

    def __init__(self, backward: Backward, one: Tensor) -> None:
        self._backward: Backward | None = backward
        self._one, self._pending = one, None  # type: ignore[var-annotated]
        self._found: dict[str, Tensor] = {}

    def release(self, _: Any) -> None:
        self._backward = self.watcher = None

    def take(self, dy: Tensor) -> Tensor:
        self._pending = self._backward, dy  # type: ignore[assignment]
        return self._one.detach()

    def give(self, name: str, stand_in: Tensor) -> Tensor:
        if self._pending:
            (backward, dy), self._pending = self._pending, None
            # Only with `create_graph` does the product's gradient have a history.
            self._found = dict(backward(dy, needs_graph := not stand_in.is_leaf))
            if needs_graph:  # One that nobody asks for would hold this node, through its history.
                _after_backward(self._found.clear)
        return self._found.pop(name)


class _Empty(paddle.autograd.PyLayer):
    pass


def are_saved_tensors_hooked() -> bool:
    """Paddle does not say, but with `saved_tensors_hooks` it stores a copy of a context's list."""
    context, nothing = _Empty._backward_function(), []  # type: ignore[attr-defined,var-annotated]
    context.container = nothing
    return context.container is not nothing
