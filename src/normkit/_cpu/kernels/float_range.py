"""Decides when float32 arithmetic cannot serve a call, so that the call is repeated in float64.

Kernels find statistics and coefficients in float64, but apply them to the elements in float32. A
value near either end of float32's range would overflow there, or lose its bits. A kernel that meets
one sets the flag `job.out_of_range`, and `Program` then repeats the run in float64.

There are two ways to set the flag:

- Control code calls `leaves_to_float64` with the result of one of the tests below, and returns if
  told to. Its task then writes no result, so a call that works in place keeps its input.
- A formula calls `at.out_of_range_if`, as `require_float32_range` does, and its task goes on. A
  pipeline goes on too, but skips the block that it was settling.
"""

import math
from typing import Any

from normkit._core.float_range import LARGEST_SPREAD, SMALLEST_SPREAD
from normkit._cpu.control.inlining import inline
from normkit._cpu.control.job import Job
from normkit._cpu.layout import IN_FLOAT32
from normkit._cpu.simd.formulas import At
from normkit._cpu.simd.vector import Vector

# Between these limits, a factor and its products with a block's values keep all their bits.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-33, 1e37
# A mean up to this size can be subtracted from any float32 without overflow.
_LARGEST_MEAN = 1e30
# A coefficient of this size is subnormal, but still has 20 bits.
_SMALLEST_COEFFICIENT = 2.0**-130
_SMALLEST_NORMAL = 2.0**-126


@inline
def leaves_to_float64(job: Job, is_out_of_range: bool) -> bool:
    """Sets the flag if a float32 run is out of range, and returns whether the task must stop."""
    if is_out_of_range and job.attempt == IN_FLOAT32:
        job.out_of_range[0] = 1.0
        return True
    return False


def require_float32_range(at: At, *factors: Vector) -> None:
    """Sets the flag if a float32 run has a factor that is too small, too large or NaN."""
    for factor in factors:
        size = abs(factor)
        is_too_small = (size > 0) & (size < _SMALLEST_FACTOR)
        is_too_large = size > _LARGEST_FACTOR
        may_have_overflowed = size.is_nan()  # Infinities of both signs add up to NaN.
        at.out_of_range_if(is_too_small | is_too_large | may_have_overflowed)


@inline
def is_extreme(spread: float) -> bool:
    """Tests a standard deviation or a norm. A NaN passes, since float64 would give NaN too."""
    return (spread > LARGEST_SPREAD) | (spread < SMALLEST_SPREAD)


def is_extreme_inverse(rstd: Any) -> Any:
    return (rstd < 1 / LARGEST_SPREAD) | (rstd > 1 / SMALLEST_SPREAD)


is_extreme_rstd = inline(is_extreme_inverse)
"""This is `is_extreme` for the inverse of a spread."""


def cannot_scale(norm: Any, max_norm: Any, eps: Any) -> Any:
    """Tests a slice's norm in renorm and weight norm, given numbers or vectors."""
    norm_is_extreme = (norm > LARGEST_SPREAD) | (norm < SMALLEST_SPREAD)
    limit_is_extreme = (max_norm > LARGEST_SPREAD) | (max_norm < SMALLEST_SPREAD)
    # A norm under an ordinary limit leaves its slice as it is, however small the norm is.
    norm_matters = (norm > max_norm) | limit_is_extreme
    scale_vanishes = (max_norm > 0) & (max_norm < _SMALLEST_FACTOR * (norm + eps))
    return (norm_is_extreme & norm_matters) | scale_vanishes


def has_extreme_coefficients(mean: Vector, rstd: Vector, factor: Vector) -> Vector:
    """Tests each channel's coefficients in (h − mean) · a, where a = rstd · factor."""
    a = abs(rstd * factor)
    a_overflows = (a > _LARGEST_FACTOR) & (a < math.inf)  # Float64 would not help an infinity.
    # Weight decay leaves dead channels with subnormal weights, which have no bits left to lose.
    factor_is_normal = abs(rstd.like(factor)) >= _SMALLEST_NORMAL
    a_loses_bits = (a < _SMALLEST_COEFFICIENT) & factor_is_normal
    deviation_overflows = abs(mean) > _LARGEST_MEAN
    return is_extreme_inverse(rstd) | a_overflows | a_loses_bits | deviation_overflows
