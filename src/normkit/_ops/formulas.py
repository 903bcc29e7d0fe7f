"""Runs an operator's formulas on a framework's arrays: widen, compute, narrow.

Front ends come here where no kernel serves: on other devices, and for higher derivatives.
"""

import math
from collections.abc import Callable, Mapping
from typing import cast

from normkit._core import expression
from normkit._core.arrays import present
from normkit._core.fusion import NORMALIZED, Fusion
from normkit._core.problem import BackwardPlan
from normkit._core.slots import as_float
from normkit._ops import keywords
from normkit._ops.chained import AFFINE, Chained
from normkit._ops.namespace import BasicNamespace, Namespace, TensorT
from normkit._ops.operator import Operator


def widened(
    xp: BasicNamespace[TensorT], op: Operator, arrays: Mapping[str, TensorT]
) -> dict[str, TensorT]:
    """The arrays in the dtype that the operator computes in."""
    dtype = op.compute_dtype(xp.dtype_name(arrays["x"]))
    return {
        name: xp.cast(array, "int64" if name == "lengths" else dtype)
        for name, array in arrays.items()
    }


def results(
    xp: BasicNamespace[TensorT], op: Operator, arrays: Mapping[str, TensorT], out_dtype: str
) -> dict[str, TensorT]:
    """The results by name. Running statistics are updated."""
    xp = _sufficient(xp)
    dtype = as_float(xp.dtype_name(arrays["x"]))
    wide = widened(xp, op, arrays)
    fusion = op.fusion(arrays, dtype)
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
    """The result "y" in `out_dtype`, and any second result in the input's `dtype`."""
    return {name: xp.cast(y, out_dtype if name == "y" else dtype) for name, y in found.items()}


def around(
    xp: Namespace[TensorT],
    op: Chained,
    arrays: Mapping[str, TensorT],
    dtype: str,
    norm: Callable[[Mapping[str, TensorT]], TensorT],
) -> dict[str, TensorT]:
    """The results, given a framework's native operator for the norm with its weight and bias."""
    fusion = op.fusion(arrays, dtype)
    (h,) = op.evaluate(xp, [fusion.before], arrays)
    taken, later = _split_off_affine(fusion, [name for name in AFFINE if name in arrays])
    left = [name for name in fusion.operands if name not in taken]
    native_inputs = {name: array for name, array in arrays.items() if name not in left}
    found = {"y": op.after_norm(xp, later, arrays, h, norm(native_inputs | {"x": h}))}
    if fusion.stores:
        found["total"] = h
    return found


def has_steps_beside_affine(op: Operator, arrays: Mapping[str, TensorT], dtype: str) -> bool:
    fusion = op.fusion(arrays, dtype)
    plain = keywords.fusion_of([name for name in AFFINE if name in arrays], dtype)
    return fusion.before.key != plain.before.key or fusion.after.key != plain.after.key


def _split_off_affine(fusion: Fusion, names: list[str]) -> tuple[list[str], Fusion]:
    """The weight and bias as far as they follow the norm directly, and what comes after them."""
    for count in range(len(names), 0, -1):
        affine = keywords.fusion_of(names[:count], "float64").after
        if expression.contains(fusion.after, affine):
            later = expression.replace(fusion.after, affine, NORMALIZED)
            return names[:count], Fusion(fusion.before, later, fusion.stores)
    return [], fusion


def gradients(
    xp: BasicNamespace[TensorT],
    op: Operator,
    named: Mapping[str, TensorT],
    backward_plan: BackwardPlan,
) -> dict[str, TensorT]:
    """As `Call.backward`, in primitives that can be differentiated or batched."""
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
