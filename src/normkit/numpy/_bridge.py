"""Sends each call to a kernel or to the operator's formula. Every public function ends here."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from normkit import _cpu
from normkit._core import cache, layout
from normkit._core.slots import as_float
from normkit._ops import formulas
from normkit._ops.binding import OperatorCall
from normkit._ops.lowering import plan_backward
from normkit._ops.moments import OverPositions, check_length_values
from normkit._ops.operator import Attributes, Operator
from normkit.numpy import _arguments, _primitives
from normkit.numpy._arguments import Given
from normkit.numpy._memory import DTYPES, Array, NumpyMemory
from normkit.numpy._pullbacks import Pullback, has_gradient, make_pullback


def vjp(
    record: type[Operator],
    given: Given,
    positional: Sequence[str],
    attributes: Attributes,
    out: Array | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Any, Pullback]:
    """The result, which is a pair for an operator that adds a residual, and its pullback.

    `positional` names the arrays whose gradients make up the pullback's tuple.
    """
    arrays = _arguments.as_arrays(record, given)
    dtype = _arguments.result_dtype(record.name, arrays.get("x"), out, out_dtype)
    op, call = call_for(record, arrays, attributes, dtype)
    x = arrays["x"]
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
    named = call.forward(arrays, None if out is None else np.asarray(out))
    backward = functools.partial(call.backward, needs_dx=has_gradient(x))
    pullback = make_pullback(op, named, call.problem.backward_plan, positional, backward, out)
    result = call.results(named) if out is None else out
    return result, pullback


def call_for(
    record: type[Operator],
    arrays: Mapping[str, Array],
    attributes: Attributes,
    out_dtype: str | None,
) -> tuple[Operator, OperatorCall[Array] | None]:
    """The checked operator, and its call unless kernels do not cover it."""
    layouts = [(name, a.shape, a.dtype, a.strides, a.flags.aligned) for name, a in arrays.items()]
    entries = cache.entries_for(
        NumpyMemory, record, out_dtype, *layouts, *attributes, *attributes.values()
    )
    if not entries:
        op = _arguments.check(record, arrays, attributes)
        call = _bind(op, arrays, out_dtype) if op.has_kernels else None
        entries.append((op, call))
    return entries[0]


def _bind(op: Operator, arrays: Mapping[str, Array], out_dtype: str | None) -> OperatorCall[Array]:
    x = arrays["x"]
    memory = NumpyMemory()
    return OperatorCall(
        op,
        arrays,
        memory,
        _cpu,
        order=layout.memory_order(x.shape, memory.strides(x)),
        dtype=out_dtype or as_float(x.dtype.name),
        # Nothing would tell a pullback that the caller has changed the result.
        may_keep_result=False,
    )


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
    fusion = op.fusion(arrays, as_float(x.dtype.name))
    backward_plan = plan_backward(op, arrays, fusion, may_keep_result=False)

    @np.errstate(all="ignore")
    def backward(named: dict[str, Array]) -> Mapping[str, Array]:
        return formulas.gradients(_primitives, op, named, backward_plan)  # type: ignore[misc]

    return y, make_pullback(op, arrays, backward_plan, positional, backward, out)
