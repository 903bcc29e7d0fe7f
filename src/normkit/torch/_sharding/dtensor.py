"""Runs the kernels on each rank's shard of a `DTensor`. Roles say how the other arrays are cut."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from normkit._core import layout
from normkit._core.slots import CHANNELS, ELEMENTS, SAMPLE_CHANNELS, SAMPLES
from normkit._ops import InstanceNorm, Renorm, WeightNorm
from normkit._ops.group_norm import GroupNorm
from normkit._ops.operator import Attributes, Operator
from normkit._ops.parts import GroupNormOfPart
from normkit.torch._operators import fallback, policy
from normkit.torch._operators.aliases import ProcessGroup, Tensors
from normkit.torch._sharding import ranks

# This maps the input's axes to those of an array of each role.
_AXES = {CHANNELS: {1: 0}, SAMPLE_CHANNELS: {0: 0, 1: 1}, SAMPLES: {0: 0}}

Apply = Callable[[type[Operator], Tensors, Attributes, torch.dtype], Tensor]
"""The dispatcher has this type, and gets local tensors."""


class _LocalResult(NamedTuple):
    x: DTensor  # The input has been redistributed, and so has the result's placements.
    y: Tensor  # This is the rank's own shard.


def apply(op: Operator, arrays: Tensors, dtype: torch.dtype, apply_locally: Apply) -> Tensors:
    x, sharding = arrays["x"], policy.POLICIES[op.name].sharding
    assert isinstance(x, DTensor)
    found = None
    if sharding == policy.BY_POSITIONS:
        assert isinstance(op, GroupNorm | InstanceNorm)
        found = _by_positions(op, x, arrays, dtype, apply_locally)
    elif sharding == policy.BY_SLICES:
        assert isinstance(op, Renorm | WeightNorm)
        found = _by_slices(op, x, arrays, dtype, apply_locally)
    if found is None:
        return fallback.native(op, arrays, dtype, None)
    x, y = found
    strides = layout.dense_strides(x.shape, policy.output_order(op, x))
    return {"y": DTensor.from_local(y, x.device_mesh, x.placements, shape=x.shape, stride=strides)}


def _by_positions(
    op: GroupNorm | InstanceNorm,
    x: DTensor,
    arrays: Tensors,
    dtype: torch.dtype,
    apply_locally: Apply,
) -> _LocalResult | None:
    """Normalizes each shard, or returns None if shards cannot update the running statistics."""
    state = [array for name, array in arrays.items() if op.slots[name].state]
    is_whole = all(p.is_replicate() for array in state for p in getattr(array, "placements", ()))
    if state and not (op.pooled and is_whole):
        return None
    # A shard may not cut a group of channels, running statistics, or an axis that has lengths.
    groups = op.group_count(x.shape[1])
    cuts_channels = not op.pooled and _keeps_groups(groups, x)
    x = _sharded_on(
        x, [a for a in range(2 if "lengths" in arrays else x.ndim) if a != 1 or cuts_channels]
    )
    local = {name: _local(array, x, op.role(name)) for name, array in arrays.items() if name != "x"}
    local = {"x": x.to_local(), **local}
    process_groups = _process_groups(x, range(0 if op.pooled else 2, x.ndim))
    if isinstance(op, GroupNorm):
        share = max(groups * local["x"].shape[1] // max(x.shape[1], 1), 1)
        record = GroupNormOfPart if process_groups else GroupNorm
        op = dataclasses.replace(record(**op.attributes), groups=share)
    elif process_groups and op.training:
        op = dataclasses.replace(op, unbiased=False)
    else:
        process_groups = []
    if process_groups:
        return _LocalResult(
            x, ranks.normalize(type(op), local, op.attributes, process_groups, dtype)
        )
    return _LocalResult(x, apply_locally(type(op), local, op.attributes, dtype))


def _by_slices(
    op: Renorm | WeightNorm, x: DTensor, arrays: Tensors, dtype: torch.dtype, apply_locally: Apply
) -> _LocalResult:
    x = _sharded_on(x, range(x.ndim))
    local = {"x": x.to_local()}
    if (gain := arrays.get("gain")) is not None:
        local["gain"] = _cut(
            gain, x, {} if op.axis is None else {op.axis: op.axis if gain.ndim > 1 else 0}
        )
    if groups := _process_groups(x, [axis for axis in range(x.ndim) if axis != op.axis]):
        return _LocalResult(x, ranks.slices(op, local, groups, dtype))
    return _LocalResult(x, apply_locally(type(op), local, op.attributes, dtype))


def _keeps_groups(groups: int, x: DTensor) -> bool:
    size, chunk = max(x.shape[1] // max(groups, 1), 1), x.shape[1]
    for index, placement in enumerate(x.placements):
        if placement == Shard(1):
            if (chunk := max(math.ceil(chunk / x.device_mesh.size(index)), 1)) % size:
                return False
            if x.shape[1] % chunk and x.placements.count(placement) > 1:
                return False  # Uneven parts would be cut again.
    return True


def _sharded_on(x: DTensor, axes: Collection[int]) -> DTensor:
    """Redistributes x, so that it has no pending sums and is whole along the other axes."""
    placements = [p if type(p) is Shard and p.dim in axes else Replicate() for p in x.placements]
    return x if tuple(placements) == x.placements else x.redistribute(x.device_mesh, placements)


def _process_groups(x: DTensor, axes: Collection[int]) -> list[ProcessGroup]:
    sharded = (i for i, p in enumerate(x.placements) if isinstance(p, Shard) and p.dim in axes)
    return [x.device_mesh.get_group(i) for i in sharded]


def _local(array: Tensor, x: DTensor, role: str) -> Tensor:
    if role != ELEMENTS:
        return _cut(array, x, _AXES[role])
    return _on_mesh(array, x).redistribute(x.device_mesh, x.placements).to_local()


def _on_mesh(array: Tensor, x: DTensor) -> DTensor:
    if isinstance(array, DTensor):
        return array
    return DTensor.from_local(
        array, x.device_mesh, [Replicate()] * x.device_mesh.ndim, run_check=False
    )


def _cut(parameter: Tensor, x: DTensor, axes: Mapping[int, int]) -> Tensor:
    """Returns the part that goes with x's shard. `axes` maps x's axes to the parameter's.

    Its gradient stays a pending sum over the ranks that share it, so nothing is sent here.
    """
    mesh, whole = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    parameter = _on_mesh(parameter, x)
    pending = [Partial() if p.is_shard() else Replicate() for p in x.placements]
    along = [
        Shard(axes[p.dim]) if isinstance(p, Shard) and p.dim in axes else None for p in x.placements
    ]
    if parameter.placements == tuple(shard or Replicate() for shard in along):
        gradient = [shard or other for shard, other in zip(along, pending, strict=True)]
        return parameter.to_local(grad_placements=gradient)
    if list(parameter.placements) != whole:
        parameter = parameter.redistribute(mesh, whole)
    local = parameter.to_local(grad_placements=pending)
    for index, shard in enumerate(along):
        if shard:  # This cuts as `torch.chunk` does, and leaves empty shards at the end.
            step = math.ceil(local.shape[shard.dim] / mesh.size(index))
            start = step * mesh.get_local_rank(index)
            local = local[(slice(None),) * shard.dim + (slice(start, start + step),)]
    return local
