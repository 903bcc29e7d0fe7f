"""Sends each call to a kernel or to the operator's formula. Every public function ends here."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from normkit import _cpu
from normkit._core import layout
from normkit._core.dispatch import BoundCall, dispatcher
from normkit._core.slots import as_float
from normkit._ops import formulas
from normkit._ops.binding import OperatorCall
from normkit._ops.lowering import plan_backward
from normkit._ops.moments import OverPositions, check_length_values
from normkit._ops.operator import Attributes, Operator
from normkit.numpy import _arguments, _primitives
from normkit.numpy._arguments import Given
from normkit.numpy._memory import DTYPES, Array, NumpyMemory
from normkit.numpy._pullbacks import Pullback, has_gradient, make_pullback, take_request


def vjp(
    record: type[Operator],
    given: Given,
    positional: Sequence[str],
    attributes: Attributes,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Any, Pullback]:
    """Returns the result, which is a pair for an operator that adds a residual, and its pullback.

    `positional` names the arrays whose gradients make up the pullback's tuple.
    """
    wants_pullback = take_request()
    arrays = _arguments.as_arrays(record, given)
    dtype = _arguments.result_dtype(record.name, arrays.get("x"), out, out_dtype)
    op, call = call_for(record, arrays, attributes, dtype)
    x, arrays = arrays["x"], op.in_slots(arrays)
    if call is None:
        return _by_formula(op, arrays, positional, out, dtype or as_float(x.dtype.name))
    # The cache's key has neither an array's values nor whether it can be written.
    if "lengths" in arrays or call.problem.updated:
        with _arguments.argument_errors(op.name):
            if "lengths" in arrays:
                assert isinstance(op, OverPositions)
                check_length_values(arrays["lengths"].tolist(), x.shape, op.channel_axis)
            for name in call.problem.updated:
                _arguments.require_writable(name, given[name])
    named = call.forward(arrays, None if out is None else np.asarray(out), wants_pullback)
    result = call.results(named) if out is None else out
    if not wants_pullback:
        return result, None  # type: ignore[return-value]  # A plain function drops it.
    backward = functools.partial(call.backward, needs_dx=has_gradient(x))
    return result, make_pullback(op, named, call.problem.backward_plan, positional, backward, out)


def _describe(arrays: Mapping[str, Array]) -> Hashable:
    return tuple(
        [(name, a.shape, a.dtype, a.strides, a.flags.aligned) for name, a in arrays.items()]
    )


def _bind(
    record: type[Operator], arrays: Mapping[str, Array], attributes: Attributes, dtype: str | None
) -> BoundCall:
    op, x = _arguments.check(record, arrays, attributes), arrays["x"]
    if not op.has_kernels:
        return BoundCall(lambda _: (op, None))
    memory = NumpyMemory()
    call = OperatorCall(
        op,
        op.in_slots(arrays),
        memory,
        _cpu,
        order=layout.memory_order(x.shape, memory.strides(x)),
        dtype=dtype or as_float(x.dtype.name),
        # Nothing would tell a pullback that the caller has changed the result.
        may_keep_result=False,
    )
    return BoundCall(lambda _: (op, call))


call_for: Callable[..., tuple[Operator, OperatorCall[Array] | None]] = dispatcher(_describe, _bind)
"""This returns the checked operator, and its call if kernels cover it."""


def _by_formula(
    op: Operator,
    arrays: Mapping[str, Array],
    positional: Sequence[str],
    out: Array | None,
    dtype: str,
) -> tuple[Array, Pullback]:
    x = arrays["x"]
    y = np.empty_like(x, DTYPES[dtype]) if out is None else out
    with np.errstate(all="ignore"):
        y[...] = formulas.results(_primitives, op, arrays, dtype)["y"]  # type: ignore[misc]
    fusion = op.fusion(as_float(x.dtype.name))
    backward_plan = plan_backward(op, arrays, fusion, may_keep_result=False)

    @np.errstate(all="ignore")
    def backward(named: dict[str, Array]) -> Mapping[str, Array]:
        return formulas.gradients(_primitives, op, named, backward_plan)  # type: ignore[misc]

    return y, make_pullback(op, arrays, backward_plan, positional, backward, out)
