"""Makes a computed tensor a node of Paddle's autograd graph, out of Paddle's own operators.

A `PyLayer` is freed by the first backward pass, drops what hooks return, and fails when only some
gradients are asked for. So the graph gets a product of one-element stand-ins for the inputs. One
hook takes the result's gradient before the product sees it, and one on each stand-in replaces
what comes out:

    input -> reshape -> stand-in -> product (with the result's memory) -> reshape -> result

The tensors whose private methods this needs are `Any`, since Paddle's type hints lack those.
"""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from normkit.paddle._kernels import tracer
from normkit.paddle._kernels.memory import PaddleMemory

_after_backward = vars(paddle.base.core.eager)["_add_backward_final_hook"]
_FLOAT32 = paddle.float32
_ONE = np.ones(1, np.float32)

Backward = Callable[[Tensor, bool], Mapping[str, Tensor]]
"""This maps the result's gradient, and whether a graph is wanted, to the inputs' gradients."""


def attach(
    result: Any, inputs: Mapping[str, Tensor], backward: Backward, memory: PaddleMemory
) -> Tensor:
    """Returns the result as an autograd node whose gradients come from `backward`.

    `backward` is let go when Paddle lets go of the tensors that its operators have saved.
    """
    node = _Node(backward, memory.one(result.dtype))
    factors: list[Any] = []
    for name, tensor in inputs.items():
        dtype = tensor.dtype
        one: Any = memory.one(dtype)
        stand_in: Any = _C_ops.reshape(tensor, tensor.shape)
        one._share_underline_tensor_to(stand_in)
        stand_in._register_grad_hook(functools.partial(node.give_gradient, name))
        factors.append(stand_in if dtype is _FLOAT32 else _C_ops.cast(stand_in, _FLOAT32))
    # The product saves this factor, so its memory lives exactly as long as a backward pass can run.
    owner = _ONE.copy()
    node.watcher = weakref.ref(owner, node.release)
    borrowed: Any = memory.borrow(owner)
    borrowed._share_underline_tensor_to(factors[0])
    product: Any
    if len(factors) == 1:
        product = _C_ops.square(factors[0])
    else:
        product = functools.reduce(_C_ops.multiply, factors)
    if result.dtype is not _FLOAT32:
        product = _C_ops.cast(product, result.dtype)
    result._share_underline_tensor_to(product)
    product._register_grad_hook(node.take_dy)
    return _C_ops.reshape(product, result.shape)  # A user's hooks run here, before `take_dy`.


class _Node:
    """Carries `dy` from the product's hook to those of the stand-ins. Only the hooks hold it."""

    watcher: object
    """This weak reference calls `release` only while something holds it."""

    def __init__(self, backward: Backward, one: Tensor) -> None:
        self._backward: Backward | None = backward
        self._one = one
        self._pending: tuple[Backward | None, Tensor] | None = None
        self._gradients: dict[str, Tensor] = {}

    def release(self, _: object) -> None:
        self._backward = self.watcher = None

    def take_dy(self, dy: Tensor) -> Tensor:
        # Paddle may release `backward` before it reaches a stand-in, so that is set aside too.
        self._pending = self._backward, dy
        return self._one.detach()

    def give_gradient(self, name: str, stand_in_gradient: Tensor) -> Tensor:
        """Returns one input's gradient. The first stand-in that is reached computes them all."""
        if self._pending is not None:
            backward, dy = self._pending
            self._pending = None
            # Only with `create_graph` does the product's gradient have a history.
            needs_graph = not stand_in_gradient.is_leaf
            frame_hook = tracer.set_frame_hook(None)  # A first pass compiles.
            try:
                self._gradients = dict(backward(dy, needs_graph))  # type: ignore[misc]
            finally:
                tracer.set_frame_hook(frame_hook)
            if needs_graph:  # An unused gradient would hold this node, through its history.
                _after_backward(self._gradients.clear)
        return self._gradients.pop(name)


class _EmptyLayer(paddle.autograd.PyLayer):
    pass


def are_saved_tensors_hooked() -> bool:
    """Detects `saved_tensors_hooks`, under which Paddle stores a copy of a context's list."""
    context = _EmptyLayer._backward_function()  # type: ignore[attr-defined]
    saved: list[Tensor] = []
    context.container = saved
    return context.container is not saved
