"""A plan: a checked operator with concrete strides, and the interfaces around it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from normkit._ops import layout
from normkit._ops.layout import Fold, Order, Shape
from normkit._ops.operator import Array, Operator

ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class Memory(Protocol):
    """A framework's arrays on one device, as plans and kernels need them."""

    def empty(self, shape: Shape, strides: Shape, dtype: str) -> Array: ...

    def full(self, shape: Shape, value: float, dtype: str) -> Array: ...

    def conform(self, array: Array, shape: Shape, strides: Shape, dtype: str) -> Array:
        """The array itself if kernels can read it as these strides and dtype, else a copy.

        An array can be resized in place between two passes, so another shape is an error.
        """

    def address(self, array: Array) -> int: ...

    def threads(self) -> int: ...


class Steps(NamedTuple):
    """A device's kernels for one plan. Each takes a `Memory`, then the arrays that `Plan` names."""

    forward: Callable[..., None]
    backward: Callable[..., None]
    backward_parameters: Callable[..., None]  # gets None for dx


class Plan(NamedTuple):
    op: Operator
    shape: Shape
    size: int
    fold: Fold
    dtype: str
    parameter_dtype: str
    compute_dtype: str
    output_dtype: str
    strides: Shape  # of every large array that kernels see
    output_strides: Shape  # of the result that the caller sees
    statistics_size: int
    parameter_shape: Shape

    def forward_arrays(self, *parameters: str) -> dict[str, str]:
        """The names and dtypes of the forward step's arrays, in order."""
        inputs = {"x": self.dtype, "statistics": "float64"}
        return {"y": self.output_dtype, **inputs, **dict.fromkeys(parameters, self.parameter_dtype)}

    def backward_arrays(self, *parameters: str) -> dict[str, str]:
        inputs = {"dy": self.output_dtype, "x": self.dtype, "statistics": "float64"}
        small = [*parameters, *(f"d{name}" for name in parameters)]
        return {"dx": self.dtype, **inputs, **dict.fromkeys(small, self.parameter_dtype)}


def make_plan(
    op: Operator,
    arrays: Sequence[Any],
    strides: Sequence[int],
    output_order: Order,
    output_dtype: str,
) -> Plan:
    """Read the input where it lies if kernels can. Otherwise it is copied, once.

    `arrays` has an `ArraySpec` for the input and for each parameter that is present.
    """
    x, *parameters = (array for array in arrays if array is not None)
    shape = x.shape
    order = layout.memory_order(shape, strides)
    is_dense = layout.same_layout(shape, strides, layout.dense_strides(shape, order))
    for candidate in (order if is_dense else output_order, output_order, op.readable_order(shape)):
        if (fold := op.fold(shape, candidate)) is not None:
            break
    assert fold is not None
    kernel_strides = layout.dense_strides(shape, candidate)
    output_strides = layout.dense_strides(shape, output_order)
    if layout.same_layout(shape, kernel_strides, output_strides):
        kernel_strides = output_strides
    is_mixed = any(parameter.dtype != x.dtype for parameter in parameters)
    return Plan(
        op,
        shape,
        math.prod(shape),
        fold,
        x.dtype,
        "float32" if is_mixed else x.dtype,
        op.compute_dtype(x.dtype),
        output_dtype,
        kernel_strides,
        output_strides,
        op.statistics_size(fold),
        parameters[0].shape if parameters else (fold.channels,),
    )
