"""Computes the backward pass: each position's two means of g, and then every gradient.

A pipeline adds each row's terms for the parameters to the table `recent` as it writes dx. After a
few rows those sums move on to `task_sums`, which is float64.
"""

from typing import NamedTuple

from normkit._core.expression import Expression
from normkit._core.slots import CHANNELS
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import swept, tabulated, totals
from normkit._cpu.kernels.blocks import Block, locate, row_of, with_partial_index
from normkit._cpu.kernels.float_range import leaves_to_float64
from normkit._cpu.kernels.pipelining import pipe
from normkit._cpu.kernels.rows.common import (
    COEFFICIENT,
    COEFFICIENTS,
    STORED_MEAN,
    STORED_RSTD,
    SUM,
    checked_for_range,
    coefficients,
    is_out_of_range,
    x_hat_of,
)
from normkit._cpu.kernels.totals import Terms, add_up
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.pipeline import Pipeline, TableFormula
from normkit._cpu.simd.vector import Vector, where
from normkit._cpu.steps import APPLY, REDUCE, TOTALS


class Settings(NamedTuple):
    """A task takes one band from consecutive pieces, and sums them into one row of partials."""

    pieces_per_task: int
    pieces_per_section: int  # No task crosses a section, which is one sample or all of them.
    closing_period: int  # The recent sums move on after this many pieces.


class Constants(NamedTuple):
    h: Expression
    g: Expression
    element_terms: Terms
    channel_terms: Terms
    recent_terms: Terms  # A pipeline has these in the place of `channel_terms`.
    position_terms: Terms


class Lengths(NamedTuple):
    piece_length: int
    recent_sums: int


def _x_hat_and_g(job: Job, at: At) -> tuple[Vector, Vector]:
    x_hat = x_hat_of(job, at, at.evaluate(job.h))
    return x_hat, x_hat.like(at.evaluate(job.g, normalized=lambda: x_hat))


def _gradients(job: Job, at: At, terms: Terms) -> Outputs:
    """Evaluates some gradients' terms. LLVM computes only once what they share with g."""
    if not terms:
        return {}
    x_hat, g = _x_hat_and_g(job, at)

    def dh() -> Vector:
        through_statistics = at.mean_g_x_hat * x_hat
        if job.centered:
            through_statistics += at.mean_g
        through_norm = at.a * (g - through_statistics)
        return through_norm + at.dtotal if "dtotal" in at else through_norm

    return at.evaluate_all(terms, normalized=lambda: x_hat, dh=dh)


def _plane(table: str, index: int) -> View:
    return View(table, CHANNELS, plane=(index, "channel_step"))


@tabulated
def _load_statistics(job: Job, at: At) -> Outputs:
    return coefficients(job, at[STORED_MEAN], at[STORED_RSTD])


@swept()
def _gradient_sums(job: Job, at: At) -> Outputs:
    if "dx" not in at:
        return {}
    x_hat, g = _x_hat_and_g(job, at)
    return {"products": g * x_hat, "sums": g} if job.centered else {"products": g * x_hat}


@tabulated
def _gradient_means(job: Job, at: At) -> Outputs:
    if job.clamped:  # A norm under eps is a constant.
        is_constant = functions.sqrt(at[STORED_MEAN]) < at.eps
        return {"mean_g_x_hat": where(is_constant, 0, at.products)}
    if not job.centered:
        return {"mean_g_x_hat": at.products * at.share}
    return {"mean_g_x_hat": at.products * at.share, "mean_g": at.sums * at.share}


@swept()
def _element_gradients(job: Job, at: At) -> Outputs:
    found = _gradients(job, at, job.element_terms + job.recent_terms)
    recent = {
        name: _plane("recent", index)._replace(accumulates=True)
        for index, name in enumerate(job.per_channel + job.per_sample_channel)
    }
    return {recent.get(name, name): value for name, value in found.items()}


@swept()
def _position_sums(job: Job, at: At) -> Outputs:
    return totals.routed(job, _gradients(job, at, job.position_terms), "partial_index")


