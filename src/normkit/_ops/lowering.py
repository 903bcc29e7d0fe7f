"""Lowers a checked operator to a `Problem`, which is all that a device is told.

It decides the layout in which kernels read the input, and what the backward pass keeps.
"""

from collections.abc import Mapping, Sequence

from normkit._core import layout
from normkit._core.arrays import Typed
from normkit._core.fusion import (
    DY,
    Fusion,
    differentiate,
    ends_in_sign_keeping_activation,
    needs_x,
)
from normkit._core.layout import CollapsedShape, Order
from normkit._core.problem import BackwardPlan, Operand, Problem
from normkit._core.slots import ELEMENTS, FLOAT_DTYPES, POSITIONS, Specs, as_float
from normkit._ops.operator import Operator

# Kernels are slow on a layout whose fastest axis is shorter than this.
_SHORTEST_FAST_AXIS = 8


def lower(
    op: Operator,
    arrays: Specs,
    strides: Sequence[int],
    output_order: Order,
    output_dtype: str,
    may_keep_result: bool = True,
) -> Problem:
    """Kernels read the input where it lies if they can. Otherwise it is copied, once."""
    shape, dtype = arrays["x"].shape, arrays["x"].dtype
    kernel_order, collapsed = _kernel_layout(op, arrays, strides, output_order)
    kernel_strides = layout.dense_strides(shape, kernel_order)
    output_strides = layout.dense_strides(shape, output_order)
    if layout.same_layout(shape, kernel_strides, output_strides):
        kernel_strides = output_strides

    def laid_out(role: str, own_shape: layout.Shape, own_dtype: str) -> Operand:
        if role == ELEMENTS:
            return Operand(role, own_shape, kernel_strides, own_dtype)
        # Kernels count positions as they lie in memory. A flat array has them in that order.
        follows_x = role == POSITIONS and len(own_shape) == len(shape)
        order = kernel_order if follows_x else layout.contiguous_order(own_shape)
        return Operand(role, own_shape, layout.dense_strides(own_shape, order), own_dtype)

    def operand(name: str) -> Operand:
        array = arrays[name]
        kernel_dtype = array.dtype
        if name != "x" and array.dtype not in FLOAT_DTYPES:
            kernel_dtype = "float64"  # Control code reads only that, and it holds any length.
        return laid_out(op.role(name), array.shape, kernel_dtype)

    fusion = op.fusion(as_float(dtype))
    inputs = {name: operand(name) for name in op.slots if name in arrays}
    results = {"y": laid_out(op.result_role, op.result_shape(shape), output_dtype)}
    if fusion.stores:
        results["total"] = inputs["x"]._replace(dtype=as_float(dtype))
    return Problem(
        reduction=op.reduction(arrays, collapsed),
        collapsed=collapsed,
        compute_dtype=op.compute_dtype(dtype),
        fusion=fusion,
        numbers=op.numbers,
        inputs=inputs,
        results=results,
        output_strides=output_strides,
        updated=op.updated(arrays),
        backward_plan=plan_backward(op, arrays, fusion, may_keep_result),
    )


def _kernel_layout(
    op: Operator, arrays: Specs, strides: Sequence[int], output_order: Order
) -> tuple[Order, CollapsedShape]:
    """Tries the input's order of axes, then the result's, then one that kernels can always read."""
    shape = arrays["x"].shape
    order = layout.memory_order(shape, strides)
    candidates = [output_order, op.readable_order(shape)]
    sizes = [shape[axis] for axis in order if shape[axis] != 1]
    fastest_axis = sizes[-1] if sizes else 1
    # Two orders cost one copy either way, so a slow input is copied in place of the result.
    is_worth_keeping = order == output_order or fastest_axis >= _SHORTEST_FAST_AXIS
    if layout.is_dense(shape, strides, order) and is_worth_keeping:
        candidates.insert(0, order)
    for candidate in candidates:
        if (collapsed := op.collapse(arrays, candidate)) is not None:
            return candidate, collapsed
    raise AssertionError(f"{op.name} cannot collapse its own readable order")


def plan_backward(
    op: Operator, arrays: Mapping[str, Typed], fusion: Fusion, may_keep_result: bool = True
) -> BackwardPlan:
    """Plans a backward pass that keeps no large array on which the gradients do not depend."""
    plan = _plan(op, arrays, fusion, keeps_y=False)
    # A sum's result says nothing about the signs of its terms.
    can_keep_result = may_keep_result and op.result_role == ELEMENTS
    if can_keep_result and ends_in_sign_keeping_activation(fusion, op.numbers):
        # The next layer keeps the result anyway, so it pays if it replaces any other array.
        from_result = _plan(op, arrays, fusion, keeps_y=True)
        if len(from_result.kept) <= len(plan.kept):
            return from_result
    return plan


def _plan(op: Operator, arrays: Mapping[str, Typed], fusion: Fusion, keeps_y: bool) -> BackwardPlan:
    names = [name for name in op.slots if name in arrays and not op.slots[name].state]
    trained = tuple(name for name in names if name != "x" and op.is_trained(name))
    keeps_h = fusion.stores and not needs_x(fusion, trained, keeps_y)
    derivative = differentiate(fusion, trained, keeps_h, keeps_y)
    with_elements = [
        name for name in fusion.operands if name in names and op.role(name) == ELEMENTS
    ]

    unread = set(with_elements) - {"x", *derivative.operands}
    kept = {name: name for name in names if name not in unread}
    if keeps_h:
        kept["x"] = "total"
    if keeps_y:
        kept["y"] = "y"

    shared = {}  # The gradient of each of these arrays is dy or dx itself, as a residual's is.
    # Past `lengths` a gradient is zero, and a sum's dy has another shape.
    can_share_dy = "lengths" not in arrays and op.result_role == ELEMENTS
    for name in trained:
        if name not in with_elements:
            continue
        term = derivative.terms[name]
        if term == DY and can_share_dy:
            shared[name] = "dy"
        elif term == derivative.terms["x"] and arrays[name].dtype == arrays["x"].dtype:
            shared[name] = "dx"
    computed = tuple(name for name in trained if name not in shared)
    return BackwardPlan(fusion=fusion, kept=kept, computed=computed, shared=shared)
