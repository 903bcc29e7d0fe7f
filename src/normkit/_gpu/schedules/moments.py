"""Schedules for moments: group, instance and batch norm."""

from typing import Any

from triton import cdiv, next_power_of_2

from normkit._core.chain import inputs_of
from normkit._core.problem import Join, Moments, Problem, Stage
from normkit._core.slots import CHANNELS, ITEM_BYTES
from normkit._gpu.kernels import merges, moments, moments_on_chip, running
from normkit._gpu.launch import Launch, Names, Schedule
from normkit._gpu.schedules import tiling, totals
from normkit._gpu.schedules.tiling import Tiling

# Memory is read in sectors of this many bytes. A narrower channels-last group would waste some,
# which matters only where the tensor is too large for the launches to dominate.
_SECTOR, _LAUNCH_BOUND = 32, 1 << 18
# Channels whose running statistics one program takes: one for each of its threads.
_RUNNING_BAND = 128


# More tickets would queue at their counter.
_MOST_TICKETS, _TICKET_WORDS = 1024, 64
# Of each channel, when a sample's gradient sums are merged.
_PIECES_AT_ONCE = 64

_HALVES = Stage.MEASURE, Stage.APPLY, Stage.MEASURE_GRADIENT, Stage.APPLY_GRADIENT
_MEASURES_ONLY = Stage.PARAMETERS, Stage.MEASURE, Stage.MEASURE_GRADIENT
_APPLIES_ONLY = Stage.REBUILD, Stage.APPLY, Stage.APPLY_GRADIENT


def schedule(problem: Problem, reduction: Moments, stage: Stage) -> Schedule:
    batch, outer, channels, inner = problem.fold
    arrays, chain = problem.arrays(stage), problem.chain_in(stage)
    pool = batch if reduction.pooled else 1
    pools = batch // pool
    # Where samples are pooled, one program has a channel's whole gradient.
    summed = [] if stage.is_forward or reduction.pooled else problem.with_role(CHANNELS)
    common = {
        "groups": reduction.groups,
        "group_size": channels // reduction.groups,
        "positions": outer * inner,
        "pool": pool,
        "pools": pools,
        "plane": pools * channels,
        "eps": reduction.eps,
        "FROZEN": reduction.frozen,
        **totals.chain_settings(problem, stage, problem.coefficient_steps(stage), summed),
    }
    tables = (
        {"totals": ("float64", max(len(summed) * pools * channels, 1))}
        if not stage.is_forward
        else {}
    )
    last = (
        []
        if stage is Stage.APPLY_GRADIENT
        else totals.adding_up("totals", summed, summed, channels, pools)
    )
    tracking = [_tracking(reduction, common)] if stage is Stage.FORWARD and problem.updated else []
    is_simple = not (reduction.pooled or reduction.frozen or chain.before or "lengths" in arrays)
    if is_simple and stage not in _HALVES and (tile := _whole_group(problem, common["group_size"])):
        kernel = moments_on_chip.forward if stage.is_forward else moments_on_chip.backward
        launch = Launch(kernel, pools * reduction.groups, tile.warps, {**common, "T": tile})
        return Schedule([launch, *tracking, *last], arrays, tables)

    split = tiling.split(problem, batch, channels, outer * inner, planar=inner > 1)
    reduce, merge, apply = _split(split, common, stage.is_forward, reduction.pooled)
    if reduction.frozen and stage is Stage.FORWARD:
        running_statistics = {"running": Names(["running_mean", "running_var"])}
        return Schedule(
            [apply._replace(settings={**running_statistics, **apply.settings})], arrays, {}
        )
    launches = [apply]
    if stage not in _APPLIES_ONLY:
        launches = [reduce, merge if stage in _MEASURES_ONLY else apply]
        tables["partials"] = problem.compute_dtype, (4 if stage.is_forward else 2) * split.partials
        tables |= {} if stage in _MEASURES_ONLY else {"tickets": ("float32", _TICKET_WORDS)}
    if not stage.is_forward and "slopes" not in arrays:
        tables["slopes"] = "float64", problem.statistics.shape[0]
    if "dx" in arrays and (early := inputs_of(chain.before)):
        tables["drifts"] = problem.compute_dtype, batch * split.runs * channels
        last += totals.adding_up("drifts", early, early, channels, split.runs, batch)
    return Schedule([*launches, *tracking, *last], arrays, tables)


def joining(join: Join) -> Schedule:
    settings = {**join._asdict(), "BAND": _RUNNING_BAND}
    launch = Launch(running.join, max(cdiv(join.groups, _RUNNING_BAND), 1), 4, settings)
    return Schedule([launch], join.arrays, {})


def _tracking(reduction: Moments, common: dict[str, Any]) -> Launch:
    extra = {
        "momentum": reduction.momentum,
        "correction": int(reduction.unbiased),
        "BAND": _RUNNING_BAND,
    }
    return Launch(running.track, cdiv(common["groups"], _RUNNING_BAND), 4, common | extra)


def _whole_group(problem: Problem, size: int) -> Tiling | None:
    _, outer, _, inner = problem.fold
    planar = inner > 1
    rows, width = (size, inner) if planar else (outer, size)
    rows, columns = (
        next_power_of_2(rows),
        next_power_of_2(tiling.vector_for(problem, width, planar)[1]),
    )
    is_wasteful = (
        not planar and size * ITEM_BYTES[problem.x.dtype] < _SECTOR and problem.size > _LAUNCH_BOUND
    )
    sizes = [tiling.capacity(problem, tiling.ON_CHIP) >> shift for shift in (0, 2, 4, 6)]
    if is_wasteful or not (sizes := [each for each in sizes if each >= rows * columns]):
        return None
    groups = problem.size // (size * outer * inner)
    spare = tiling.preferred(problem, sizes, lambda each: groups * each) // (rows * columns)
    rows, columns = (rows, columns * spare) if planar else (rows * spare, columns)
    return tiling.make_tiling(problem, rows, columns, width, planar)


def _split(
    split: tiling.Split, common: dict[str, Any], is_forward: bool, is_pooled: bool
) -> list[Launch]:
    groups, warps = common["pools"] * common["groups"], split.tiling.warps
    merging = {
        "pooled_pieces": common["pool"] * split.pieces,
        "share": cdiv(groups, _MOST_TICKETS),
        "ACROSS": merges.BLOCK.value if is_pooled else _PIECES_AT_ONCE,
    }
    settings = common | split.settings() | merging
    reduce, merge, apply = (
        (moments.reduce, merges.merge, moments.apply)
        if is_forward
        else (moments.reduce_gradient, merges.merge_gradient, moments.apply_gradient)
    )
    return [
        Launch(reduce, split.reducers, warps, settings),
        Launch(merge, groups, 4, settings),
        Launch(apply, split.batch * split.bands * split.runs, warps, settings),
    ]
