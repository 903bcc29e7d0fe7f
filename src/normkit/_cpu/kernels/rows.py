"""Layer norm, RMS norm and their kin: statistics for each position.

Statistics vary along one side of a tile and parameters along the other, so the whole chain works
on elements. `job.statistics` has two planes of (sample, group, position): the mean, or without
one the sum of squares, and what multiplies the deviation.
"""

from normkit._core import chain
from normkit._core.slots import ELEMENTS, POSITIONS
from normkit._cpu.control.entry import APPLY, CELL_TOTALS, CHANNEL_TOTALS, REDUCE
from normkit._cpu.control.inlining import inline, least
from normkit._cpu.control.job import Job
from normkit._cpu.kernels import swept, tabulated, totals
from normkit._cpu.kernels.blocks import Block, locate, row_of
from normkit._cpu.kernels.statistics import deviations, measure
from normkit._cpu.kernels.totals import add_up
from normkit._cpu.run import COMPUTE, Kernel, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.vector import Vector, where

_FIRST, _FACTOR = (View("statistics", POSITIONS, "position", plane=(i, "count")) for i in (0, 1))


def _coefficients(job: Job, first: Vector, factor: Vector) -> dict[str, Vector]:
    """Make (h - center) * a + b the standardized value."""
    if not job.centered:
        return {"a": factor}
    center = functions.rounded(first, job.compute)
    return {"center": center, "a": factor, "b": (center - first) * factor}


def _standardized(job: Job, at: At, h: Vector) -> Vector:
    return (h - at.center) * at.a + at.b if job.centered else h * at.a


@tabulated
def _conclude(job: Job, at: At) -> Outputs:
    if job.clamped:
        norm = functions.sqrt(at.squares)
        factor = 1 / where(norm < at.eps, at.eps, norm)
    else:
        factor = 1 / functions.sqrt(at.squares * at.share + at.eps)
    first = at.means if job.centered else at.squares
    return _coefficients(job, first, factor) | {_FIRST: first, _FACTOR: factor}


@swept(rereads=True)
def _normalize(job: Job, at: At) -> Outputs:
    standard = _standardized(job, at, at[job.staging if job.early else "x"])
    return {"y": chain.forward(functions, job.late, standard, at.read)}


@inline
def forward(job: Job, step: int, task: int) -> None:
    tile, block = locate(job, task, job.channels, job.positions, job.group_size, job.position_step)
    measure(job, tile, block, job.means, job.squares, block.positions, block.channels)
    _conclude(job, row_of(block.positions), block)
    _normalize(job, tile, block)


def _upstream(job: Job, at: At) -> tuple[Vector, Vector, dict[str, Vector]]:
    """The standardized input, its gradient, and those of the later steps' arrays."""
    standard = _standardized(job, at, chain.forward(functions, job.early, at.x, at.read))
    return standard, *chain.backward(functions, job.late, standard, at.read, at.dy)


@tabulated
def _recall(job: Job, at: At) -> Outputs:
    return _coefficients(job, at[_FIRST], at[_FACTOR])


@swept()
def _position_sums(job: Job, at: At) -> Outputs:
    if "dx" not in at:
        return {}
    standard, g, _ = _upstream(job, at)
    return {"products": g * standard} | ({"sums": g} if job.centered else {})


@tabulated
def _pulls(job: Job, at: At) -> Outputs:
    if job.clamped:  # A norm under eps is a constant.
        return {"p": where(functions.sqrt(at[_FIRST]) < at.eps, 0, at.products)}
    return {"p": at.products * at.share} | ({"q": at.sums * at.share} if job.centered else {})


@swept()
def _input_gradient(job: Job, at: At) -> Outputs:
    if "dx" not in at:
        return {}
    standard, g, terms = _upstream(job, at)
    dh = at.a * (g - (at.p * standard + at.q if job.centered else at.p * standard))
    dx, early_terms = chain.backward(functions, job.early, at.x, at.read, dh)
    stored = {f"d{name}": (terms | early_terms)[name] for name in job.per_element}
    return stored | {"dx": dx + at.dtotal if "dtotal" in at else dx}


@swept(afresh=False)
def _parameter_sums(job: Job, at: At) -> Outputs:
    return totals.into_totals(job, _upstream(job, at)[2], "partial")


@inline
def backward(job: Job, step: int, task: int) -> None:
    """A task takes one band of channels from `job.run` consecutive pieces, into one partial row.

    A run stays within a section of `job.span` pieces: a sample's, or all of them.
    """
    if step & (CHANNEL_TOTALS | CELL_TOTALS):
        add_up(job, step, task)
        return
    row, band = task // job.bands, task % job.bands
    section, start = row // job.cell_rows * job.span, row % job.cell_rows * job.run
    partial = row * job.channels + band * job.channel_step
    channels = least(job.channel_step, job.channels - band * job.channel_step)
    for plane in range(job.channel_planes + job.cell_planes):
        sums = job.totals + (plane * job.plane + partial)
        for c in range(channels):
            sums[c] = 0.0
    for piece in range(section + start, section + least(start + job.run, job.span)):
        index = piece * job.bands + band
        if job.planar:
            index = (piece // job.pieces * job.bands + band) * job.pieces + piece % job.pieces
        tile, at = locate(
            job, index, job.channels, job.positions, job.channel_step, job.position_step
        )
        block = Block(0, at.first, 0, 0, 0, at.cell, at.position, partial, 0)
        _recall(job, row_of(at.positions), block)
        if step & APPLY:
            _position_sums(job, tile, block)
            _pulls(job, row_of(at.positions), block)
            _input_gradient(job, tile, block)
        if step & REDUCE:
            _parameter_sums(job, tile, block)


_EXACT, _ROUNDED = Table(POSITIONS), Table(POSITIONS, COMPUTE)
_COEFFICIENTS = dict(center=_ROUNDED, a=_ROUNDED, b=_ROUNDED)

FORWARD = Kernel(
    forward,
    (deviations, _conclude, _normalize),
    _COEFFICIENTS
    | dict(means=_EXACT, squares=_EXACT, staged=Table(ELEMENTS, COMPUTE, stride="width")),
    Block,
)
BACKWARD = Kernel(
    backward,
    (_recall, _position_sums, _pulls, _input_gradient, _parameter_sums, *totals.SWEEPS),
    _COEFFICIENTS | dict(p=_ROUNDED, q=_ROUNDED, sums=_EXACT, products=_EXACT) | totals.TABLES,
    Block,
)
