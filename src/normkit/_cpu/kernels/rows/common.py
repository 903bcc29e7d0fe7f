"""Holds what both passes need: the stored statistics, and the coefficients that give x_hat."""

from typing import NamedTuple

from normkit._core.slots import POSITIONS
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.kernels.blocks import Block
from normkit._cpu.kernels.float_range import is_extreme_inverse, is_extreme_rstd
from normkit._cpu.run import COMPUTE, Table
from normkit._cpu.simd import functions
from normkit._cpu.simd.formulas import At, Outputs
from normkit._cpu.simd.operands import View
from normkit._cpu.simd.vector import Vector


class Settings(NamedTuple):
    eps: float
    share: float  # 1 / the channels in a group
    statistics_plane: int


class Constants(NamedTuple):
    centered: bool
    clamped: bool
    reduces: bool  # A forward pass that does not reduce is given its statistics.


STORED_MEAN = View("statistics", POSITIONS, "position_index", plane=(0, "statistics_plane"))
STORED_RSTD = STORED_MEAN._replace(plane=(1, "statistics_plane"))

SUM = Table(POSITIONS, "piece_length")
COEFFICIENT = Table(POSITIONS, "piece_length", COMPUTE)
COEFFICIENTS = dict.fromkeys(("center", "a", "b"), COEFFICIENT._replace(start="turn_index"))


def coefficients(job: Job, mean: Vector, rstd: Vector) -> dict[str, Vector]:
    """Returns the coefficients in x_hat = (h − center) · a + b. b undoes the center's rounding."""
    if not job.centered:
        return {"a": rstd}
    center = functions.rounded(mean, job.compute)
    return {"center": center, "a": rstd, "b": (center - mean) * rstd}


def x_hat_of(job: Job, at: At, h: Vector) -> Vector:
    return (h - at.center) * at.a + at.b if job.centered else h * at.a


@inline
def is_out_of_range(job: Job, block: Block) -> bool:
    rstds = job.statistics + (job.statistics_plane + block.position_index)
    found = False
    for i in range(block.positions):
        found |= is_extreme_rstd(rstds[i])
    return found


def checked_for_range(at: At, coefficients: Outputs) -> Outputs:
    """Does in a pipeline what `is_out_of_range` does in control code."""
    at.out_of_range_if(is_extreme_inverse(coefficients["a"]))
    return coefficients
