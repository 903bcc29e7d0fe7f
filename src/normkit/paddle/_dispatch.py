"""Sends each call to a kernel, or to Paddle's own operators. Every public function ends here."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.dygraph.base import in_to_static_mode

from normkit._core.arrays import present
from normkit._core.dispatch import BoundCall, dispatcher
from normkit._devices import BACKEND
from normkit._ops.operator import Attributes, Operator
from normkit.paddle._graph import rewriting
from normkit.paddle._kernels import autograd, nodes, planning, tracer
from normkit.paddle._kernels.planning import PaddleCall
from normkit.paddle._operators import amp, arguments, fallback

Given = Mapping[str, Tensor | None]
Results = Tensor | tuple[Tensor, Tensor]

observers: list[Callable[[Operator, Mapping[str, Tensor], bool], None]] = []
"""While `explain` runs, these get each call's operator and tensors, and whether a kernel ran."""


def apply(
    record: type[Operator],
    given: Given,
    attributes: Attributes,
    out_dtype: object = None,
    inplace: object = False,
) -> Any:
    """Returns the result, or the result and the sum for an operator that adds a residual."""
    # A first call compiles, and `to_static` would trace the compiler.
    frame_hook = tracer.set_frame_hook(None)
    try:
        return _dispatch(record, given, attributes, out_dtype, inplace)
    except (TypeError, ValueError) as error:
        tracer.retry_eagerly(error)
        raise
    finally:
        tracer.set_frame_hook(frame_hook)


def _describe(given: Given) -> Hashable | None:
    if observers or amp.is_on() or not paddle.in_dynamic_mode():
        return None
    form = planning.form_of(given)
    return None if form is None else (form, paddle.is_grad_enabled())


def _bind(
    record: type[Operator], given: Given, attributes: Attributes, out_dtype: object, inplace: object
) -> BoundCall | Results:
    """Checks a call and binds it to the kernels. Where none serve, it returns the results."""
    arrays = present(given)
    if amp.is_on():
        arrays, amp_dtype = amp.cast(record, arrays)
        if out_dtype is None and inplace is False:
            out_dtype = amp_dtype
        with paddle.amp.auto_cast(False):
            return _dispatch(record, arrays, attributes, out_dtype, inplace)
    op, dtype = arguments.check(record, arrays, attributes, out_dtype, inplace)
    tensors, call = op.in_slots(arrays), None
    is_eager = paddle.in_dynamic_mode() and planning.form_of(tensors) is not None
    if is_eager and op.has_kernels and BACKEND != "framework":
        call = planning.bind(op, tensors, dtype, bool(inplace))
    for observer in observers:
        observer(op, tensors, call is not None)
    if call is None:
        return _without_kernels(op, tensors, dtype, bool(inplace))
    pick = call.picker_for(arrays)
    return BoundCall(_runner(call, pick(arrays), bool(inplace)), pick)


_dispatch = dispatcher(_describe, _bind)


def _runner(
    call: PaddleCall, tensors: Sequence[Tensor], inplace: bool
) -> Callable[[Sequence[Tensor]], Results]:
    """Returns the function that runs the call on tensors that need gradients as these do."""

    def with_node(tensors: Sequence[Tensor]) -> Results:
        named = call.by_name(tensors)
        # Only Paddle's own operators can hand what they save to the user's hooks.
        if nodes.are_saved_tensors_hooked():
            return _without_kernels(call.op, named, call.problem.results["y"].dtype, inplace=False)
        return autograd.forward(call, named)

    def overwrite(tensors: Sequence[Any]) -> Results:
        call.infer_in_place(tensors)
        tensors[0]._bump_inplace_version()
        return tensors[0]

    if paddle.is_grad_enabled() and not all(tensor.stop_gradient for tensor in tensors):
        return with_node
    return overwrite if inplace else call.infer


def _without_kernels(
    op: Operator, arrays: Mapping[str, Tensor], dtype: str, inplace: bool
) -> Results:
    if paddle.in_dynamic_mode():
        results = fallback.results(op, arrays, dtype)
    elif in_to_static_mode():
        results = rewriting.trace(op, arrays, dtype)
    else:
        results = fallback.in_static_program(op, arrays, dtype)
    if inplace:
        return paddle.assign(results["y"], arrays["x"])
    if "total" in results:
        return results["y"], results["total"]
    return results["y"]
