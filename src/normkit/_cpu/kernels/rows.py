"""Computes the norms with statistics for each position, such as layer norm and RMS norm.

    x_hat = (h − mean) · rstd,  y = after(x_hat),  where h = before(x)
    dh = rstd · (g − mean(g) − x_hat · mean(g · x_hat)),  where g is the gradient of x_hat

Without `centered`, mean and mean(g) are zero. With `clamped`, rstd is 1 / max(‖h‖, eps).
Statistics vary along one side of a tile and parameters along the other, so nothing is hoisted
into coefficients. `job.statistics` has two planes of (sample, group, position): the mean, or
without one the sum of squares, and rstd.
"""

from typing import NamedTuple

from normkit._core.expression import Expression
from normkit._core.slots import CHANNELS, ELEMENTS, POSITIONS
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import swept, tabulated, totals
from normkit._cpu.kernels.blocks import Block, locate, row_of, with_partial_index
from normkit._cpu.kernels.float_range import is_extreme_inverse, is_extreme_rstd, leaves_to_float64
from normkit._cpu.kernels.pipelining import pipe, pipe_share
from normkit._cpu.kernels.statistics import deviations, measure, measured, sums_around_zero
from normkit._cpu.kernels.totals import Terms, add_up
from normkit._cpu.layout import REST_IN_FLOAT64
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.pipeline import Pipeline, Stage
from normkit._cpu.simd.vector import Vector, where
from normkit._cpu.steps import APPLY, REDUCE, TOTALS


class Settings(NamedTuple):
    eps: float
    share: float  # 1 / the channels in a group
    statistics_plane: int


class BackwardSettings(NamedTuple):
    """A task takes one band from consecutive pieces, and sums them into one row of partials."""

    pieces_per_task: int
    pieces_per_section: int  # No task crosses a section, which is one sample or all of them.
    closing_period: int


class Constants(NamedTuple):
    centered: bool
    clamped: bool
    reduces: bool  # A forward pass that does not reduce is given its statistics.


class ForwardConstants(NamedTuple):
    staged_h: Expression  # The second sweep reads h through this expression.
    y: Expression


class BackwardConstants(NamedTuple):
    h: Expression
    g: Expression
    element_terms: Terms
    channel_terms: Terms
    recent_terms: Terms
    position_terms: Terms


class Lengths(NamedTuple):
    piece_length: int
    staged_block: int = 0
    recent_sums: int = 0


_STORED_MEAN = View("statistics", POSITIONS, "position_index", plane=(0, "statistics_plane"))
_STORED_RSTD = _STORED_MEAN._replace(plane=(1, "statistics_plane"))


def _coefficients(job: Job, mean: Vector, rstd: Vector) -> dict[str, Vector]:
    """Returns the coefficients in x_hat = (h − center) · a + b. b undoes the center's rounding."""
    if not job.centered:
        return {"a": rstd}
    center = functions.rounded(mean, job.compute)
    return {"center": center, "a": rstd, "b": (center - mean) * rstd}


def _x_hat(job: Job, at: At, h: Vector) -> Vector:
    return (h - at.center) * at.a + at.b if job.centered else h * at.a


@tabulated
def _store_statistics(job: Job, at: At) -> Outputs:
    if not job.reduces:
        return _coefficients(job, at[_STORED_MEAN], at[_STORED_RSTD])
    if job.clamped:
        norm = functions.sqrt(at.squares)
        rstd = 1 / where(norm < at.eps, at.eps, norm)
    else:
        rstd = 1 / functions.sqrt(at.squares * at.share + at.eps)
    mean = at.means if job.centered else at.squares
    return {**_coefficients(job, mean, rstd), _STORED_MEAN: mean, _STORED_RSTD: rstd}


@swept(rereads=True)
def _normalize(job: Job, at: At) -> Outputs:
    x_hat = _x_hat(job, at, at.evaluate(job.staged_h))
    return {"y": at.evaluate(job.y, normalized=lambda: x_hat)}


def _require_range(job: Job, at: At, coefficients: Outputs) -> Outputs:
    if job.compute == "float32":
        at.out_of_range_if(is_extreme_inverse(coefficients["a"]))
    return coefficients


def _settle(job: Job, at: At) -> Outputs:
    if job.centered:
        mean, squares = measured(job, at, at.means, at.squares)
        at = at.given(means=mean, squares=squares)
    return _require_range(job, at, _store_statistics.formula(job, at))


_FORWARD_PIPELINE = Pipeline(
    summing=sums_around_zero,
    summing_again=deviations,
    settling=[Stage(_settle, "positions")],
    writing=_normalize,
)


@inline
def _is_out_of_range(job: Job, block: Block) -> bool:
    rstds = job.statistics + (job.statistics_plane + block.position_index)
    found = False
    for i in range(block.positions):
        found |= is_extreme_rstd(rstds[i])
    return found


@inline
def _forward(job: Job, steps: int, task: int) -> None:
    if job.pipelined and job.attempt != REST_IN_FLOAT64:
        pipe_share(job, task)
        return
    tile, block = locate(job, task, job.channels, job.positions, job.group_size, job.position_step)
    if job.attempt == REST_IN_FLOAT64 and not _is_out_of_range(job, block):
        return
    if job.reduces:
        measure(job, tile, block, job.means, job.squares, block.positions, block.channels)
    else:
        deviations(job, tile, block)  # It only stages h.
    _store_statistics(job, row_of(block.positions), block)
    if not leaves_to_float64(job, _is_out_of_range(job, block)):
        _normalize(job, tile, block)


