"""Schedules group, instance and batch norm."""

from collections.abc import Mapping

from triton import cdiv, next_power_of_2

from normkit._core.expression import ZERO
from normkit._core.formulas import formulas_for
from normkit._core.problem import Join, Moments, Problem, Stage
from normkit._core.slots import CHANNELS, ITEM_BYTES, SAMPLE_CHANNELS
from normkit._gpu.formulas import Output
from normkit._gpu.kernels import merges, moments, moments_on_chip, running
from normkit._gpu.launch import Launch, Names, Schedule, Table
from normkit._gpu.schedules import tiling
from normkit._gpu.schedules.outputs import Outputs
from normkit._gpu.schedules.tiling import Tiling

# Memory is read in sectors of this many bytes. A narrower channels-last group would waste some,
# which matters only where the tensor is too large for the launches to dominate.
_SECTOR, _LAUNCH_BOUND = 32, 1 << 18
# A program updates the running statistics of this many channels, one for each of its threads.
_RUNNING_BAND = 128


# More tickets would queue at their counter.
_MOST_TICKETS = 1024
# The merge of a sample's gradient sums reads this many pieces of each channel at once.
_PIECES_AT_ONCE = 64
# A group that would take more such rounds is merged in parts, which costs a second wait.
_MOST_ROUNDS = 8

_HALVES = Stage.MEASURE, Stage.APPLY, Stage.MEASURE_GRADIENT, Stage.APPLY_GRADIENT
_MEASURES_ONLY = Stage.PARAMETERS, Stage.MEASURE, Stage.MEASURE_GRADIENT
_APPLIES_ONLY = Stage.REBUILD, Stage.APPLY, Stage.APPLY_GRADIENT


def schedule(problem: Problem, reduction: Moments, stage: Stage) -> Schedule:
    batch, outer, channels, inner = problem.collapsed
    arrays, pool = problem.arrays(stage), batch if reduction.pooled else 1
    pools, group_size = batch // pool, channels // reduction.groups
    common = {
        "groups": reduction.groups,
        "group_size": group_size,
        "positions": outer * inner,
        "pool": pool,
        "pools": pools,
        "eps": reduction.eps,
        "FROZEN": reduction.frozen,
    }
    tracking = [_tracking(reduction, common)] if stage is Stage.FORWARD and problem.updated else []
    has_offset = formulas_for(problem, stage).hoisted.offset != ZERO
    is_simple = not (reduction.pooled or reduction.frozen or has_offset or "lengths" in arrays)
    is_lean = tiling.needs_lean(problem, stage)
    if is_simple and stage not in _HALVES and (tile := _whole_group(problem, group_size, is_lean)):
        outputs = Outputs(problem, stage, batch, bands=reduction.groups)
        formulas = outputs.formulas(
            early=outputs.routed(outputs.early_terms, 1, [SAMPLE_CHANNELS]),
            late=outputs.routed(outputs.late_terms, 1, [SAMPLE_CHANNELS]),
            of_coefficients=_coefficient_outputs(outputs, reduction),
        )
        kernel = moments_on_chip.forward if stage.is_forward else moments_on_chip.backward
        settings = {**common, **outputs.settings(formulas), "T": tile}
        launch = Launch(kernel, pools * reduction.groups, tile.warps, settings)
        return Schedule([launch, *tracking, *outputs.adding_up()], arrays, outputs.tables)

    skew = not tiling.varies_by_position(problem)
    split = tiling.split(problem, batch, channels, outer * inner, inner > 1, skew, is_lean)
    if reduction.pooled and all(each.role != SAMPLE_CHANNELS for each in problem.inputs.values()):
        split = tiling.stacked(problem, split)
    outputs = Outputs(problem, stage, batch, split.bands)
    reduce, merge, apply = _split(split, reduction, common, outputs, stage)
    if reduction.frozen and stage is Stage.FORWARD:
        running_statistics = {"running": Names(["running_mean", "running_var"])}
        return Schedule(
            [apply._replace(settings={**running_statistics, **apply.settings})], arrays, {}
        )
    launches, tables = [apply], dict(outputs.tables)
    if stage not in _APPLIES_ONLY:
        launches = [reduce, merge if stage in _MEASURES_ONLY else apply]
        partial_size = merges.PARTIAL_SIZE.value if stage.is_forward else 2
        tables["partials"] = Table(problem.compute_dtype, partial_size * split.partials)
        if stage not in _MEASURES_ONLY:
            tables["tickets"] = Table("float32", 2 * merges.ROUND_WORDS.value)
    if not stage.is_forward and "gradient_means" not in arrays:
        tables["gradient_means"] = Table("float64", problem.statistics.shape[0])
    return Schedule([*launches, *tracking, *outputs.adding_up()], arrays, tables)


