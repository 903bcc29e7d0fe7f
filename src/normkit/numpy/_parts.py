"""Group norm in two steps, with statistics from an image's other parts in between."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from normkit._core.slots import Arrays
from normkit._ops import parts
from normkit._ops.parts import GroupNormOfPart, GroupStatistics
from normkit.numpy import _bridge
from normkit.numpy._memory import Array


def accumulate(
    arguments: Arrays, num_groups: Any, previous: Any, channel_axis: Any
) -> GroupStatistics:
    arrays, attributes = (
        _bridge.as_arrays(GroupNormOfPart, arguments),
        (num_groups, 0.0, channel_axis, None),
    )
    op, call = _bridge.call_for(GroupNormOfPart, arrays, attributes, None)
    assert call
    shape, count = parts.extents(op, arrays["x"].shape)
    if previous is not None:
        _check("group_statistics", "previous", previous, op, arrays["x"])
    return parts.extend(previous, count, call.measure(arrays).reshape(*shape, 2), np.stack)


def vjp(
    arguments: Arrays,
    positional: Sequence[str],
    attributes: Sequence[Any],
    statistics: Any,
    out: Any,
    out_dtype: Any,
) -> tuple[Array, _bridge.Pullback]:
    arrays = _bridge.as_arrays(GroupNormOfPart, arguments)
    dtype = _bridge.result_dtype("group_norm", arrays.get("x"), out, out_dtype)
    op, call = _bridge.call_for(GroupNormOfPart, arrays, attributes, dtype)
    assert call
    _check("group_norm", "statistics", statistics, op, arrays["x"])
    named = call.apply(arrays, np.stack([statistics.mean, statistics.variance], -1).ravel())
    if out is not None:
        out[...] = named["y"]
    backward = functools.partial(call.backward_in_halves, join=np.zeros_like, needs_dx=True)
    pullback = _bridge.pullback_of(op, named, call.problem.tape, positional, backward, out)
    return named["y"] if out is None else out, pullback


def _check(function: str, name: str, statistics: Any, op: Any, x: Any) -> None:
    def describe(_: str, array: Any) -> Any:
        return _bridge.describe(np.asarray(array))

    with _bridge.refusals(function):
        parts.check(name, statistics, _bridge.describe(x), parts.extents(op, x.shape)[0], describe)
