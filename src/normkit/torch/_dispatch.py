"""Sends each call to a kernel, a compiled graph's custom operator, or a fallback."""

from collections.abc import Callable
from typing import TypeGuard, overload

import torch
from torch import Tensor

from normkit._core import cache, layout
from normkit._core.arrays import present
from normkit._core.layout import Order
from normkit._core.slots import CHANNELS
from normkit._ops import AddLayerNorm
from normkit._ops.operator import Attributes, Operator
from normkit.torch import _private
from normkit.torch._kernels import autograd, custom_ops, planning, routes, subclasses
from normkit.torch._operators import arguments, fallback, policy
from normkit.torch._operators.aliases import OptionalTensors, Results, Tensors

_FALLBACKS = {
    routes.TRANSFORMED: fallback.formula,
    routes.UNCOVERED: fallback.formula,
    routes.COMPILED: custom_ops.apply,
}

observers: list[Callable[[Operator, Tensors, str, torch.dtype, Order | None], None]] = []
"""Told of each call's operator, tensors and route, and its result's dtype and order, while
`explain` runs."""

_may_autocast, _guards_suffice = _private.may_autocast, routes.guards_suffice


@overload
def apply(  # type: ignore[overload-overlap]
    record: type[AddLayerNorm],
    arrays: OptionalTensors,
    attributes: Attributes,
    out_dtype: torch.dtype | None = None,
    inplace: bool = False,
    order: Order | None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def apply(
    record: type[Operator],
    arrays: OptionalTensors,
    attributes: Attributes,
    out_dtype: torch.dtype | None = None,
    inplace: bool = False,
    order: Order | None = None,
) -> Tensor: ...
def apply(
    record: type[Operator],
    arrays: OptionalTensors,
    attributes: Attributes,
    out_dtype: torch.dtype | None = None,
    inplace: bool = False,
    order: Order | None = None,
) -> Results:
    """Runs the cached call for tensors like these, or else checks the call and routes it.

    `order` replaces PyTorch's rule for the result's layout.
    """
    # `may_autocast` overlooks autocast on MPS.
    if _may_autocast() or getattr(arrays["x"], "is_mps", False):
        arrays, autocast_dtype = policy.under_autocast(record, arrays, attributes)
        if out_dtype is None and inplace is False:
            out_dtype = autocast_dtype
    x, tensors = arrays["x"], arrays.values()
    entries: list[planning.Entry[autograd.Runner]] | None = None
    if _guards_suffice(x, tensors) and not observers:
        form = x.numel(), order, *arrays, *attributes, *map(type, tensors)
        entries = cache.entries_for(record, form, out_dtype, inplace, *attributes.values())
        for guard, run in entries:
            if guard(arrays):
                return run(arrays)  # type: ignore[arg-type]  # It reads only those that are present.
    given = present(arrays)
    if (canonical := _canonical_form(record, given, attributes)) is not None:
        return apply(record, *canonical, out_dtype, inplace, order)
    op = arguments.check(record, given, attributes)
    arguments.check_result(op, given, out_dtype, inplace)
    x = given["x"]
    route = routes.choose(x, given.values())
    if route is routes.SUBCLASS and op.has_kernels and subclasses.only_carry_metadata(op, given):
        return subclasses.call(
            op, given, lambda plain: apply(record, plain, attributes, out_dtype, inplace, order)
        )
    if not op.has_kernels and route in (routes.KERNEL, routes.COMPILED):
        route = routes.UNCOVERED
    dtype = x.dtype if out_dtype is None else out_dtype
    for observer in observers:
        observer(op, given, route, dtype, order)
    if route is not routes.KERNEL:
        return fall_back(route, op, given, dtype, inplace, order)
    if inplace:
        order = layout.memory_order(x.shape, x.stride())
    call = planning.bind(op, given, dtype, order)
    run = autograd.runner(call, given, bool(inplace))
    if entries is not None:
        planning.remember(entries, given, run)
    return run(given)


def fall_back(
    route: str,
    op: Operator,
    arrays: Tensors,
    dtype: torch.dtype,
    inplace: bool,
    order: Order | None,
) -> Results:
    """Every route but the one that calls a kernel directly."""
    if inplace:
        arguments.check_overwriting(op, arrays)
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
        is_parameter = record.slots[name].role == CHANNELS and isinstance(tensor, Tensor)
        return is_parameter and tensor.ndim > 1 and tensor.numel() == max(tensor.shape)

    flattens = policy.POLICIES[record.name].flattens_parameters
    flat = {n: t.view(-1) for n, t in arrays.items() if flattens and is_unflattened(n, t)}
    if not flat and not any(is_number(value) for value in attributes.values()):
        return None
    return {**arrays, **flat}, {
        name: v.item() if is_number(v) else v for name, v in attributes.items()
    }
