"""Results and gradients from Paddle's own operators, where no kernel runs.

That is in a static graph, on most GPUs, and where a gradient must itself be differentiated.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TypeGuard

import paddle
from paddle import Tensor

from normkit._core.problem import BackwardPlan
from normkit._ops import formulas
from normkit._ops.chained import Chained
from normkit._ops.local_response_norm import LocalResponseNorm
from normkit._ops.moments import OverPositions
from normkit._ops.operator import Operator
from normkit._ops.weight_norm import WeightNorm
from normkit.paddle._operators import primitives, written
from normkit.paddle._operators.policy import POLICIES, native_norm


def results(op: Operator, arrays: Mapping[str, Tensor], out_dtype: str) -> Mapping[str, Tensor]:
    """From Paddle's fused operator where it has a sound one, and otherwise from the formula."""
    x = arrays["x"]
    if _has_too_many_axes(op, x):
        flat_op, flat_arrays = _with_flat_positions(op, arrays)
        y = results(flat_op, flat_arrays, out_dtype)["y"]
        return {"y": primitives.reshape_like(y, x)}
    norm = native_norm(op, arrays)
    if norm is None or 0 in x.shape:
        return formulas.results(primitives, op, arrays, out_dtype)
    wide = formulas.widened(primitives, op, arrays)
    if any(wide[name] is not arrays[name] for name in op.updated(arrays)):
        # Paddle would update the widened copy of a running statistic.
        return formulas.results(primitives, op, arrays, out_dtype)
    assert isinstance(op, Chained)
    dtype = primitives.dtype_name(x)
    found = formulas.around(primitives, op, wide, dtype, functools.partial(norm, op))
    return formulas.narrowed(primitives, found, dtype, out_dtype)


def as_written(
    op: Operator, arrays: Mapping[str, Tensor], out_dtype: str
) -> Mapping[str, Tensor] | None:
    """From the operators that a model without normkit holds, where `results` has slower ones."""
    dtype, form = primitives.dtype_name(arrays["x"]), POLICIES[op.name].as_written
    if form is written.SAME:
        return None
    if dtype in ("float16", "bfloat16"):
        arrays = formulas.widened(primitives, op, arrays)
    x = arrays["x"]
    is_of_one_dtype = all(array.dtype == x.dtype for array in arrays.values())
    if not is_of_one_dtype or 0 in x.shape or not form.supports(op, arrays):
        return None
    if isinstance(op, Chained):
        found = formulas.around(primitives, op, arrays, dtype, functools.partial(form.build, op))
    else:
        found = {"y": form.build(op, arrays)}
    return formulas.narrowed(primitives, found, dtype, out_dtype)


def in_static_program(
    op: Operator, arrays: Mapping[str, Tensor], out_dtype: str
) -> Mapping[str, Tensor]:
    """One program is both trained and saved."""
    can_be_trained = POLICIES[op.name].as_written.has_right_gradient
    return (can_be_trained and as_written(op, arrays, out_dtype)) or results(op, arrays, out_dtype)


def gradients(
    op: Operator, named: Mapping[str, Tensor], backward_plan: BackwardPlan
) -> Mapping[str, Tensor]:
    """From the gradient's formula, which Paddle can differentiate again."""
    x = named["x"]
    with paddle.amp.auto_cast(False):
        if not _has_too_many_axes(op, x):
            return formulas.gradients(primitives, op, named, backward_plan)
        flat_op, flat_named = _with_flat_positions(op, named)
        found = dict(formulas.gradients(primitives, flat_op, flat_named, backward_plan))
        for name in "x", "shortcut":
            if name in found:
                found[name] = found[name].reshape(x.shape)
        return found


def _has_too_many_axes(op: Operator, x: Tensor) -> TypeGuard[OverPositions | LocalResponseNorm]:
    """Groups add an axis to the nine that Paddle allows, and its slices stop at six."""
    return isinstance(op, OverPositions | LocalResponseNorm) and x.ndim > 5


def _with_flat_positions(
    op: OverPositions | LocalResponseNorm, arrays: Mapping[str, Tensor]
) -> tuple[Operator, dict[str, Tensor]]:
    """The same call on `(N, C, positions)` or `(N, positions, C)`."""
    rank = arrays["x"].ndim
    is_channels_first = op.channel_axis == 1
    first, last = (2, -1) if is_channels_first else (1, -2)
    flat = {name: t.flatten(first, last) if t.ndim == rank else t for name, t in arrays.items()}
    channel_axis = 1 if is_channels_first else 2
    return dataclasses.replace(op, channel_axis=channel_axis), flat  # type: ignore[type-var]


def initial_gain(op: WeightNorm, weight: Tensor) -> Tensor:
    """The g that leaves `weight` unchanged, shaped to broadcast against it."""
    wide = formulas.widened(primitives, op, {"x": weight})["x"]
    return primitives.cast_like(op.norm(primitives, wide), weight)
