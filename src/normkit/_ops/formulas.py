"""Runs an operator's formulas on a framework's arrays: widen, compute, narrow.

Front ends come here where no kernel serves: on other devices, and for higher derivatives.
"""

import math
from collections.abc import Callable, Mapping
from typing import cast

from normkit._core import expression
from normkit._core.arrays import present
from normkit._core.fusion import NORMALIZED, TENSORS, X
from normkit._core.problem import BackwardPlan
from normkit._core.slots import as_float
from normkit._ops.chained import Chained
from normkit._ops.namespace import BasicNamespace, Namespace, TensorT
from normkit._ops.operator import Operator


def widened(
    xp: BasicNamespace[TensorT], op: Operator, arrays: Mapping[str, TensorT]
) -> dict[str, TensorT]:
    """Returns the arrays in the dtype that the operator computes in."""
    dtype = op.compute_dtype(xp.dtype_name(arrays["x"]))
    return {
        name: xp.cast(array, "int64" if name == "lengths" else dtype)
        for name, array in arrays.items()
    }


def results(
    xp: BasicNamespace[TensorT], op: Operator, arrays: Mapping[str, TensorT], out_dtype: str
) -> dict[str, TensorT]:
    """Returns the results by name, and updates any running statistics."""
    xp = _sufficient(xp)
    dtype = as_float(xp.dtype_name(arrays["x"]))
    wide = widened(xp, op, arrays)
    fusion = op.fusion(dtype)
    if any(size == 0 for size in arrays["x"].shape):  # Every array still gets its zero gradient.
        y = wide["x"] + sum(xp.cast_like(array.sum() * 0, wide["x"]) for array in wide.values())
        found = {"y": y}
        if fusion.stores:
            found["total"] = y
    else:
        found = op.formula(xp, wide, fusion)
    for name in op.updated(arrays):
        if name in found:
            xp.assign(arrays[name], found.pop(name))
    return narrowed(xp, found, dtype, out_dtype)


def narrowed(
    xp: BasicNamespace[TensorT], found: Mapping[str, TensorT], dtype: str, out_dtype: str
) -> dict[str, TensorT]:
    """Returns the result "y" in `out_dtype`, and any second result in the input's `dtype`."""
    return {name: xp.cast(y, out_dtype if name == "y" else dtype) for name, y in found.items()}


def around(
    xp: Namespace[TensorT],
    op: Chained,
    arrays: Mapping[str, TensorT],
    dtype: str,
    norm: Callable[[Mapping[str, TensorT]], TensorT],
) -> dict[str, TensorT]:
    """Returns the results. `norm` is a framework's own operator, with its weight and bias."""
    fusion, affine = op.fusion(dtype), op.affine(arrays)
    (h,) = op.evaluate(xp, [fusion.before], arrays)
    later = fusion._replace(after=expression.replace(fusion.after, affine.result, NORMALIZED))
    normalized = norm(native_inputs(op, arrays) | {"x": h})
    found = {"y": op.after_norm(xp, later, arrays, h, normalized)}
    if fusion.stores:
        found["total"] = h
    return found


def native_inputs(op: Operator, arrays: Mapping[str, TensorT]) -> dict[str, TensorT]:
    """Returns the arrays for a framework's own operator, with "weight" and "bias" so named."""
    if not isinstance(op, Chained):
        return dict(arrays)
    parameters = {keyword: arrays[slot] for keyword, slot in op.affine(arrays).slots.items()}
    return {name: array for name, array in arrays.items() if name not in TENSORS} | parameters


def has_steps_beside_affine(op: Operator, arrays: Mapping[str, TensorT]) -> bool:
    if not isinstance(op, Chained):
        return False
    before, after, _ = op.expressions
    return before.key != X.key or after.key != op.affine(arrays).result.key


def gradients(
    xp: BasicNamespace[TensorT],
    op: Operator,
    named: Mapping[str, TensorT],
    backward_plan: BackwardPlan,
) -> dict[str, TensorT]:
    """Does what `Call.backward` does, in primitives that can be differentiated or batched."""
    wide = widened(xp, op, named)
    if math.prod(named["x"].shape) == 0:
        # An array that was not kept has elements, and so the shape of dy.
        upstream = wide["dy"] if "dy" in wide else wide["dtotal"]
        found = {name: wide.get(name, upstream) * 0 for name in ("x", *backward_plan.computed)}
    else:
        found = op.gradient_formula(_sufficient(xp), wide, backward_plan)
    for name in set(found) & set(named):
        found[name] = xp.cast_like(found[name].reshape(named[name].shape), named[name])
    by_source = {f"d{name}": gradient for name, gradient in found.items()}
    return backward_plan.by_input(by_source | present({"dy": named.get("dy")}))


def _sufficient(xp: BasicNamespace[TensorT]) -> Namespace[TensorT]:
    """NumPy's namespace is not whole, but it has all that its one formula, `normalize`, calls."""
    return cast("Namespace[TensorT]", xp)
