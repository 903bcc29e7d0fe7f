"""Schedules renorm and weight norm."""

from triton import cdiv

from normkit._core.problem import Problem, Slices, Stage
from normkit._gpu.kernels import slices
from normkit._gpu.launch import Launch, Schedule, Table
from normkit._gpu.schedules import tiling

# A slice made of shorter runs is summed down columns, so that loads stay coalesced.
_SHORTEST_RUN = 128


def schedule(problem: Problem, reduction: Slices, stage: Stage) -> Schedule:
    _, outer, count, inner = problem.collapsed
    arrays, common = problem.arrays(stage), {**reduction._asdict(), "NORM": reduction.norm}
    is_lean = tiling.needs_lean(problem, stage)
    if outer == 1 and (tile := tiling.whole_rows(problem, inner)):
        if is_lean:
            tile = tiling.lean(tile, inner)
        settings = {**common, "channels": count, "positions": inner, "T": tile}
        kernel = slices.forward_on_chip if stage.is_forward else slices.backward_on_chip
        return Schedule([Launch(kernel, cdiv(count, tile.rows), tile.warps, settings)], arrays, {})

    if outer == 1 or inner >= _SHORTEST_RUN:
        split = tiling.split(problem, outer, count, inner, planar=True, is_lean=is_lean)
    else:
        split = tiling.split(problem, 1, count * inner, outer, planar=False, is_lean=is_lean)
    per_slice = split.partials // count
    settings = {
        **common,
        **split.settings(),
        "group_size": split.channels // count,
        "per_slice": per_slice,
        "BLOCK": tiling.merge_block(per_slice),
    }
    tables = {
        "partials": Table("float64", 2 * split.partials),
        "factors": Table(problem.compute_dtype, slices.FACTORS.value * count),
    }
    sizes = (split.reducers, split.tiling.warps), (count, 2), (split.appliers, split.tiling.warps)
    kernels = (
        (slices.reduce, slices.merge, slices.apply)
        if stage.is_forward
        else (slices.reduce_gradient, slices.merge_gradient, slices.apply_gradient)
    )
    launches = [
        Launch(kernel, *size, settings) for kernel, size in zip(kernels, sizes, strict=True)
    ]
    return Schedule(launches[: 2 if stage is Stage.PARAMETERS else 3], arrays, tables)
