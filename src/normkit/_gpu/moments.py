"""Launch rules for group norm."""

from typing import Any

from triton import cdiv, next_power_of_2

from normkit._gpu import tiling
from normkit._gpu.kernels import moments, moments_on_chip
from normkit._gpu.program import Launch, Program
from normkit._gpu.tiling import Tiling
from normkit._ops.group_norm import GroupNorm
from normkit._ops.plan import ITEM_BYTES, Plan, Steps

# Memory is read in sectors of this many bytes. A narrower channels-last group would waste some,
# which matters only where the tensor is too large for the launches to dominate.
_SECTOR, _LAUNCH_BOUND = 32, 1 << 18
_PARAMETER_BAND = 16


def prepare(plan: Plan, op: GroupNorm) -> Steps:
    batch, outer, channels, inner = plan.fold
    size = channels // op.groups
    common = {"groups": op.groups, "group_size": size, "eps": op.eps, "ACTIVATION": op.activation}
    if outer == inner == 1:
        if tile := tiling.whole_rows(plan, batch, size, planar=False):
            return _on_chip(plan, tile, cdiv(batch, tile.rows), {**common, "FLAT": True})
    elif tile := _whole_group(plan, size):
        return _on_chip(plan, tile, batch, {**common, "FLAT": False})
    return _split(plan, op, common)


def _whole_group(plan: Plan, size: int) -> Tiling | None:
    _, outer, _, inner = plan.fold
    planar = inner > 1
    rows, width = (size, inner) if planar else (outer, size)
    rows, columns = (
        next_power_of_2(rows),
        next_power_of_2(tiling.vector_for(plan, width, planar)[1]),
    )
    is_wasteful = (
        not planar and size * ITEM_BYTES[plan.dtype] < _SECTOR and plan.size > _LAUNCH_BOUND
    )
    if is_wasteful or rows * columns > tiling.capacity(plan, tiling.ON_CHIP):
        return None
    return tiling.make_tiling(plan, rows, columns, width, planar)


def _parameters(plan: Plan, rows: int) -> Launch:
    channels = plan.fold.channels
    settings = {"channels": channels, "partial_rows": rows, "BAND": _PARAMETER_BAND}
    return Launch(moments.sum_parameter_gradients, cdiv(channels, _PARAMETER_BAND), 4, settings)


def _on_chip(plan: Plan, tile: Tiling, samples: int, common: dict[str, Any]) -> Steps:
    batch, outer, channels, inner = plan.fold
    settings = {**common, "batch": batch, "positions": outer * inner, "T": tile}
    forward, backward = (
        Launch(kernel, samples * common["groups"], tile.warps, settings)
        for kernel in (moments_on_chip.forward, moments_on_chip.backward)
    )
    tables = {"totals": ("float64", 2 * samples * channels)}
    both = Program(
        [backward, _parameters(plan, samples)], plan.backward_arrays("weight", "bias"), tables
    )
    return Steps(Program([forward], plan.forward_arrays("weight", "bias"), {}), both, both)


def _split(plan: Plan, op: GroupNorm, common: dict[str, Any]) -> Steps:
    batch, outer, channels, inner = plan.fold
    split = tiling.split(plan, batch, channels, outer * inner, planar=inner > 1)
    block = tiling.merge_block(common["group_size"] * split.pieces)
    across = min(next_power_of_2(split.pieces), block)
    settings = {**common, **split.settings(), "BLOCK": block, "ACROSS": across}

    def steps(reduce: Any, merge: Any, apply: Any) -> list[Launch]:
        return [
            Launch(reduce, split.reducers, split.tiling.warps, settings),
            Launch(merge, batch * op.groups, 4, settings),
            Launch(apply, split.appliers, split.tiling.warps, settings),
        ]

    forward = Program(
        steps(moments.reduce, moments.merge, moments.apply),
        plan.forward_arrays("weight", "bias"),
        {"partials": ("float64", 3 * split.partials)},
    )
    launches = steps(moments.reduce_gradient, moments.merge_gradient, moments.apply_gradient)
    lengths = {"partials": split.partials, "totals": batch * channels, "slopes": batch * op.groups}
    tables = {name: ("float64", 2 * length) for name, length in lengths.items()}
    backward, parameters_only = (
        Program([*some, _parameters(plan, batch)], plan.backward_arrays("weight", "bias"), tables)
        for some in (launches, launches[:2])
    )
    return Steps(forward, backward, parameters_only)
