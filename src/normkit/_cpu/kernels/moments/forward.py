"""Computes the forward pass: the mean and the variance, then y = late((h − center) · a + b).

Sums are taken along runs. A run is a channel, or a whole group where that is one stretch of planar
memory, which makes for fewer and longer rows. So the reduction has a grid of its own.
"""

from typing import NamedTuple

from normkit._core.expression import ZERO
from normkit._core.moment_formulas import mean_and_variance, sums_around_anchor
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import running, swept, tabulated
from normkit._cpu.kernels.blocks import Block, band_at, locate, locate_task, row_of
from normkit._cpu.kernels.float_range import leaves_to_float64
from normkit._cpu.kernels.moments import common
from normkit._cpu.kernels.moments.common import (
    prepare_coefficients,
    split_off_padding,
    valid_positions,
    zero_padding,
)
from normkit._cpu.kernels.pipelining import pipe_share
from normkit._cpu.kernels.running import blend_running
from normkit._cpu.kernels.statistics import deviations, measure, measured, sums_around_zero
from normkit._cpu.kernels.totals import Terms
from normkit._cpu.kernels.transposed_result import transpose_result
from normkit._cpu.layout import REST_IN_FLOAT64
from normkit._cpu.run import COMPUTE, Kernel, Sharing, Table
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.pipeline import Pipeline, TableFormula
from normkit._cpu.steps import APPLY, MERGE, REDUCE, RUNNING


class Settings(NamedTuple):
    rows_at_once: int  # Few of a tile's rows are applied at once if they wait in L1 to transpose.
    pools: int
    momentum: float
    correction: int  # 1 if the running variance is unbiased
    # The remaining fields are the grid of the reduction, with runs in the place of channels.
    runs: int
    runs_per_group: int
    run_length: int
    run_step: int
    run_position_step: int
    run_pieces: int
    run_pitch: int  # Two rows of partial sums lie this far apart.


class Constants(NamedTuple):
    reads_running: bool  # If this is true, the running statistics stand in for the input's.
    updates_running: bool
    results: Terms


class Lengths(NamedTuple):
    band_length: int
    partial_sums: int
    rows_to_transpose: int


@tabulated
def _add_offset(job: Job, at: At) -> Outputs:
    if job.hoisted.offset == ZERO or not job.reduces:
        return {}
    return {"means": at.means + at.evaluate(job.hoisted.offset)}


@swept(rereads=True)
def _normalize(job: Job, at: At) -> Outputs:
    return at.evaluate_all(job.results, normalized=lambda: common.z_at(job, at))


def _store_moments(job: Job, at: At) -> Outputs:
    total, square = common.sum_of_parts(at, "means"), common.sum_of_parts(at, "squares")
    mean, squares = measured(job, at, total, square)
    return {common.MEAN: mean, common.VARIANCE: squares * at.share}


_PIPELINE = Pipeline(
    summing=sums_around_zero,
    summing_again=deviations,
    settling=[
        TableFormula(_store_moments, "groups"),
        TableFormula(common.coefficients_from_statistics, "channels"),
    ],
    writing=_normalize,
)


@tabulated
def _read_running(job: Job, at: At) -> Outputs:
    if not job.reads_running:
        return {}
    return {"new_mean": at.running_mean, "new_variance": at.running_var}


@inline
def _reduce(job: Job, task: int) -> None:
    whole, block = locate(job, task, job.runs, job.run_length, job.run_step, job.run_position_step)
    tile = split_off_padding(job, whole, block, job.run_length)[0]
    count = tile.width if job.planar else tile.rows
    means, squares = job.means + block.scratch_index, job.squares + block.scratch_index
    measure(job, tile, block, means, squares, block.channels, count)
    _add_offset(job, row_of(block.channels), block)


_sums_around_anchor, _mean_and_variance = inline(sums_around_anchor), inline(mean_and_variance)