def _coefficient_outputs(outputs: Outputs, reduction: Moments) -> tuple[Output, ...]:
    """Routes the coefficients' gradients. With pooled samples, one program has a channel's sum."""
    whole = [CHANNELS] if reduction.pooled else [SAMPLE_CHANNELS]
    return outputs.routed(outputs.coefficient_terms, 1, whole, "float64")


def schedule_join(join: Join) -> Schedule:
    settings = {**join._asdict(), "BAND": _RUNNING_BAND}
    launch = Launch(running.join, max(cdiv(join.groups, _RUNNING_BAND), 1), 4, settings)
    return Schedule([launch], join.arrays, {})


def _tracking(reduction: Moments, common: Mapping[str, object]) -> Launch:
    extra = {
        "momentum": reduction.momentum,
        "correction": int(reduction.unbiased),
        "BAND": _RUNNING_BAND,
    }
    return Launch(running.track, cdiv(reduction.groups, _RUNNING_BAND), 4, {**common, **extra})


def _whole_group(problem: Problem, size: int, is_lean: bool) -> Tiling | None:
    _, outer, _, inner = problem.collapsed
    planar = inner > 1
    rows, width = (size, inner) if planar else (outer, size)
    rows, columns = (
        next_power_of_2(rows),
        next_power_of_2(tiling.vector_for(problem, width, planar)[1]),
    )
    is_wasteful = (
        not planar and size * ITEM_BYTES[problem.x.dtype] < _SECTOR and problem.size > _LAUNCH_BOUND
    )
    shifts = range(0, 7, 1 if is_lean else 2)
    sizes = [tiling.capacity(problem, tiling.ON_CHIP) >> shift for shift in shifts]
    if is_wasteful or not (sizes := [each for each in sizes if each >= rows * columns]):
        return None
    groups = problem.size // (size * outer * inner)
    elements = tiling.preferred(problem, sizes, lambda each: groups * each, is_lean)
    spare = elements // (rows * columns)
    rows, columns = (rows, columns * spare) if planar else (rows * spare, columns)
    if planar and tiling.varies_by_position(problem):
        tile = tiling.aligned_tiling(problem, rows, columns, width, planar)
    else:
        tile = tiling.make_tiling(problem, rows, columns, width, planar)
    return tiling.lean(tile, width) if is_lean else tile


def _parts(group_size: int, groups: int) -> int:
    """Returns how many programs merge one group's gradient sums. `groups` counts all samples'."""
    rounds = cdiv(group_size, merges.BLOCK.value // _PIECES_AT_ONCE)
    if rounds <= _MOST_ROUNDS:
        return 1
    return int(max(min(rounds, _MOST_TICKETS // groups, merges.MOST_PARTS.value), 1))


def _split(
    split: tiling.Split,
    reduction: Moments,
    common: Mapping[str, object],
    outputs: Outputs,
    stage: Stage,
) -> list[Launch]:
    stacks = split.stacks if reduction.pooled else 1
    groups, warps = split.stacks // stacks * reduction.groups, split.tiling.warps
    merging = {
        "stacks": stacks,
        "pooled_pieces": stacks * split.pieces,
        "share": cdiv(groups, _MOST_TICKETS),
        "ACROSS": merges.BLOCK.value if reduction.pooled else _PIECES_AT_ONCE,
    }
    settings = {**common, **split.settings(), **merging}
    reduces, applies = stage not in _APPLIES_ONLY, stage not in _MEASURES_ONLY
    if reduces and applies and not stage.is_forward:
        parts = _parts(split.channels // reduction.groups, groups)
        settings |= {"parts": parts, "shares": Names(["shares" if parts > 1 else "gradient_means"])}
        if parts > 1:
            outputs.tables["shares"] = Table("float64", 2 * groups * parts)
    reduce, merge, apply = (
        (moments.reduce, merges.merge, moments.apply)
        if stage.is_forward
        else (moments.reduce_gradient, merges.merge_gradient, moments.apply_gradient)
    )
    first = outputs.formulas(
        early=outputs.routed(outputs.early_terms, split.pieces, depth=split.depth)
        if reduces
        else ()
    )
    second = outputs.formulas(
        late=outputs.routed(outputs.late_terms, split.runs) if applies else (),
        of_coefficients=_coefficient_outputs(outputs, reduction) if reduces else (),
    )
    later = settings | outputs.settings(second)
    return [
        Launch(reduce, split.reducers, warps, settings | outputs.settings(first)),
        Launch(merge, groups, 4, later),
        Launch(apply, split.batch * split.bands * split.runs, warps, later),
    ]
