"""The pullback that a `_vjp` function returns: it checks `dy`, and arranges the gradients."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from normkit._core.problem import BackwardPlan
from normkit._core.slots import INTEGER_DTYPES
from normkit._ops import checks
from normkit._ops.checks import ArgumentError
from normkit._ops.operator import Operator
from normkit.numpy._arguments import argument_errors, as_array, describe
from normkit.numpy._memory import DTYPES, Array

is_wanted = ContextVar("is_wanted", default=True)
"""A plain function clears this for the call of its `_vjp` twin, which then keeps no statistics."""


class Gradients(tuple[Array | None, ...]):
    """The gradients of the positional arrays. Those of keyword arguments are attributes."""

    modulation: tuple[Array, Array] | None = None
    offset: Array | None = None
    shortcut: Array | None = None
    gate: Array | None = None
    weight: Array | None = None
    bias: Array | None = None


class Pullback(Protocol):
    def __call__(self, dy: ArrayLike, dtotal: ArrayLike | None = None) -> Gradients:
        """`dtotal` is the gradient of the sum that `add_layer_norm` and `add_rms_norm` return."""


def take_request() -> bool:
    """Returns whether this call's pullback is wanted, and lets any call within it have its own.

    Converting an argument to an array may run the user's code, and so another call.
    """
    wanted = is_wanted.get()
    is_wanted.set(True)
    return wanted


def has_gradient(array: Array) -> bool:
    return array.dtype.name not in INTEGER_DTYPES


def make_pullback(
    op: Operator,
    named: Mapping[str, Array],
    backward_plan: BackwardPlan,
    positional: Sequence[str],
    backward: Callable[[dict[str, Array]], Mapping[str, Array]],
    out: Array | None,
) -> Pullback:
    """`named` has the forward pass's arrays. `backward` computes the gradients, by input."""

    def pullback(dy: ArrayLike, dtotal: ArrayLike | None = None) -> Gradients:
        read = {name: named[source] for name, source in backward_plan.kept.items()}
        with argument_errors(op.name):
            if out is not None and any(np.may_share_memory(out, a) for a in read.values()):
                expected = "other memory beside a pullback"
                raise ArgumentError("out", "has overwritten an input", expected)
            if dtotal is not None and "total" not in named:
                expected = "one gradient for one result"
                raise ArgumentError("dtotal", "is given", expected, wrong_type=True)
            read["dy"] = _check_upstream("dy", dy, named["x"])
            if dtotal is not None:
                read["dtotal"] = _check_upstream("dtotal", dtotal, named["x"])
        if "statistics" in named:
            read["statistics"] = named["statistics"]
        found = {  # A shared gradient is copied, so that updating one in place leaves the other.
            op.argument_for(name): gradient.astype(
                DTYPES[named[name].dtype.name], copy=name in backward_plan.shared
            )
            for name, gradient in backward(read).items()
            if has_gradient(named[name])
        }
        gradients = Gradients([found.pop(name, None) for name in positional])
        if "scale" in found:
            gradients.modulation = found.pop("scale"), found.pop("shift")
        vars(gradients).update(found)
        return gradients

    return pullback


def _check_upstream(name: str, gradient: ArrayLike, x: Array) -> Array:
    array = as_array(name, gradient)
    checks.float_array(name, describe(array))
    if array.shape != x.shape:
        raise ArgumentError(name, f"has shape {array.shape}", f"the result's {x.shape}")
    return array
