"""Computes results and gradients with Paddle's own operators, where no kernel runs.

No kernel runs in a static graph, on most GPUs, or where a gradient must itself be differentiated.
"""

import dataclasses
import functools
from typing import TypeGuard

import paddle
from paddle import Tensor

from normkit._core.problem import BackwardPlan
from normkit._core.slots import ELEMENTS
from normkit._ops import formulas
from normkit._ops.chained import Chained
from normkit._ops.local_response_norm import LocalResponseNorm
from normkit._ops.moments import OverPositions
from normkit._ops.operator import Operator
from normkit._ops.weight_norm import WeightNorm
from normkit.paddle._operators import primitives
from normkit.paddle._operators.native import Tensors
from normkit.paddle._operators.policy import POLICIES, NativeForm, Use


def results(op: Operator, arrays: Tensors, out_dtype: str, use: Use = Use.ANY) -> Tensors:
    """Returns the results by name, from a native form if one serves, or else from the formula."""
    x = arrays["x"]
    if _has_too_many_axes(op, x):
        flat_op, flat_arrays = _with_flat_positions(op, arrays)
        y = results(flat_op, flat_arrays, out_dtype, use)["y"]
        return {"y": primitives.reshape_like(y, x)}
    form = form_for(op, arrays, use)
    if form is None:
        return formulas.results(primitives, op, arrays, out_dtype)
    dtype = primitives.dtype_name(x)
    wide = {name: primitives.cast(array, _wide_dtype(x)) for name, array in arrays.items()}
    return formulas.narrowed(primitives, by_form(form, op, wide, dtype), dtype, out_dtype)


def in_static_program(op: Operator, arrays: Tensors, out_dtype: str) -> Tensors:
    return results(op, arrays, out_dtype, Use.TRAINED)


def form_for(op: Operator, arrays: Tensors, use: Use) -> NativeForm | None:
    """Returns the first of the operator's native forms that serves this call for this use."""
    x = arrays["x"]
    would_update_a_copy = any(
        primitives.dtype_name(arrays[name]) != _wide_dtype(x) for name in op.updated(arrays)
    )
    if would_update_a_copy or 0 in x.shape:
        return None
    forms = (form for form in POLICIES[op.name].forms if use <= form.highest_use)
    inputs = formulas.native_inputs(op, arrays)
    return next((form for form in forms if form.supports(op, inputs)), None)


def by_form(form: NativeForm, op: Operator, arrays: Tensors, dtype: str) -> Tensors:
    """Runs the form, with any steps around the norm. `dtype` is the input's before widening."""
    if isinstance(op, Chained):
        return formulas.around(primitives, op, arrays, dtype, functools.partial(form.build, op))
    return {"y": form.build(op, arrays)}


def _wide_dtype(x: Tensor) -> str:
    return "float64" if x.dtype == paddle.float64 else "float32"


def gradients(op: Operator, named: Tensors, backward_plan: BackwardPlan) -> Tensors:
    """Returns the gradients from their formula, which Paddle can differentiate again."""
    x = named["x"]
    with paddle.amp.auto_cast(False):
        if not _has_too_many_axes(op, x):
            return formulas.gradients(primitives, op, named, backward_plan)
        flat_op, flat_named = _with_flat_positions(op, named)
        found = dict(formulas.gradients(primitives, flat_op, flat_named, backward_plan))
        for name in found:
            if op.role(name) == ELEMENTS:
                found[name] = found[name].reshape(x.shape)
        return found


def _has_too_many_axes(op: Operator, x: Tensor) -> TypeGuard[OverPositions | LocalResponseNorm]:
    """Paddle's norms stop at five axes and its slices at six, and groups add an axis."""
    return isinstance(op, OverPositions | LocalResponseNorm) and x.ndim > 5


def _with_flat_positions(
    op: OverPositions | LocalResponseNorm, arrays: Tensors
) -> tuple[Operator, dict[str, Tensor]]:
    """Returns the same call on `(N, C, positions)` or `(N, positions, C)`."""
    rank = arrays["x"].ndim
    is_channels_first = op.channel_axis == 1
    first, last = (2, -1) if is_channels_first else (1, -2)
    flat = {name: t.flatten(first, last) if t.ndim == rank else t for name, t in arrays.items()}
    channel_axis = 1 if is_channels_first else 2
    return dataclasses.replace(op, channel_axis=channel_axis), flat  # type: ignore[arg-type, type-var]


def initial_gain(op: WeightNorm, weight: Tensor) -> Tensor:
    """Returns the g that leaves `weight` unchanged, shaped to broadcast against it."""
    wide = formulas.widened(primitives, op, {"x": weight})["x"]
    return primitives.cast_like(op.norm(primitives, wide), weight)
