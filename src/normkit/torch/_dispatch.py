"""Sends each call to a kernel, a compiled graph's custom operator, or a fallback.

Every public function ends in `apply`, which takes the arguments of `bind` by position.
"""

from collections.abc import Callable, Hashable
from typing import TypeGuard

import torch
from torch import Tensor

from normkit._core import layout
from normkit._core.arrays import present
from normkit._core.dispatch import BoundCall, dispatcher
from normkit._core.layout import Order
from normkit._core.slots import CHANNELS
from normkit._ops.operator import Attributes, Operator
from normkit.torch._kernels import autograd, custom_ops, planning, routes, subclasses
from normkit.torch._kernels.guards import form_of, guard_for, guard_for_overwriting
from normkit.torch._operators import arguments, fallback, policy
from normkit.torch._operators.aliases import OptionalTensors, Results, Tensors
from normkit.torch._private import (
    has_tangents,
    is_tracing,
    may_autocast,
    may_have_modes,
    may_profile,
)

_FALLBACKS = {
    routes.TRANSFORMED: fallback.formula,
    routes.UNCOVERED: fallback.formula,
    routes.COMPILED: custom_ops.apply,
}

observers: list[Callable[[Operator, Tensors, str, torch.dtype, Order | None], None]] = []
"""While `explain` runs, these get each call's operator, tensors, route, dtype and order."""

# Other compilers than Dynamo trace under a dispatch mode.
_is_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled
_is_inference_mode = torch.is_inference_mode_enabled


def describe(arrays: OptionalTensors) -> Hashable | None:
    """Returns the tensors' form, and each mode that `bind` depends on and no guard sees."""
    if _is_compiling() or is_tracing() or may_have_modes() or observers:
        return None
    if has_tangents(arrays.values()) or (form := form_of(arrays)) is None:
        return None
    autocasts = may_autocast() and policy.is_under_autocast(arrays["x"])
    return form, _is_grad_enabled(), _is_inference_mode(), may_profile(), autocasts


def bind(
    record: type[Operator],
    arrays: OptionalTensors,
    attributes: Attributes,
    out_dtype: torch.dtype | None = None,
    inplace: bool = False,
    order: Order | None = None,
) -> BoundCall | Results:
    """Checks a call and binds it to the kernels. On any other route, it returns the results.

    `order` replaces PyTorch's rule for the result's layout.
    """
    given = present(arrays)
    casts, autocast_dtype = policy.under_autocast(record, given, attributes)
    if out_dtype is None and inplace is False:
        out_dtype = autocast_dtype
    if casts:
        return apply(record, given | casts, attributes, out_dtype, inplace, order)
    if (canonical := _canonical_form(record, given, attributes)) is not None:
        return apply(record, *canonical, out_dtype, inplace, order)

    op = arguments.check(record, given, attributes)
    tensors, x = op.in_slots(given), given["x"]
    arguments.check_result(op, tensors, out_dtype, inplace)
    dtype = x.dtype if out_dtype is None else out_dtype
    route = routes.choose(x, tensors.values())
    if route is routes.SUBCLASS and op.has_kernels and subclasses.only_carry_metadata(op, tensors):
        return subclasses.call(
            op, given, lambda plain: apply(record, plain, attributes, out_dtype, inplace, order)
        )
    if not op.has_kernels and route in (routes.KERNEL, routes.COMPILED):
        route = routes.UNCOVERED
    for observer in observers:
        observer(op, tensors, route, dtype, order)
    if route is not routes.KERNEL:
        return fall_back(route, op, tensors, dtype, inplace, order)

    if inplace:
        order = layout.memory_order(x.shape, x.stride())
    call = planning.call_for(record, tensors, op.attributes, dtype, order)
    pick = call.picker_for(given)
    picked = pick(given)
    guard = guard_for_overwriting(picked) if inplace else guard_for(picked)
    return BoundCall(autograd.runner(call, picked, inplace), pick, guard)


apply = dispatcher(describe, bind)


def fall_back(
    route: str,
    op: Operator,
    arrays: Tensors,
    dtype: torch.dtype,
    inplace: bool,
    order: Order | None,
) -> Results:
    """Returns the results by any route but the one that calls a kernel directly."""
    if route is routes.SHARDED:
        from normkit.torch._sharding import dtensor

        found = dtensor.apply(op, arrays, dtype, apply)
    else:
        found = _FALLBACKS.get(route, fallback.native)(op, arrays, dtype, order)
    if inplace:
        return arrays["x"].copy_(found["y"])
    return tuple(found.values()) if len(found) > 1 else found["y"]


def _canonical_form(
    record: type[Operator], arrays: Tensors, attributes: Attributes
) -> tuple[Tensors, Attributes] | None:
    """PyTorch takes a 0-D tensor for a number, and some parameters in any shape. Checks do not.

    Returns the call with numbers and flat parameters, or None if it has neither.
    """

    def is_number(value: object) -> TypeGuard[Tensor]:
        return isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad

    def is_unflattened(name: str, tensor: Tensor) -> bool:
        is_parameter = record.slot_for(name).role == CHANNELS and isinstance(tensor, Tensor)
        return is_parameter and tensor.ndim > 1 and tensor.numel() == max(tensor.shape)

    flattens = policy.POLICIES[record.name].flattens_parameters
    flat = {n: t.view(-1) for n, t in arrays.items() if flattens and is_unflattened(n, t)}
    if not flat and not any(is_number(value) for value in attributes.values()):
        return None
    return {**arrays, **flat}, {
        name: v.item() if is_number(v) else v for name, v in attributes.items()
    }
