"""Group norm in two steps, with statistics from an image's other parts in between."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from normkit._core.slots import ArraySpec
from normkit._ops import parts
from normkit._ops.binding import OperatorCall
from normkit._ops.operator import Attributes
from normkit._ops.parts import GroupNormOfPart, GroupStatistics
from normkit.numpy import _arguments, _bridge
from normkit.numpy._arguments import Given
from normkit.numpy._memory import Array
from normkit.numpy._pullbacks import Pullback, has_gradient, make_pullback, take_request


def accumulate(
    given: Given, num_groups: int, previous: GroupStatistics[Array] | None, channel_axis: int
) -> GroupStatistics[Array]:
    """Returns this part's statistics, merged with `previous`."""
    arrays = _arguments.as_arrays(GroupNormOfPart, given)
    attributes = {"groups": num_groups, "eps": 0.0, "channel_axis": channel_axis}
    op, call = _call_for(arrays, attributes, out_dtype=None)
    shape, count = parts.extents(op, arrays["x"].shape)
    if previous is not None:
        _check_statistics("group_statistics", "previous", previous, op, arrays["x"])
    measured = call.split.measure(op.in_slots(arrays)).reshape(*shape, 2)
    return parts.extend(previous, count, measured, np.stack)  # type: ignore[type-var]


def vjp(
    given: Given,
    positional: Sequence[str],
    attributes: Attributes,
    statistics: GroupStatistics[Array],
    out: Array | None,
    out_dtype: DTypeLike | None,
) -> tuple[Array, Pullback]:
    """Returns the norm with the given statistics, and a pullback that takes them for constants."""
    take_request()  # The statistics are given, so a pullback costs nothing to keep.
    arrays = _arguments.as_arrays(GroupNormOfPart, given)
    dtype = _arguments.result_dtype("group_norm", arrays.get("x"), out, out_dtype)
    op, call = _call_for(arrays, attributes, dtype)
    _check_statistics("group_norm", "statistics", statistics, op, arrays["x"])
    pairs = np.stack([statistics.mean, statistics.variance], -1).ravel()
    named = call.split.apply(op.in_slots(arrays), pairs)
    y = named["y"]
    if out is not None:
        out[...] = y
        y = out
    # With constant statistics, dx has no terms in the means of the gradient.
    backward = functools.partial(
        call.split.backward, join=np.zeros_like, needs_dx=has_gradient(arrays["x"])
    )
    return y, make_pullback(op, named, call.problem.backward_plan, positional, backward, out)


def _call_for(
    arrays: Mapping[str, Array], attributes: Attributes, out_dtype: str | None
) -> tuple[GroupNormOfPart, OperatorCall[Array]]:
    op, call = _bridge.call_for(GroupNormOfPart, arrays, attributes, out_dtype)
    assert isinstance(op, GroupNormOfPart) and call is not None  # Kernels cover every group norm.
    return op, call


def _check_statistics(
    function: str, name: str, statistics: object, op: GroupNormOfPart, x: Array
) -> None:
    def describe(_: str, array: ArrayLike) -> ArraySpec:
        return _arguments.describe(np.asarray(array))

    shape, _ = parts.extents(op, x.shape)
    with _arguments.argument_errors(function):
        parts.check(name, statistics, _arguments.describe(x), shape, describe)
