"""Says which of a training layer's three products the kernel runs, and whether the layer pays.

Costs are in the unit of the device's estimates. These were fitted to drawn blocks of norm,
activation and convolution on two cores of Zen 5.
"""

import math
from typing import Any, NamedTuple

import torch

from normkit._core.convolution import (
    ConvolutionProblem,
    ConvolvingDevice,
    LayerKind,
    as_volume,
)
from normkit._core.winograd import DIRECT
from normkit._ops.convolution_training import Training

# The estimates were fitted to inference. In training PyTorch's products cost this many times as
# much, except in the pointwise layers of images and volumes.
_WITH_STRIDE, _WITHOUT_STRIDE = 1.4, 1.15
# A layer's Python code costs this much more than that of the separate operators, and more again
# with a norm.
_PER_LAYER, _PER_NORM = 150_000, 1_500_000
# Within a step, transformed weights meet colder caches than the estimates assume.
_PER_TRANSFORMED_WEIGHT = 10
# A product of PyTorch's within a layer needs further calls, and passes of their own for the steps.
_PER_NATIVE_PRODUCT, _PER_INPUT_BESIDE_IT = 1_000_000, 1.0
# A concatenation that is neither written nor kept is worth this much for each element.
_PER_JOINED_ELEMENT = 4.0
# A linear layer must promise this speed-up, since the estimate can be off by about as much.
_LINEAR_MARGIN = 1.1


class Choice(NamedTuple):
    """Each product that is true here runs in the kernel."""

    forward: bool
    input_gradient: bool
    weight_gradient: bool
    pays: bool


def choose(plan: Training, device: ConvolvingDevice[Any], insists: bool) -> Choice:
    """With `insists`, the kernel runs every product that it can."""
    problem = plan.forward
    products = [source.product for source in plan.sources if source.product is not None]
    if insists:
        return Choice(True, bool(products), True, pays=True)
    forward = device.estimate_convolution(problem, keeps_filters=False)
    by_source = [device.estimate_convolution(each, keeps_filters=False) for each in products]
    weight = device.estimate_weight_gradient(plan.weight_gradient)
    own = [forward.cost, sum(each.cost for each in by_source) or math.inf, weight.cost]
    # All three of PyTorch's products take about as long.
    native = forward.native_cost * _native_factor(problem)
    overhead: float = _PER_LAYER + (0 if plan.coefficients is None else _PER_NORM)
    if weight.tiling != DIRECT:
        overhead += _PER_TRANSFORMED_WEIGHT * math.prod(problem.weights["weight"].shape)
    if problem.kind is LayerKind.LINEAR:  # The estimate knows no other library than MKL.
        pays = _LINEAR_MARGIN * (overhead + sum(own)) < len(own) * native
        return Choice(True, True, True, pays and torch.backends.mkl.is_available())
    inputs = problem.samples * problem.channels * math.prod(problem.input_size)
    within_layer = native + _PER_NATIVE_PRODUCT
    if plan.before is not None:
        within_layer += _PER_INPUT_BESIDE_IT * inputs
    if len(plan.sources) > 1:
        overhead -= _PER_JOINED_ELEMENT * inputs
    total = overhead + sum(min(cost, within_layer) for cost in own)
    pays = native > 0 and total < len(own) * native
    is_forward_own, is_input_own, is_weight_own = (cost < within_layer for cost in own)
    return Choice(is_forward_own, is_input_own, is_weight_own, pays)


def _native_factor(problem: ConvolutionProblem) -> float:
    if max(*problem.stride, *problem.interleaving.phases) > 1:
        return _WITH_STRIDE
    if problem.kind is LayerKind.LINEAR or problem.filter_shape in ((1, 1), (1, 1, 1)):
        return 1
    # oneDNN skips the places of a filter that meet nothing but padding. The estimate has left out
    # such planes already.
    filters, x, y = as_volume(problem.filter_shape, 1), problem.input_size, problem.output_size
    used_rows = min((x.height + y.height - 1) / filters.height, 1)
    used_columns = min((x.width + y.width - 1) / filters.width, 1)
    return _WITHOUT_STRIDE * (used_rows * used_columns)
