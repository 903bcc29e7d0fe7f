"""Finds statistics that are too large or too small for float32 arithmetic on their values.

A task that meets one writes no result, and the run is repeated in float64.
"""

import math

from normkit._core.float_range import LARGEST_SPREAD, SMALLEST_SPREAD
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.layout import IN_FLOAT32
from normkit._cpu.simd.formulas import At
from normkit._cpu.simd.vector import Vector

# Between these, a number and its products with a block's values keep all their bits in float32.
SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-33, 1e37
# Up to this, subtracting it from the largest float32 cannot overflow.
_LARGEST_CENTER = 1e30
# A subnormal coefficient keeps 20 bits down to this.
_SMALLEST_COEFFICIENT = 2.0**-130
# Weight decay leaves dead channels with weights under this. Those have lost their bits already.
_SMALLEST_NORMAL = 2.0**-126


def require_float32_range(job: Job, at: At, *values: Vector) -> None:
    """In a formula on tables. An overflow in a sum may have left a NaN, so that counts too."""
    if job.compute != "float32":
        return
    for value in values:
        size = abs(value)
        is_too_small = (size > 0) & (size < SMALLEST_FACTOR)
        at.out_of_range_if(is_too_small | (size > _LARGEST_FACTOR) | size.is_nan())


def has_extreme_coefficients(mean: Vector, rstd: Vector, factor: Vector) -> Vector:
    """Whether float32 cannot serve (h − mean) · a, where a = rstd · factor."""
    a = abs(rstd * factor)
    has_extreme_spread = (rstd < 1 / LARGEST_SPREAD) | (rstd > 1 / SMALLEST_SPREAD)
    overflows = (a > _LARGEST_FACTOR) & (a < math.inf)
    loses_bits = (a < _SMALLEST_COEFFICIENT) & (abs(rstd.like(factor)) >= _SMALLEST_NORMAL)
    return has_extreme_spread | overflows | loses_bits | (abs(mean) > _LARGEST_CENTER)


@inline
def is_extreme(spread: float) -> bool:
    """Of a standard deviation or a norm. A NaN is the right result in any precision."""
    return (spread > LARGEST_SPREAD) | (spread < SMALLEST_SPREAD)


@inline
def leaves_to_float64(job: Job, is_out_of_range: bool) -> bool:
    """Whether the task must stop here."""
    if is_out_of_range and job.attempt == IN_FLOAT32:
        job.out_of_range[0] = 1.0
        return True
    return False
