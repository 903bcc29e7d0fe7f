"""Computes renorm and weight norm, which reduce each slice to its norm and then scale it.

The formulas are in `_core/slice_formulas.py`. Here `coefficient` is scale · x_coefficient, so
that dx = scale · dy − coefficient · direction.

A slice is `job.group_size` adjacent channels of every sample. `job.statistics` holds its norm.
"""

import math
from typing import NamedTuple

from normkit._core import slice_formulas as formulas
from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept, tabulated
from normkit._cpu.kernels.blocks import Block, band_at, locate_task, row_of
from normkit._cpu.kernels.float_range import cannot_scale, leaves_to_float64, require_float32_range
from normkit._cpu.kernels.pipelining import pipe_share
from normkit._cpu.layout import REST_IN_FLOAT64
from normkit._cpu.run import COMPUTE, Kernel, Sharing, Table
from normkit._cpu.simd import functions as xp
from normkit._cpu.simd.formulas import At, Outputs, larger
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.pipeline import Pipeline, TableFormula
from normkit._cpu.simd.vector import Vector, where
from normkit._cpu.steps import APPLY, MERGE, REDUCE


class Settings(NamedTuple):
    p: float
    max_norm: float
    eps: float
    partial_rows: int


class Constants(NamedTuple):
    norm: str  # This is a whole p up to 4, "max" or "general".
    needs_peak: bool  # The peak is a slice's largest magnitude.
    needs_sum: bool  # The sum is that of the magnitudes' powers.


class Lengths(NamedTuple):
    partial_sums: int
    partial_peaks: int
    slices: int
    band_length: int


@swept(combine=larger)
def _peaks(job: Job, at: At) -> Outputs:
    return {"peaks": abs(at.x)} if job.needs_peak else {}


@swept()
def _powers(job: Job, at: At) -> Outputs:
    if not job.needs_sum:
        return {}
    if job.needs_peak:  # Relative to the peak, no power overflows.
        return {"sums": formulas.raised(xp, abs(at.x) / at.peaks, at.p, job.norm)}
    return {"sums": abs(at.x) if job.norm == "1" else at.x * at.x}


def _scale_of(at: At) -> tuple[Vector, Vector]:
    """Returns a slice's scale, and whether that is a constant."""
    norm, has_gain = at.statistics, "gain" in at
    target = at.gain if has_gain else at.max_norm
    is_constant = formulas.has_constant_scale(norm, target, has_gain)
    return formulas.scale(xp, norm, target, at.eps, has_gain), is_constant


@tabulated
def _scales(job: Job, at: At) -> Outputs:
    scale, _ = _scale_of(at)
    if "gain" in at:  # Renorm may be in place, so its control code looks before it writes.
        require_float32_range(at, scale)
    return {"scales": scale}


@swept(rereads=True)
def _scale(job: Job, at: At) -> Outputs:
    return {"y": at.x * at.scale}


@swept()
def _gradient_sums(job: Job, at: At) -> Outputs:
    dots = {"sums": at.dy * at.x}
    return dots if job.needs_sum else dots | {"peaks": formulas.tie(xp, at.x, at.norms)}


@tabulated
def _dx_coefficients(job: Job, at: At) -> Outputs:
    """Finds each slice's scale, coefficient and dgain.

    On entry, `coefficients` holds each slice's Σ dy · x, and `scales` its ties.
    """
    norm, dot = at.statistics, at.coefficients
    scale, is_constant = _scale_of(at)
    ties = at.scales if job.norm == "max" else None
    coefficient = formulas.x_coefficient(xp, scale * dot, norm, at.eps, ties, is_constant, job.norm)
    require_float32_range(at, scale, coefficient, where(is_constant, 0, dot))
    gain = {"dgain": formulas.gain_gradient(xp, dot, norm)} if "gain" in at else {}
    return gain | {"scales": scale, "coefficients": coefficient}


@swept()
def _input_gradient(job: Job, at: At) -> Outputs:
    if "dx" not in at:
        return {}
    direction = formulas.direction(xp, at.x, at.norms if job.needs_peak else None, at.p, job.norm)
    # A slice that passed through ignores x, even a NaN in it.
    return {"dx": at.scale * at.dy - at.coefficient * where(at.coefficient.equals(0), 0, direction)}


def _settle(job: Job, at: At) -> Outputs:
    """Does the merging step in a pipeline, where each slice is one row."""
    norm = xp.sqrt(at.sums) if job.norm == "2" else at.sums
    at.out_of_range_if(cannot_scale(norm, at.max_norm, at.eps))
    return {"statistics": norm, "scale": _scales.formula(job, at.given(statistics=norm))["scales"]}


def _settle_gradient(job: Job, at: At) -> Outputs:
    at.out_of_range_if(cannot_scale(at.statistics, at.max_norm, at.eps))
    found = _dx_coefficients.formula(job, at.given(coefficients=at.sums))
    by_row = {"scale": found.pop("scales"), "coefficient": found.pop("coefficients")}
    return by_row | found


_FORWARD_PIPELINE = Pipeline(_powers, [TableFormula(_settle, "channels")], _scale)
_BACKWARD_PIPELINE = Pipeline(
    _gradient_sums, [TableFormula(_settle_gradient, "channels")], _input_gradient
)


@inline
def _total(job: Job, table: Pointer, index: int) -> float:
    total = 0.0
    for row in range(job.partial_rows):
        for c in range(index * job.group_size, (index + 1) * job.group_size):
            total += table[row * job.channels + c]
    return total


