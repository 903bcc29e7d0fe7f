"""Sends each call to a kernel, or to Paddle's own operators. Every public function ends here."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.dygraph.base import in_to_static_mode

from normkit._core.arrays import present
from normkit._devices import BACKEND
from normkit._ops.operator import Attributes, Operator
from normkit.paddle._graph import rewriting
from normkit.paddle._kernels import autograd, nodes, planning, tracer
from normkit.paddle._operators import amp, arguments, fallback

Observer = Callable[[type[Operator], Mapping[str, Tensor], Attributes, bool], None]
"""Gets a call's record, tensors and attributes, and whether a kernel covers it."""

observers: list[Observer] = []
"""Told of each call, while `explain` runs."""


def apply(
    record: type[Operator],
    given: Mapping[str, Tensor | None],
    attributes: Attributes,
    out_dtype: object = None,
    inplace: object = False,
) -> Any:
    """The result, or the result and the sum for an operator that adds a residual."""
    # A first call compiles, and `to_static` would trace the compiler.
    frame_hook = tracer.set_frame_hook(None)
    try:
        return _apply(record, present(given), attributes, out_dtype, inplace)
    except (TypeError, ValueError) as error:
        tracer.retry_eagerly(error)
        raise
    finally:
        tracer.set_frame_hook(frame_hook)


def _apply(
    record: type[Operator],
    arrays: dict[str, Tensor],
    attributes: Attributes,
    out_dtype: object,
    inplace: object,
) -> Any:
    if amp.is_on():
        arrays, amp_dtype = amp.cast(record, arrays)
        if out_dtype is None and inplace is False:
            out_dtype = amp_dtype
        with paddle.amp.auto_cast(False):
            return _apply(record, arrays, attributes, out_dtype, inplace)
    call = None
    needs_gradient = False
    if paddle.in_dynamic_mode() and BACKEND != "framework":
        call, has_trained_tensor = planning.call_for(record, arrays, attributes, out_dtype, inplace)
        needs_gradient = has_trained_tensor and paddle.is_grad_enabled()
    for observer in observers:
        observer(record, arrays, attributes, call is not None)
    # Only Paddle's own operators can hand what they save to the user's hooks.
    if call is None or (needs_gradient and nodes.are_saved_tensors_hooked()):
        return _without_kernels(record, arrays, attributes, out_dtype, inplace)
    if inplace:
        arguments.check_overwriting(record.name, arrays)
        call.forward(arrays, out=arrays["x"])
        arrays["x"]._bump_inplace_version()  # type: ignore[attr-defined]
        return arrays["x"]
    if needs_gradient:
        return autograd.forward(call, arrays)
    return call.infer(arrays)


def _without_kernels(
    record: type[Operator],
    arrays: Mapping[str, Tensor],
    attributes: Attributes,
    out_dtype: object,
    inplace: object,
) -> Tensor | tuple[Tensor, Tensor]:
    op, dtype = arguments.check(record, arrays, attributes, out_dtype, inplace)
    if inplace:
        arguments.check_overwriting(record.name, arrays)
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