@inline
def _merge(job: Job, block: Block) -> None:
    """Merges the partial moments of the block's groups into `job.statistics`."""
    runs, piece_length = job.runs_per_group, job.run_position_step
    length = valid_positions(job, block.sample, job.run_length)
    share = 1 / most(job.pool * runs * length, 1)
    statistics = job.statistics + block.pair_index
    origin = 0
    if not job.fused:
        first_run = block.first_channel // job.group_size * runs
        origin = block.sample * job.run_pieces * job.run_pitch + first_run
    means, partial_squares = job.means + origin, job.squares + origin
    for group in range(block.groups):
        start = group * runs
        anchor = means[start]
        distances = squares = 0.0
        for _ in range(job.pool):
            for piece in range(job.run_pieces):
                count = most(least(piece_length, length - piece * piece_length), 0)
                for run in range(start, start + runs):
                    distance, own_squares = means[run] - anchor, partial_squares[run]
                    run_distances, run_squares = _sums_around_anchor(count, distance, own_squares)
                    distances += run_distances
                    squares += run_squares
                start += job.run_pitch
        mean, variance = _mean_and_variance(anchor, distances, squares, share)
        statistics[2 * group] = mean
        statistics[2 * group + 1] = 0.0 if variance < 0 else variance


@inline
def _apply(job: Job, whole: Tile, block: Block) -> None:
    tile, padding = split_off_padding(job, whole, block, job.positions)
    row = 0
    while row < tile.rows:
        count = least(tile.rows - row, job.rows_at_once)
        part = Tile(count, tile.width, tile.offset + row * tile.stride, tile.stride)
        _normalize(job, part, block)
        transpose_result(job, part, block)
        row += count
    zero_padding(job, padding, block)


@inline
def _use_running(job: Job, task: int) -> None:
    """Copies the running statistics to every pool, or moves them towards the pools' average."""
    first = task * running.BAND
    groups = least(running.BAND, job.groups - first)
    means, variances = job.new_mean, job.new_variance
    for c in range(groups):
        means[c] = variances[c] = 0.0
    _read_running(job, row_of(groups), band_at(first, 0))
    averaged = 0
    for pool in range(job.pools):
        statistics = job.statistics + 2 * (pool * job.groups + first)
        count = job.pool * job.group_size * valid_positions(job, pool, job.positions)
        if job.reads_running:
            for c in range(groups):
                statistics[2 * c] = means[c]
                statistics[2 * c + 1] = variances[c]
        elif count > 1:
            averaged += 1
            share = 1 / averaged
            unbias = count / (count - job.correction)
            for c in range(groups):
                means[c] = means[c] * (1 - share) + statistics[2 * c] * share
                variances[c] = variances[c] * (1 - share) + statistics[2 * c + 1] * unbias * share
    if averaged > 0:
        blend_running(job, row_of(groups), band_at(first, 0))


@inline
def _control(job: Job, steps: int, task: int) -> None:
    if steps == RUNNING:
        _use_running(job, task)
        return
    if job.pipelined and job.attempt != REST_IN_FLOAT64:
        pipe_share(job, task)
        return
    samples = job.pool if job.fused else 1  # The same band of the next sample is `bands` tasks on.
    whole, block = locate_task(job, steps, task)
    if job.attempt == REST_IN_FLOAT64 and not prepare_coefficients(job, block):
        return
    if steps & REDUCE:
        for sample in range(samples):
            _reduce(job, task + sample * job.bands)
    if steps == REDUCE:
        return
    if steps & MERGE:
        _merge(job, block)
    # A merging launch checks the range too, so that it stops before any input is overwritten.
    if leaves_to_float64(job, prepare_coefficients(job, block)):
        return
    if steps & APPLY:
        for sample in range(samples):
            if sample > 0:
                whole, block = locate_task(job, steps, task + sample * job.bands)
            _apply(job, whole, block)


_PARTIAL = Table(CHANNELS, "partial_sums", sharing=Sharing.BETWEEN_LAUNCHES, start="scratch_index")

KERNEL = Kernel(
    "moments.forward",
    _control,
    sweeps=(
        deviations,
        sums_around_zero,
        _add_offset,
        common.coefficients,
        _normalize,
        _PIPELINE,
        transpose_result,
        zero_padding,
        _read_running,
        blend_running,
    ),
    tables={
        **common.TABLES,
        **running.TABLES,
        "means": _PARTIAL,
        "squares": _PARTIAL,
        "untransposed": Table(
            ELEMENTS, "rows_to_transpose", COMPUTE, stride="width", stored_as="x"
        ),
    },
    site=Block,
)