def _x_hat_and_g(job: Job, at: At) -> tuple[Vector, Vector]:
    x_hat = _x_hat(job, at, at.evaluate(job.h))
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

    values = at.evaluate_all(terms, normalized=lambda: x_hat, dh=dh)
    return totals.routed(job, values, "partial_index")


@tabulated
def _load_statistics(job: Job, at: At) -> Outputs:
    return _coefficients(job, at[_STORED_MEAN], at[_STORED_RSTD])


@swept()
def _gradient_sums(job: Job, at: At) -> Outputs:
    if "dx" not in at:
        return {}
    x_hat, g = _x_hat_and_g(job, at)
    return {"products": g * x_hat, "sums": g} if job.centered else {"products": g * x_hat}


@tabulated
def _gradient_means(job: Job, at: At) -> Outputs:
    if job.clamped:  # A norm under eps is a constant.
        is_constant = functions.sqrt(at[_STORED_MEAN]) < at.eps
        return {"mean_g_x_hat": where(is_constant, 0, at.products)}
    if not job.centered:
        return {"mean_g_x_hat": at.products * at.share}
    return {"mean_g_x_hat": at.products * at.share, "mean_g": at.sums * at.share}


@swept()
def _element_gradients(job: Job, at: At) -> Outputs:
    """Writes the gradients by element, and adds each row's terms to the recent sums, if any."""
    found = _gradients(job, at, job.element_terms + job.recent_terms)
    return {_as_recent(key) if isinstance(key, View) else key: found[key] for key in found}


def _as_recent(partial_sums: View) -> View:
    plane = partial_sums.plane[0], "channel_step"
    return View("recent", CHANNELS, plane=plane, accumulates=True)


@swept()
def _position_sums(job: Job, at: At) -> Outputs:
    return _gradients(job, at, job.position_terms)


@swept(afresh=False)
def _parameter_sums(job: Job, at: At) -> Outputs:
    return _gradients(job, at, job.channel_terms)


def _prepare(job: Job, at: At) -> Outputs:
    return _require_range(job, at, _load_statistics.formula(job, at))


def _move_recent_sums(job: Job, at: At) -> Outputs:
    moved: dict[View, Vector | float] = {}
    for index in range(len(job.recent_terms)):
        recent, own = (
            View(name, CHANNELS, plane=(index, "channel_step")) for name in ("recent", "task_sums")
        )
        moved |= {own: at[own] + at[recent], recent: 0.0}
    return moved


_BACKWARD_PIPELINE = Pipeline(
    preparing=[Stage(_prepare, "positions")],
    summing=_gradient_sums,
    settling=[Stage(_gradient_means.formula, "positions")],
    writing=_element_gradients,
    closing=[Stage(_move_recent_sums, "channels")],
)


@inline
def _pipe_pieces(job: Job, task: int, first: int, stop: int) -> None:
    channels, planes = job.channels, job.channel_planes + job.sample_channel_planes
    for c in range(planes * channels):
        job.recent[c] = job.task_sums[c] = 0.0
    pipe(job, first, stop, stop + 1 if task + 1 < job.end_task else stop, task > job.first_task)
    for plane in range(planes):
        sums, own = (
            job.totals + (plane * job.plane_size + task * channels),
            job.task_sums + plane * channels,
        )
        for c in range(channels):
            sums[c] = own[c]


@inline
def _backward(job: Job, steps: int, task: int) -> None:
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
        if leaves_to_float64(job, _is_out_of_range(job, block)):
            return
        _load_statistics(job, row_of(block.positions), block)
        if steps & APPLY:
            _gradient_sums(job, tile, block)
            _gradient_means(job, row_of(block.positions), block)
            _element_gradients(job, tile, block)
            _position_sums(job, tile, block)
        if steps & REDUCE:
            _parameter_sums(job, tile, block)


_SUM = Table(POSITIONS, "piece_length")
_COEFFICIENT = Table(POSITIONS, "piece_length", COMPUTE)
_COEFFICIENTS = dict.fromkeys(("center", "a", "b"), _COEFFICIENT._replace(start="turn_index"))

FORWARD = Kernel(
    "rows.forward",
    _forward,
    sweeps=(deviations, sums_around_zero, _store_statistics, _normalize, _FORWARD_PIPELINE),
    tables={
        **_COEFFICIENTS,
        "means": _SUM,
        "squares": _SUM,
        "staged": Table(ELEMENTS, "staged_block", COMPUTE, stride="width"),
    },
    site=Block,
)
BACKWARD = Kernel(
    "rows.backward",
    _backward,
    sweeps=(
        _load_statistics,
        _gradient_sums,
        _gradient_means,
        _element_gradients,
        _position_sums,
        _parameter_sums,
        _BACKWARD_PIPELINE,
        *totals.SWEEPS,
    ),
    tables={
        **_COEFFICIENTS,
        **totals.TABLES,
        "sums": _SUM,
        "products": _SUM,
        "mean_g": _COEFFICIENT,
        "mean_g_x_hat": _COEFFICIENT,
        "task_sums": Table(CHANNELS, "recent_sums"),
        "recent": Table(CHANNELS, "recent_sums", COMPUTE),
    },
    site=Block,
)
