"""Renorm and weight norm: reduce each slice to its norm, then scale it.

A slice is `job.group_size` adjacent channels of every sample. `job.statistics` holds its norm.
"""

import functools
import math
import operator

from normkit._core.slots import CHANNELS
from normkit._cpu.control.entry import APPLY, MERGE, REDUCE
from normkit._cpu.control.inlining import inline, least, most
from normkit._cpu.control.job import Job, Pointer
from normkit._cpu.kernels import swept, tabulated
from normkit._cpu.kernels.blocks import Block, band_at, locate, row_of
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd.formulas import At, Outputs, larger
from normkit._cpu.simd.frame import Tile
from normkit._cpu.simd.functions import power, with_sign_of
from normkit._cpu.simd.vector import Vector, where


def _raised(job: Job, base: Vector, p: Vector, less: int = 0) -> Vector:
    """base ** (p - less). A small whole p is a constant of the variant, and multiplies out."""
    if not job.norm.isdecimal():
        return power(base, p - less)
    return functools.reduce(operator.mul, [base] * (int(job.norm) - less))


@swept(combine=larger)
def _peaks(job: Job, at: At) -> Outputs:
    return {"peaks": abs(at.x)} if job.needs_peak else {}


@swept()
def _powers(job: Job, at: At) -> Outputs:
    if not job.needs_sum:
        return {}
    if job.needs_peak:  # Relative to the peak, no power overflows.
        return {"sums": _raised(job, abs(at.x) / at.peaks, at.p)}
    return {"sums": abs(at.x) if job.norm == "1" else at.x * at.x}


def _scale_of(at: At) -> tuple[Vector, Vector]:
    """A slice's scale, and whether that is a constant."""
    norm = at.statistics
    if "gain" in at:
        return where(norm.equals(0), 0, at.gain / norm), norm.equals(0)
    is_constant = where(norm > at.max_norm, 0, norm.like(1.0)) > 0
    return where(is_constant, 1, at.max_norm / (norm + at.eps)), is_constant


@tabulated
def _scales(job: Job, at: At) -> Outputs:
    return {"scales": _scale_of(at)[0]}


@swept(rereads=True)
def _scale(job: Job, at: At) -> Outputs:
    return {"y": at.x * at.scale}


def _ties(at: At) -> Vector:
    return where(abs(at.x).equals(at.norms), at.x.like(1.0), 0)


@swept()
def _gradient_sums(job: Job, at: At) -> Outputs:
    return {"sums": at.dy * at.x} | ({} if job.needs_sum else {"peaks": _ties(at)})


@tabulated
def _pulls(job: Job, at: At) -> Outputs:
    """`pulls` comes holding each slice's sum of dy * x, and `scales` its ties."""
    norm, dot, (scale, is_constant) = at.statistics, at.pulls, _scale_of(at)
    pull = scale * dot / (norm + at.eps)
    pull = pull / norm if job.norm == "2" else pull if job.needs_sum else pull / at.scales
    gain = {"dgain": where(is_constant, 0, dot / norm)} if "gain" in at else {}
    return gain | {"scales": scale, "pulls": where(is_constant, 0, pull)}


@swept()
def _input_gradient(job: Job, at: At) -> Outputs:
    if "dx" not in at:
        return {}
    x = at.x
    if job.norm == "2":
        direction = x
    elif job.norm == "1":
        direction = with_sign_of(x, x.like(1.0))
    elif job.norm == "max":
        direction = with_sign_of(x, _ties(at))
    else:
        direction = with_sign_of(x, _raised(job, abs(x) / at.norms, at.p, less=1))
    # A slice that passed through ignores x, even a NaN in it.
    return {"dx": at.scale * at.dy - at.pull * where(at.pull.equals(0), 0, direction)}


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
    values = per_slice + block.first // size
    if size == 1:
        for c in range(channels):
            per_channel[c] = values[c]
        return
    start = -(block.first % size)
    while start < channels:
        for c in range(most(start, 0), least(start + size, channels)):
            per_channel[c] = values[0]
        values, start = values + 1, start + size


@inline
def _find(job: Job, step: int, task: int) -> tuple[Tile, Block, int, int]:
    """The block, and the first and the number of its slices."""
    size = job.merge_step if step == MERGE else job.channel_step
    length = 0 if step == MERGE else job.position_step
    tile, block = locate(job, task, job.channels, job.positions, size, length)
    return tile, block, block.first // job.group_size, block.channels // job.group_size


@inline
def forward(job: Job, step: int, task: int) -> None:
    tile, block, first, count = _find(job, step, task)
    if step & REDUCE:
        _peaks(job, tile, block)
        _powers(job, tile, block)
    if step & MERGE:
        for index in range(first, first + count):
            _merge(job, index)
        _scales(job, row_of(count), band_at(first, 0))
    if step & APPLY:
        _spread(job, block, job.scales, job.scale)
        _scale(job, tile, block)


@inline
def backward(job: Job, step: int, task: int) -> None:
    tile, block, first, count = _find(job, step, task)
    if step != MERGE and job.needs_peak:
        _spread(job, block, job.statistics, job.norms)
    if step & REDUCE:
        _gradient_sums(job, tile, block)
    if step & MERGE:
        for index in range(first, first + count):
            job.pulls[index] = _total(job, job.sums, index)
            if not job.needs_sum:
                job.scales[index] = _total(job, job.peaks, index)
        _pulls(job, row_of(count), band_at(first, 0))
    if step & APPLY:
        _spread(job, block, job.scales, job.scale)
        _spread(job, block, job.pulls, job.pull)
        _input_gradient(job, tile, block)


_TABLES = {
    **dict.fromkeys(("sums", "peaks"), Table(CHANNELS, start="partial")),
    **dict.fromkeys(("scales", "pulls"), Table(CHANNELS, start="first")),
    **dict.fromkeys(("scale", "pull", "norms"), Table(CHANNELS, COMPUTE)),
}
FORWARD = Kernel(forward, (_peaks, _powers, _scales, _scale), _TABLES, Block)
BACKWARD = Kernel(backward, (_gradient_sums, _pulls, _input_gradient), _TABLES, Block)
