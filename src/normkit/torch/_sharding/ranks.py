"""Normalizes over ranks that each hold a part. Only per-group sums travel."""

import dataclasses
import functools
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normkit._core.fusion import Fusion
from normkit._ops import Renorm, WeightNorm, formulas, moments
from normkit._ops.batch_norm import InstanceNorm
from normkit._ops.checks import ArgumentError
from normkit._ops.operator import Attributes, Operator
from normkit.torch import _private
from normkit.torch._operators import arguments, fallback, primitives
from normkit.torch._operators.aliases import OptionalTensors, ProcessGroup, Tensors
from normkit.torch._sharding.parts import Part


class _Whole(NamedTuple):
    """The statistics of the tensor that the parts make up."""

    statistics: Tensor
    size: Tensor  # Each mean is taken over this many values.


@_private.disable_compiler
def normalize(
    record: type[Operator],
    arrays: OptionalTensors,
    attributes: Attributes,
    groups: Sequence[ProcessGroup],
    out_dtype: torch.dtype | None = None,
    inplace: bool = False,
) -> Tensor:
    """Normalizes over all ranks. A rank may hold a single value, so pass `unbiased` as False."""
    part = Part(record, arrays, attributes, out_dtype, inplace)
    _check_groups("SyncBatchNorm" if part.op.pooled else record.name, groups)
    groups = [group for group in groups if group.size() > 1]
    statistics, count = (_join_by_kernels if part.call else _join_by_formula)(part, groups)
    own = part.count  # Autograd holds `join`, which must not keep the part's tensors alive.

    def join(gradient_means: Tensor) -> Tensor:
        gradient_means.mul_(own).div_(count.clamp(min=1))
        for group in groups:
            dist.all_reduce(gradient_means, group=group)
        return gradient_means

    return part.apply(statistics, join)


def _differentiable() -> ModuleType:
    """Imports the differentiable collectives late, as a build of PyTorch may lack them."""
    import torch.distributed.nn.functional

    return torch.distributed.nn.functional


def slices(
    op: Renorm | WeightNorm, arrays: Tensors, groups: Sequence[ProcessGroup], dtype: torch.dtype
) -> Tensor:
    """Runs the formula of renorm or weight norm with shared reductions, as slices span ranks."""

    def total(x: Tensor, axes: list[int]) -> Tensor:
        return functools.reduce(
            lambda sums, group: _differentiable().all_reduce(sums, group=group),
            groups,
            primitives.sum(x, axes),
        )

    def peak(x: Tensor, axes: list[int]) -> Tensor:
        found = primitives.max(x, axes).clone()
        for group in groups:
            dist.all_reduce(found, dist.ReduceOp.MAX, group)
        return found

    xp = SimpleNamespace(**vars(primitives) | {"sum": total, "max": peak})
    # Formulas take short cuts on empty axes, and this rank must make the others' collectives.
    # So an empty shard gets zeros, which add nothing to any norm.
    x = arrays["x"]
    margins = [(0, 1 if size == 0 and axis != op.axis else 0) for axis, size in enumerate(x.shape)]
    widths = [width for pair in reversed(margins) for width in pair]
    padded = torch.nn.functional.pad(x, widths) if any(widths) else x
    y = op.formula(xp, formulas.widened(xp, op, {**arrays, "x": padded}), Fusion())["y"]
    own = y[tuple(slice(size) for size in x.shape)]
    return fallback.finish(op, x, {"y": own}, dtype, None)["y"]


def _check_groups(function: str, groups: Sequence[object]) -> None:
    for group in groups:
        if not isinstance(group, dist.ProcessGroup):
            expected = "a torch.distributed.ProcessGroup that this rank is in"
            argument_error = ArgumentError(
                "process_group", f"is {group!r}", expected, wrong_type=True
            )
            raise arguments.error(argument_error, function)


def _join_by_kernels(part: Part, groups: Sequence[ProcessGroup]) -> _Whole:
    """Joins the parts' statistics, with one collective for each group.

    Every rank gets every part, and merges them in the same order.
    """
    call = part.call
    assert call is not None
    size, arrays = call.problem.statistics.shape[0], part.arrays
    whole = call.memory.full((size + 1,), part.count, "float64")
    call.split.measure(arrays, whole[:size])
    running = {name: arrays[name] for name in call.problem.updated}
    for group in groups[:-1]:
        whole = call.split.join(_gather(whole, group), group.size(), {})
    parts = _gather(whole, groups[-1]) if groups else whole
    whole = call.split.join(parts, len(parts) // len(whole), running)
    return _Whole(whole[:size], whole[size])


def _join_by_formula(part: Part, groups: Sequence[ProcessGroup]) -> _Whole:
    """Sends the same messages as `_join_by_kernels`, since another rank may be running that."""
    statistics = part.measure()
    count = statistics.new_full((), part.count)
    for group in groups:
        sent = torch.cat([statistics.flatten(), count[None]])
        gathered = _gather(sent, group).view(group.size(), -1)
        counts = gathered[:, -1]
        parts = gathered[:, :-1].reshape(len(gathered), *statistics.shape)
        joined = moments.join(counts[:, None, None], parts[..., 0], parts[..., 1])
        statistics, count = torch.stack(joined, -1), counts.sum()
    if part.op.updated(part.arrays):
        assert isinstance(part.op, InstanceNorm)
        op = dataclasses.replace(part.op, unbiased=True)
        mean, variance = statistics.unbind(-1)
        for name, new in op.blend(primitives, mean, variance, count, part.arrays).items():
            primitives.assign(part.arrays[name], new)
    return _Whole(statistics, count)


def _gather(values: Tensor, group: ProcessGroup) -> Tensor:
    gathered = values.new_empty(group.size() * len(values))
    # The first name is newer, and the second is deprecated beside it.
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(gathered, values, group)
    return gathered
