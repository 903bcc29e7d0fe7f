"""Norms over ranks that each hold a part. Only per-group sums travel."""

import dataclasses
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normkit._core.chain import Chain
from normkit._core.slots import Arrays
from normkit._ops import formulas, moments
from normkit._ops.checks import Refusal
from normkit._ops.operator import Operator
from normkit.torch import _private
from normkit.torch._operators import arguments, fallback, primitives
from normkit.torch._sharding.parts import Part


@_private.disable_compiler
def normalize(
    record: Any, arrays: Arrays, attributes: Sequence[Any], groups: Sequence[Any], *result: Any
) -> Tensor:
    """Moments over all ranks. One may hold a single value, so pass `unbiased` as False."""
    part = Part(record, arrays, attributes, *result)
    _check_groups("SyncBatchNorm" if part.op.pooled else record.name, groups)
    groups = [group for group in groups if group.size() > 1]
    statistics, count = (_join_by_kernels if part.call else _join_by_formula)(part, groups)
    own = part.count  # Autograd holds `join`, which must not keep the part's tensors alive.

    def join(slopes: Tensor) -> Tensor:
        slopes.mul_(own).div_(count.clamp(min=1))
        for group in groups:
            dist.all_reduce(slopes, group=group)
        return slopes

    return part.apply(statistics, join)


def _differentiable() -> Any:
    """A build of PyTorch without torch.distributed lacks this module."""
    import torch.distributed.nn.functional

    return torch.distributed.nn.functional


def slices(op: Operator, arrays: Arrays, groups: Sequence[Any], dtype: torch.dtype) -> Tensor:
    """Renorm or weight norm of slices that span ranks: the formula, with shared reductions."""

    def total(x: Tensor, axes: list[int]) -> Tensor:
        return functools.reduce(
            lambda sums, group: _differentiable().all_reduce(sums, group=group),
            groups,
            primitives.sum(x, axes),
        )

    def peak(x: Tensor, axes: list[int]) -> Tensor:
        found = (primitives.max if x.numel() else primitives.sum)(x, axes).clone()
        for group in groups:
            dist.all_reduce(found, dist.ReduceOp.MAX, group)
        return found

    xp = SimpleNamespace(**vars(primitives) | {"sum": total, "max": peak})
    found = op.formula(xp, formulas.widened(xp, op, arrays), Chain())
    return fallback.finish(op, arrays["x"], found, dtype, None)["y"]


def _check_groups(function: str, groups: Sequence[Any]) -> None:
    for group in groups:
        if not isinstance(group, dist.ProcessGroup):
            expected = "a torch.distributed.ProcessGroup that this rank is in"
            refusal = Refusal("process_group", f"is {group!r}", expected, wrong_type=True)
            raise arguments.error(refusal, function)


def _join_by_kernels(part: Part, groups: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The statistics and the count of the whole, from one collective for each group.

    Every rank gets every part, and merges them in the same order to the same bits.
    """
    call: Any = part.call
    size, arrays = call.problem.statistics.shape[0], part.arrays
    whole = call.memory.full((size + 1,), part.count, "float64")
    call.measure(arrays, whole[:size])
    running = {name: arrays[name] for name in call.problem.updated}
    for group in groups[:-1]:
        whole = call.join(_gather(whole, group), group.size(), {})
    parts = _gather(whole, groups[-1]) if groups else whole
    whole = call.join(parts, len(parts) // len(whole), running)
    return whole[:size], whole[size]


def _join_by_formula(part: Part, groups: Sequence[Any]) -> tuple[Tensor, Tensor]:
    statistics = part.measure()
    count = statistics.new_full((), part.count)
    for group in groups:
        sent = torch.cat([statistics.flatten(), count[None]])
        gathered = _gather(sent, group).view(group.size(), -1)
        counts = gathered[:, -1].detach()
        parts = gathered[:, :-1].reshape(len(gathered), *statistics.shape)
        joined = moments.join(counts[:, None, None], parts[..., 0], parts[..., 1])
        statistics, count = torch.stack(joined, -1), counts.sum()
    if part.op.updated(part.arrays):
        op: Any = dataclasses.replace(part.op, unbiased=True)  # type: ignore[type-var]
        mean, variance = statistics.detach().unbind(-1)
        for name, new in op.blend(primitives, mean, variance, count, part.arrays).items():
            primitives.assign(part.arrays[name], new)
    return statistics, count


def _gather(values: Tensor, group: Any) -> Tensor:
    if values.requires_grad:
        return torch.cat(_differentiable().all_gather(values, group))
    gathered = values.new_empty(group.size() * len(values))
    # The first name is newer, and the second is deprecated beside it.
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(gathered, values, group)
    return gathered
