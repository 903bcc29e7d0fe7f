"""Sends each call to a kernel, a compiled graph's custom operator, or a fallback."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from normkit.torch import _autograd, _conventions, _custom_ops, _fallback, _planning, _routes

_DETOURS = {_routes.TRANSFORMED: _fallback.formula, _routes.COMPILED: _custom_ops.apply}

observers: list[Callable[..., None]] = []
"""Told of each call, while `explain` runs."""


def apply(record: Any, tensors: Sequence[Any], *attributes: Any, widen: bool = False) -> Any:
    """With `widen`, a 16-bit input gives a float32 result."""
    if torch._C._is_any_autocast_enabled():
        tensors, widens = _conventions.under_autocast(record, tensors)
        widen = widen or widens
    route = _routes.choose(tensors)
    for observer in observers:
        observer(record, tensors, attributes, widen, route)
    if route is _routes.KERNEL:
        return _autograd.run(_planning.call_for(record, tensors, attributes, widen), tensors)
    op = _conventions.check(record, tensors, attributes)
    detour = _DETOURS.get(route, _fallback.native)
    if type(tensors[0]).__name__ == "DTensor":
        from normkit.torch._dtensor import apply as detour  # type: ignore[no-redef]
    if op.family != "rows" or tensors[-1] is None:
        return detour(op, tensors, widen)
    total = _fallback.lay_out(op, tensors[0], tensors[0] + tensors[-1])
    return detour(op, (total, *tensors[1:-1], None), widen), total