@inline
def _merge(job: Job, index: int) -> None:
    if not job.needs_peak:
        total = _total(job, job.sums, index)
        job.statistics[index] = math.sqrt(total) if job.p == 2 else total
        return
    peak = total = 0.0
    for row in range(job.partial_rows):
        for c in range(index * job.group_size, (index + 1) * job.group_size):
            candidate = job.peaks[row * job.channels + c]
            if candidate > peak or math.isnan(candidate):
                peak = candidate
    if job.needs_sum and 0 < peak < math.inf:
        for row in range(job.partial_rows):
            for c in range(index * job.group_size, (index + 1) * job.group_size):
                ratio = job.peaks[row * job.channels + c] / peak
                if ratio > 0:
                    weight = 1.0 if ratio == 1 else ratio**job.p
                    total += job.sums[row * job.channels + c] * weight
        peak *= total ** (1 / job.p)
    job.statistics[index] = peak


@inline
def _spread(job: Job, block: Block, per_slice: Pointer, per_channel: Pointer) -> None:
    size, channels = job.group_size, block.channels
    values = per_slice + block.first_channel // size
    if size == 1:
        for c in range(channels):
            per_channel[c] = values[c]
        return
    start = -(block.first_channel % size)
    while start < channels:
        for c in range(most(start, 0), least(start + size, channels)):
            per_channel[c] = values[0]
        values, start = values + 1, start + size


_cannot_scale = inline(cannot_scale)


@inline
def _is_out_of_range(job: Job, first: int, count: int) -> bool:
    """Returns whether float32 cannot scale one of the `count` slices from number `first`."""
    found = False
    for index in range(first, first + count):
        found |= _cannot_scale(job.statistics[index], job.max_norm, job.eps)
    return found


@inline
def _scale_in_place(job: Job, tile: Tile, block: Block) -> None:
    """Writes only the rows whose scale is not 1. Slices that are columns share all their rows."""
    scale = job.scale
    if job.planar:
        for row in range(tile.rows):
            if scale[row] != 1:
                scale[0] = scale[row]  # A tile of one row reads its scale there.
                _scale(
                    job, Tile(1, tile.width, tile.offset + row * tile.stride, tile.stride), block
                )
        return
    is_clipped = False
    for column in range(tile.width):
        is_clipped |= scale[column] != 1
    if is_clipped:
        _scale(job, tile, block)


@inline
def _forward(job: Job, steps: int, task: int) -> None:
    if job.pipelined and job.x_address != job.y_address:
        pipe_share(job, task)
        return
    tile, block = locate_task(job, steps, task)
    first = block.first_channel // job.group_size
    count = block.groups
    if job.attempt == REST_IN_FLOAT64 and not _is_out_of_range(job, first, count):
        return
    if steps & REDUCE:
        _peaks(job, tile, block)
        _powers(job, tile, block)
    if steps & MERGE:
        for index in range(first, first + count):
            _merge(job, index)
        if leaves_to_float64(job, _is_out_of_range(job, first, count)):
            return
        _scales(job, row_of(count), band_at(first, 0))
    if steps & APPLY:
        _spread(job, block, job.scales, job.scale)
        if job.x_address == job.y_address:
            _scale_in_place(job, tile, block)
        else:
            _scale(job, tile, block)


@inline
def _backward(job: Job, steps: int, task: int) -> None:
    if job.pipelined:
        pipe_share(job, task)
        return
    tile, block = locate_task(job, steps, task)
    first = block.first_channel // job.group_size
    count = block.groups
    if steps != MERGE and job.needs_peak:
        _spread(job, block, job.statistics, job.norms)
    if steps & REDUCE:
        _gradient_sums(job, tile, block)
    if steps & MERGE:
        if leaves_to_float64(job, _is_out_of_range(job, first, count)):
            return
        for index in range(first, first + count):
            job.coefficients[index] = _total(job, job.sums, index)
            if not job.needs_sum:
                job.scales[index] = _total(job, job.peaks, index)
        _dx_coefficients(job, row_of(count), band_at(first, 0))
    if steps & APPLY:
        _spread(job, block, job.scales, job.scale)
        _spread(job, block, job.coefficients, job.coefficient)
        _input_gradient(job, tile, block)


_PER_SLICE = Table(CHANNELS, "slices", sharing=Sharing.SHARED, start="first_channel")
_PER_CHANNEL = Table(CHANNELS, "band_length", COMPUTE)
_TABLES = {
    "sums": Table(CHANNELS, "partial_sums", sharing=Sharing.SHARED, start="partial_index"),
    "peaks": Table(CHANNELS, "partial_peaks", sharing=Sharing.SHARED, start="partial_index"),
    "scales": _PER_SLICE,
    "coefficients": _PER_SLICE,
    "scale": _PER_CHANNEL,
    "coefficient": _PER_CHANNEL,
    "norms": _PER_CHANNEL,
}
FORWARD = Kernel(
    "slices.forward",
    _forward,
    (_peaks, _powers, _scales, _scale, _FORWARD_PIPELINE),
    _TABLES,
    Block,
)
BACKWARD = Kernel(
    "slices.backward",
    _backward,
    (_gradient_sums, _dx_coefficients, _input_gradient, _BACKWARD_PIPELINE),
    _TABLES,
    Block,
)
