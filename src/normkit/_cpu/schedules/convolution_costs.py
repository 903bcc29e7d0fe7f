"""The rule on the shape that says whether the convolution's kernel beats the framework's.

Costs are counted in multiply-adds of whole registers. They were fitted to drawn layers of every
rank and kind on two cores of Zen 5, beside oneDNN and MKL. The costs of a call and of a weight lean
against the kernel, since a model's caches are colder than a benchmark's. The rule ignores the
thread count, which therefore never changes a result.
"""

import math
from collections.abc import Mapping

from normkit._core.convolution import ConvolutionProblem, Estimate, LayerKind
from normkit._core.winograd import DIRECT
from normkit._cpu import target
from normkit._cpu.schedules.convolution_blocks import PER_FETCHED_WEIGHT, Cut
from normkit._cpu.schedules.convolution_direct import cut_for
from normkit._cpu.schedules.convolution_gradient import GradientCut
from normkit._cpu.schedules.grid import round_up
from normkit._cpu.simd.generated import LANES

# The Python code and the launches of one call, and those of the weights' transform.
_PER_CALL, _PER_TRANSFORM = 300_000, 150_000
# A transformed weight must be read, and without `freeze` first written.
_PER_READ_WEIGHT, _PER_WRITTEN_WEIGHT = 0.5, 2.4
# A transposed convolution's weights are turned in much smaller pieces.
_PER_WRITTEN_TRANSPOSED_WEIGHT = 6.0
# More transformed weights than this do not stay in the cache that the cores share.
_WEIGHTS_IN_SHARED_CACHE = 6 << 20
# Pixels with fewer channels than a register holds are staged or stored piece by piece.
_PER_NARROW_PIXEL = 24

# oneDNN sets up each call. Without packed weights, PyTorch runs a tiny convolution itself instead.
_NATIVE_PER_CALL, _NATIVE_PER_TINY_CALL = 450_000, 150_000
_NATIVE_PER_PRODUCT, _NATIVE_PER_PRODUCT_IN_SEQUENCE = 0.94, 1.06
_NATIVE_PER_INPUT, _NATIVE_PER_INPUT_IN_SEQUENCE, _NATIVE_PER_OUTPUT = 1.2, 0.25, 0.7
_NATIVE_PER_PACKED_WEIGHT, _NATIVE_PER_PLAIN_WEIGHT = 0.8, 4.5
# The filters that no transform serves are mostly those that oneDNN reorders quickly.
_NATIVE_PER_PLAIN_DIRECT_WEIGHT = 1.5
# From this many elements the C library maps fresh pages for each result.
_ALWAYS_FRESH, _PER_FRESH_OUTPUT = 8 << 20, 2.0

# PyTorch's linear layer is MKL's product, which is as fast as ours where it uses whole registers.
# On these processors it uses half of each.
_HALF_USED_BY_MKL = {"znver5"}
_LINEAR_PER_CALL, _LINEAR_PER_WEIGHT = 50_000, 0.4
_LINEAR_PER_PRODUCT = 2.0 if target.CPU in _HALF_USED_BY_MKL and target.HAS_AVX512 else 0.94


def estimate_convolution(problem: ConvolutionProblem, keeps_filters: bool) -> Estimate:
    cuts = [cut_for(problem, tiling) for tiling in problem.tilings]
    return _quickest({cut: _own_cost(cut, keeps_filters) for cut in cuts}, keeps_filters)


def estimate_weight_gradient(problem: ConvolutionProblem) -> Estimate:
    costs = {}
    for cut in (GradientCut(problem, tiling) for tiling in problem.tilings):
        products = cut.duration(cut.shares(threads=1), threads=1)
        costs[cut.forward] = _PER_CALL + products + _moving_cost(cut.forward)
    return _quickest(costs, keeps_filters=False)


def _quickest(costs: Mapping[Cut, float], keeps_filters: bool) -> Estimate:
    cut = min(costs, key=costs.__getitem__)
    if target.VECTOR_BITS < 256:  # NEON and SSE2 have not been timed, so nothing is promised.
        native = 0.0
    elif cut.problem.kind is LayerKind.LINEAR:
        native = _linear_cost(cut.problem)
    else:
        native = _native_cost(next(iter(costs)), keeps_filters)
    return Estimate(cut.tiling, costs[cut], native)


def _moving_cost(cut: Cut) -> float:
    problem = cut.problem
    read, written = cut.pixels_per_result
    per_pixel = cut.per_moved_value * (read * problem.channels + written * problem.out_channels)
    per_pixel += _PER_NARROW_PIXEL * read * (problem.channels < LANES)
    per_pixel += _PER_NARROW_PIXEL * cut.phases * (problem.out_channels < LANES)
    return per_pixel * _pixels(problem)


def _own_cost(cut: Cut, keeps_filters: bool) -> float:
    problem = cut.problem
    per_fetched_weight = PER_FETCHED_WEIGHT if cut.weights > _WEIGHTS_IN_SHARED_CACHE else 0.0
    cost = _PER_CALL + cut.duration(cut.blocks(threads=1), 1, per_fetched_weight)
    cost += _PER_READ_WEIGHT * cut.weights + _moving_cost(cut)
    if keeps_filters:
        return cost
    per_weight = _PER_WRITTEN_TRANSPOSED_WEIGHT if problem.swaps_channels else _PER_WRITTEN_WEIGHT
    return cost + _PER_TRANSFORM + per_weight * cut.weights


def _native_cost(cut: Cut, keeps_filters: bool) -> float:
    """Leaves out the passes that the steps around the convolution would make."""
    problem, places = cut.problem, math.prod(cut.problem.filter_shape)
    inputs = round_up(problem.channels, LANES) * min(math.prod(problem.stride), places)
    outputs = round_up(problem.out_channels, LANES) * cut.phases
    weights = problem.filter_channels * outputs * places
    is_sequence = len(problem.filter_shape) == 1
    per_product = _NATIVE_PER_PRODUCT_IN_SEQUENCE if is_sequence else _NATIVE_PER_PRODUCT
    per_pixel = per_product * weights / LANES * cut.used_taps / cut.tiling.taps
    per_input = _NATIVE_PER_INPUT_IN_SEQUENCE if is_sequence else _NATIVE_PER_INPUT
    per_pixel += per_input * inputs + _NATIVE_PER_OUTPUT * outputs
    cost = per_pixel * _pixels(problem)
    if (size := math.prod(problem.result.shape)) >= _ALWAYS_FRESH:
        cost += _PER_FRESH_OUTPUT * size
    if keeps_filters:
        return cost + _NATIVE_PER_CALL + _NATIVE_PER_PACKED_WEIGHT * weights
    is_direct = problem.tilings == [DIRECT]
    per_weight = _NATIVE_PER_PLAIN_DIRECT_WEIGHT if is_direct else _NATIVE_PER_PLAIN_WEIGHT
    return cost + min(_NATIVE_PER_CALL, _NATIVE_PER_TINY_CALL + cost) + per_weight * weights


def _linear_cost(problem: ConvolutionProblem) -> float:
    weights = problem.channels * problem.out_channels
    per_weight = _LINEAR_PER_WEIGHT + _LINEAR_PER_PRODUCT * _pixels(problem) / LANES
    return _LINEAR_PER_CALL + per_weight * weights


def _pixels(problem: ConvolutionProblem) -> int:
    return problem.samples * math.prod(problem.output_size)
