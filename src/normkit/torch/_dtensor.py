"""`DTensor` inputs: kernels run on each rank's shard."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from normkit._ops import layout
from normkit._ops.batch_norm import BatchNorm, InstanceNorm
from normkit._ops.group_norm import GroupNorm
from normkit._ops.operator import Operator
from normkit._ops.renorm import Renorm
from normkit._ops.weight_norm import WeightNorm
from normkit.torch import _bridge, _conventions, _distributed, _fallback


def apply(op: Operator, tensors: Sequence[Any], widen: bool) -> Any:
    x = tensors[0]
    if isinstance(op, Renorm | WeightNorm):
        return _slices(op, _sharded_on(x, range(x.ndim)), tensors[1:], widen)
    if isinstance(op, InstanceNorm) and tensors[-1] is None and not op.pooled:
        op = GroupNorm(max(x.shape[1], 1), op.eps, 1, op.activation)
        tensors = *tensors[:3], None, None, tensors[3]
    if isinstance(op, GroupNorm):
        # A shard may not cut a group of channels, nor an axis that has lengths.
        axes = range(x.ndim if tensors[-1] is None else 2)
        x = _sharded_on(x, [axis for axis in axes if axis != 1 or _keeps_groups(op, x)])
        return _group_norm(op, x, tensors[1:])
    is_whole = (all(p.is_replicate() for p in getattr(t, "placements", ())) for t in tensors[-2:])
    if isinstance(op, BatchNorm) and all(is_whole):
        return _batch_norm(op, _sharded_on(x, [0, *range(2, x.ndim)]), tensors[1:])
    return _fallback.native(op, tensors, widen)


def _keeps_groups(op: GroupNorm, x: DTensor) -> bool:
    size, chunk = max(x.shape[1] // op.groups, 1), x.shape[1]
    for index, placement in enumerate(x.placements):
        if placement == Shard(1):
            if (chunk := max(math.ceil(chunk / x.device_mesh.size(index)), 1)) % size:
                return False
            if x.shape[1] % chunk and x.placements.count(placement) > 1:  # uneven, and cut again
                return False
    return True


def _batch_norm(op: BatchNorm, x: DTensor, parameters: Sequence[Any]) -> DTensor:
    local = x.to_local(), *(_local(parameter, x, {}) for parameter in parameters)
    if op.training and (groups := _process_groups(x, range(x.ndim))):
        return _spread(
            op, x, _distributed.batch_norm(local, op.momentum, op.eps, op.activation, groups)
        )
    return _spread(op, x, _bridge.apply(BatchNorm, local, *vars(op).values()))


def _sharded_on(x: DTensor, axes: Collection[int]) -> DTensor:
    """Without pending sums, and whole along the other axes."""
    placements = [p if type(p) is Shard and p.dim in axes else Replicate() for p in x.placements]
    return x if tuple(placements) == x.placements else x.redistribute(x.device_mesh, placements)


def _process_groups(x: DTensor, axes: Collection[int]) -> list[Any]:
    sharded = (i for i, p in enumerate(x.placements) if isinstance(p, Shard) and p.dim in axes)
    return [x.device_mesh.get_group(i) for i in sharded]


def _slices(op: Renorm | WeightNorm, x: DTensor, gains: Sequence[Any], widen: bool) -> DTensor:
    axes = {} if op.axis is None else {op.axis: op.axis if gains and gains[0].ndim > 1 else 0}
    local = x.to_local(), *(_local(gain, x, axes) for gain in gains)
    if groups := _process_groups(x, [axis for axis in range(x.ndim) if axis != op.axis]):
        return _spread(op, x, _distributed.slices(op, local, groups, widen))
    return _spread(op, x, _bridge.apply(type(op), local, *vars(op).values(), widen=widen))


def _group_norm(op: GroupNorm, x: DTensor, parameters: Sequence[Any]) -> DTensor:
    axes = {1: 0}, {1: 0}, {0: 0, 1: 1}, {0: 0, 1: 1}, {0: 0}
    local = x.to_local(), *(_local(p, x, a) for p, a in zip(parameters, axes, strict=True))
    groups = max(op.groups * local[0].shape[1] // max(x.shape[1], 1), 1)
    attributes = groups, op.eps, 1, op.activation
    if strips := _process_groups(x, range(2, x.ndim)):
        return _spread(op, x, _distributed.group_norm(local, attributes, strips))
    return _spread(op, x, _bridge.apply(GroupNorm, local, *attributes))


def _local(parameter: Any, x: DTensor, axes: Mapping[int, int]) -> Any:
    """The part that goes with x's shard. `axes` maps x's axes to the parameter's.

    Its gradient stays a pending sum over the ranks that share it, so nothing is sent here.
    """
    if parameter is None:
        return None
    mesh, whole = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    if not isinstance(parameter, DTensor):
        parameter = DTensor.from_local(parameter, mesh, whole, run_check=False)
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
    sizes, starts = compute_local_shape_and_global_offset(x.shape, mesh, x.placements)
    for axis, own in axes.items():
        local = local.narrow(own, starts[axis], sizes[axis])
    return local


def _spread(op: Operator, x: DTensor, y: Any) -> DTensor:
    strides = layout.dense_strides(x.shape, _conventions.output_order(op, x.shape, x.stride()))
    return DTensor.from_local(y, x.device_mesh, x.placements, shape=x.shape, stride=strides)
