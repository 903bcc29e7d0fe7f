"""The rule on the shape that says whether the convolution's kernel beats the framework's.

Costs are counted in multiply-adds of whole registers. They were fitted to 1,300 drawn layers of
every rank on two cores with AVX2, beside oneDNN. Four estimates in five are within a quarter of the
measured time. The rule ignores the thread count, which therefore never changes a result.
"""

import math

from normkit._core.convolution import ConvolutionProblem, Estimate
from normkit._core.winograd import tilings_for
from normkit._cpu import target
from normkit._cpu.schedules.convolution_blocks import Cut, round_up
from normkit._cpu.simd.generated import LANES

# The Python code and the launches of one call, and those of the weights' transform.
_PER_CALL, _PER_TRANSFORM = 900_000, 300_000
# A transformed weight must be fetched, and without `freeze` first written.
_PER_FETCHED_WEIGHT, _PER_WRITTEN_WEIGHT = 0.6, 2.0
# Pixels with fewer channels than a register holds are staged or stored piece by piece.
_PER_NARROW_PIXEL = 10
_PER_PRODUCT = 1.06

_NATIVE_PER_CALL = 800_000
_NATIVE_PER_PRODUCT, _NATIVE_PER_PRODUCT_IN_SEQUENCE = 0.9, 1.3
_NATIVE_PER_INPUT, _NATIVE_PER_OUTPUT = 3.0, 1.5
_NATIVE_PER_PACKED_WEIGHT, _NATIVE_PER_PLAIN_WEIGHT = 2.5, 4.5


def estimate_convolution(problem: ConvolutionProblem, keeps_filters: bool) -> Estimate:
    cuts = [Cut(problem, tiling) for tiling in tilings_for(problem.filter_shape)]
    costs = {cut.tiling: _own_cost(cut, keeps_filters) for cut in cuts}
    tiling = min(costs, key=costs.__getitem__)
    if target.VECTOR_BITS < 256:  # NEON and SSE2 have not been timed, so nothing is promised.
        return Estimate(tiling, 0.0)
    return Estimate(tiling, _native_cost(cuts[0], keeps_filters) / costs[tiling])


def _own_cost(cut: Cut, keeps_filters: bool) -> float:
    problem = cut.problem
    narrow_sides = (problem.channels < LANES) + (problem.out_channels < LANES)
    cost = _PER_CALL + _PER_PRODUCT * cut.duration(cut.blocks(threads=1), threads=1)
    cost += _PER_FETCHED_WEIGHT * cut.weights + _PER_NARROW_PIXEL * narrow_sides * _pixels(problem)
    return cost if keeps_filters else cost + _PER_TRANSFORM + _PER_WRITTEN_WEIGHT * cut.weights


def _native_cost(cut: Cut, keeps_filters: bool) -> float:
    """Leaves out the passes that the steps around the convolution would make."""
    problem = cut.problem
    channels, out_channels = (round_up(n, LANES) for n in (problem.channels, problem.out_channels))
    weights = problem.channels * out_channels * math.prod(problem.filter_shape)
    is_sequence = len(problem.filter_shape) == 1
    per_product = _NATIVE_PER_PRODUCT_IN_SEQUENCE if is_sequence else _NATIVE_PER_PRODUCT
    per_pixel = per_product * weights / LANES * cut.used_taps / cut.tiling.taps
    per_pixel += _NATIVE_PER_INPUT * channels + _NATIVE_PER_OUTPUT * out_channels
    per_weight = _NATIVE_PER_PACKED_WEIGHT if keeps_filters else _NATIVE_PER_PLAIN_WEIGHT
    return _NATIVE_PER_CALL + per_pixel * _pixels(problem) + per_weight * weights


def _pixels(problem: ConvolutionProblem) -> int:
    return problem.samples * math.prod(problem.output_size)
