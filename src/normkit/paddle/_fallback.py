"""Answers without a kernel, from Paddle's own operators."""

import dataclasses
from typing import Any

import paddle

from normkit._core.problem import Tape
from normkit._core.slots import Arrays
from normkit._ops import formulas
from normkit._ops.local_response_norm import LocalResponseNorm
from normkit._ops.moments import OverPositions
from normkit._ops.weight_norm import WeightNorm
from normkit.paddle import _primitives
from normkit.paddle._memory import Tensor
from normkit.paddle._policy import POLICIES


def native(op: Any, arrays: Arrays, out_dtype: str) -> Arrays:
    """For static graphs and GPUs: Paddle's fused operator, where it has a sound one."""
    if _is_too_deep(op, arrays):
        y = native(*_flattened(op, arrays), out_dtype)["y"]
        return {"y": _primitives.reshape_like(y, arrays["x"])}
    _, stock, has_stock, _ = POLICIES[op.name]
    if stock is None or not has_stock(op, arrays) or 0 in arrays["x"].shape:
        return formulas.results(_primitives, op, arrays, out_dtype)
    wide, dtype = formulas.widened(_primitives, op, arrays), _primitives.dtype_name(arrays["x"])
    if any(wide[name] is not arrays[name] for name in op.updated(arrays)):
        return formulas.results(_primitives, op, arrays, out_dtype)  # The update would be lost.
    found = formulas.around(_primitives, op, wide, dtype, lambda own: stock(op, own))
    return formulas.narrowed(_primitives, found, dtype, out_dtype)


def gradients(op: Any, named: Arrays, tape: Tape) -> Arrays:
    """In Paddle's own operators, which can be differentiated again."""
    with paddle.amp.auto_cast(False):
        if not _is_too_deep(op, named):
            return formulas.gradients(_primitives, op, named, tape)
        found = formulas.gradients(_primitives, *_flattened(op, named), tape)
        full = [name for name in ("x", "shortcut") if name in found]
        return {**found, **{name: found[name].reshape(named["x"].shape) for name in full}}


def _is_too_deep(op: Any, arrays: Arrays) -> bool:
    """Groups add an axis to the nine that Paddle allows, and its slices stop at six."""
    return isinstance(op, OverPositions | LocalResponseNorm) and arrays["x"].ndim > 5


def _flattened(op: Any, arrays: Arrays) -> tuple[Any, Arrays]:
    rank, is_planar = arrays["x"].ndim, op.channel_axis == 1
    span = (2, -1) if is_planar else (1, -2)
    flat = {name: t.flatten(*span) if t.ndim == rank else t for name, t in arrays.items()}
    return dataclasses.replace(op, channel_axis=1 if is_planar else 2), flat


def initial_gain(op: WeightNorm, weight: Tensor) -> Tensor:
    """The g that leaves `weight` unchanged, shaped to broadcast against it."""
    wide = formulas.widened(_primitives, op, {"x": weight})["x"]
    return _primitives.cast_like(op.squared_norm(_primitives, wide).sqrt(), weight)
