"""Sends each call to a kernel, a compiled graph's custom operator, or a fallback."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._core import cache, layout
from normkit._core.layout import Order
from normkit._core.slots import CHANNELS, Arrays, present
from normkit.torch import _private
from normkit.torch._kernels import autograd, custom_ops, planning, routes, subclasses
from normkit.torch._operators import arguments, fallback, policy

_DETOURS = {
    routes.TRANSFORMED: fallback.formula,
    routes.UNCOVERED: fallback.formula,
    routes.COMPILED: custom_ops.apply,
}

observers: list[Callable[..., None]] = []
"""Told of each call, while `explain` runs."""

_may_autocast, _guards_suffice = _private.may_autocast, routes.guards_suffice


def apply(
    record: Any,
    arrays: Arrays,
    attributes: Sequence[Any],
    out_dtype: Any = None,
    inplace: Any = False,
    order: Order | None = None,
) -> Any:
    """`arrays` may have None for an absent one. `order` replaces PyTorch's rule for the result."""
    if _may_autocast() or getattr(arrays["x"], "is_mps", False):  # PyTorch leaves that one out.
        arrays, widened = policy.under_autocast(record, arrays, attributes)
        out_dtype = widened if out_dtype is None and inplace is False else out_dtype
    x, tensors, entries = arrays["x"], arrays.values(), None
    if _guards_suffice(x, tensors) and not observers:
        form = x.numel(), order, *arrays, *map(type, tensors)
        entries = cache.entries_for(record, form, out_dtype, inplace, *attributes)
        for guard, run in entries:
            if guard(arrays):
                return run(arrays)
    given = present(arrays)
    if (plainer := _as_checks_take_them(record, given, attributes)) is not None:
        return apply(record, *plainer, out_dtype, inplace, order)
    op = arguments.check(record, given, attributes)
    arguments.check_result(op, given, out_dtype, inplace)
    route = routes.choose(x, given.values())
    if route is routes.SUBCLASS and op.has_kernels and subclasses.only_carry_metadata(op, given):
        result = out_dtype, inplace, order
        return subclasses.call(op, given, lambda plain: apply(record, plain, attributes, *result))
    if not op.has_kernels and route in (routes.KERNEL, routes.COMPILED):
        route = routes.UNCOVERED
    dtype = x.dtype if out_dtype is None else out_dtype
    for observer in observers:
        observer(op, given, route, dtype, order)
    if route is not routes.KERNEL:
        return detour(route, op, given, dtype, inplace, order)
    order = layout.memory_order(x.shape, x.stride()) if inplace else order
    call = planning.bind(op, planning.problem_for(op, given, dtype, order), given)
    run = autograd.runner(call, given, bool(inplace))
    if entries is not None:
        planning.remember(entries, given, run)
    return run(given)


def detour(
    route: str, op: Any, arrays: Arrays, dtype: torch.dtype, inplace: bool, order: Order | None
) -> Any:
    if inplace:
        arguments.check_overwriting(op, arrays)
    if route is routes.SHARDED:
        from normkit.torch._sharding import dtensor

        found = dtensor.apply(op, arrays, dtype, apply)
    else:
        found = _DETOURS.get(route, fallback.native)(op, arrays, dtype, order)
    if inplace:
        return arrays["x"].copy_(found["y"])
    return tuple(found.values()) if len(found) > 1 else found["y"]


def _as_checks_take_them(
    record: Any, arrays: Arrays, attributes: Sequence[Any]
) -> tuple[Arrays, Sequence[Any]] | None:
    """None unless the call has what PyTorch lets pass: a 0-D tensor for a number, or a parameter
    in another shape."""

    def is_number(value: Any) -> bool:
        return isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad

    def is_unflattened(name: str, tensor: Any) -> bool:
        is_parameter = record.slots[name].role == CHANNELS and isinstance(tensor, Tensor)
        return is_parameter and tensor.ndim > 1 and tensor.numel() == max(tensor.shape)

    flattens = policy.POLICIES[record.name].flattens_parameters
    flat = {n: t.view(-1) for n, t in arrays.items() if flattens and is_unflattened(n, t)}
    if not flat and not any(is_number(value) for value in attributes):
        return None
    return {**arrays, **flat}, [value.item() if is_number(value) else value for value in attributes]