@swept(afresh=False)
def _parameter_sums(job: Job, at: At) -> Outputs:
    return totals.routed(job, _gradients(job, at, job.channel_terms), "partial_index")


def _prepare(job: Job, at: At) -> Outputs:
    return checked_for_range(at, _load_statistics.formula(job, at))


def _move_recent_sums(job: Job, at: At) -> Outputs:
    moved: dict[View, Vector | float] = {}
    for index in range(len(job.recent_terms)):
        recent, own = _plane("recent", index), _plane("task_sums", index)
        moved |= {own: at[own] + at[recent], recent: 0.0}
    return moved


_PIPELINE = Pipeline(
    preparing=[TableFormula(_prepare, "positions")],
    summing=_gradient_sums,
    settling=[TableFormula(_gradient_means.formula, "positions")],
    writing=_element_gradients,
    closing=[TableFormula(_move_recent_sums, "channels")],
)


@inline
def _pipe_pieces(job: Job, task: int, first: int, stop: int) -> None:
    channels, planes = job.channels, job.channel_planes + job.sample_channel_planes
    for c in range(planes * channels):
        job.recent[c] = job.task_sums[c] = 0.0
    is_first, is_last = task == job.first_task, task + 1 == job.end_task
    pipe(job, first, stop, stop if is_last else stop + 1, not is_first)
    for plane in range(planes):
        sums = job.totals + (plane * job.plane_size + task * channels)
        own = job.task_sums + plane * channels
        for c in range(channels):
            sums[c] = own[c]


@inline
def _control(job: Job, steps: int, task: int) -> None:
    """Runs one task. APPLY finds the gradients by element and position, and REDUCE the others."""
    if steps & TOTALS:
        add_up(job, steps, task)
        return
    row, band = task // job.bands, task % job.bands
    section_start = row // job.sample_rows * job.pieces_per_section
    first_piece = row % job.sample_rows * job.pieces_per_task
    end_piece = least(first_piece + job.pieces_per_task, job.pieces_per_section)
    if job.pipelined:
        _pipe_pieces(job, task, section_start + first_piece, section_start + end_piece)
        return
    partial_index = row * job.channels + band * job.channel_step
    channels = least(job.channel_step, job.channels - band * job.channel_step)
    for plane in range(job.channel_planes + job.sample_channel_planes):
        sums = job.totals + (plane * job.plane_size + partial_index)
        for c in range(channels):
            sums[c] = 0.0
    for piece in range(section_start + first_piece, section_start + end_piece):
        if job.planar:
            index = (piece // job.pieces * job.bands + band) * job.pieces + piece % job.pieces
        else:
            index = piece * job.bands + band
        tile, located = locate(
            job, index, job.channels, job.positions, job.channel_step, job.position_step
        )
        block = with_partial_index(located, partial_index)
        if leaves_to_float64(job, is_out_of_range(job, block)):
            return
        _load_statistics(job, row_of(block.positions), block)
        if steps & APPLY:
            _gradient_sums(job, tile, block)
            _gradient_means(job, row_of(block.positions), block)
            _element_gradients(job, tile, block)
            _position_sums(job, tile, block)
        if steps & REDUCE:
            _parameter_sums(job, tile, block)


KERNEL = Kernel(
    "rows.backward",
    _control,
    sweeps=(
        _load_statistics,
        _gradient_sums,
        _gradient_means,
        _element_gradients,
        _position_sums,
        _parameter_sums,
        _PIPELINE,
        *totals.SWEEPS,
    ),
    tables={
        **COEFFICIENTS,
        **totals.TABLES,
        "sums": SUM,
        "products": SUM,
        "mean_g": COEFFICIENT,
        "mean_g_x_hat": COEFFICIENT,
        "task_sums": Table(CHANNELS, "recent_sums"),
        "recent": Table(CHANNELS, "recent_sums", COMPUTE),
    },
    site=Block,
)
