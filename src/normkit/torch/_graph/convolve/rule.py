"""Says which of a training layer's three products the kernel runs, and whether the layer pays."""

import statistics
from typing import Any, NamedTuple

import torch

from normkit._core.convolution import ConvolutionProblem, ConvolvingDevice, LayerKind
from normkit._ops.convolution_training import Training

# The estimates were fitted to inference. On drawn layers, each of the products of training beat its
# estimate by about these factors, except in the pointwise layers of images and volumes.
_WITH_STRIDE, _WITHOUT_STRIDE = 1.4, 1.15
# Beside PyTorch's product the steps make passes of their own, so the kernel's may be this slow.
_SLOWEST = 0.85
# A concatenation that is neither written nor kept is worth this much more time in the products.
_TIME_WITHOUT_JOINING = 1.15
# A linear layer must promise this speed-up in each product, since all three are then the kernel's.
_LINEAR_MARGIN = 1.1


class Choice(NamedTuple):
    """Each product that is true here runs in the kernel."""

    forward: bool
    input_gradient: bool
    weight_gradient: bool
    pays: bool


def choose(plan: Training, device: ConvolvingDevice[Any], insists: bool) -> Choice:
    """With `insists`, the kernel runs every product that it can."""
    products = [source.product for source in plan.sources if source.product is not None]
    if insists:
        return Choice(True, bool(products), True, pays=True)
    speedups = [
        device.estimate_convolution(plan.forward, keeps_filters=False).speedup,
        min((device.estimate_convolution(each, False).speedup for each in products), default=0),
        device.estimate_weight_gradient(plan.weight_gradient).speedup,
    ]
    if plan.forward.kind is LayerKind.LINEAR:  # The estimate knows no other library than MKL.
        pays = min(speedups) >= _LINEAR_MARGIN and torch.backends.mkl.is_available()
        return Choice(True, True, True, pays)
    speedups = [each * _factor_for(plan.forward) for each in speedups]
    forward, input_gradient, weight_gradient = (each >= _SLOWEST for each in speedups)
    native = 1 if plan.before is None else _SLOWEST
    time = statistics.mean(1 / (each if each >= _SLOWEST else native) for each in speedups)
    pays = time < (_TIME_WITHOUT_JOINING if len(plan.sources) > 1 else 1)
    return Choice(forward, input_gradient, weight_gradient, pays)


def _factor_for(problem: ConvolutionProblem) -> float:
    if max(*problem.stride, *problem.interleaving.phases) > 1:
        return _WITH_STRIDE
    is_pointwise_in_image = len(problem.filter_shape) > 1 and max(problem.filter_shape) == 1
    return 1 if is_pointwise_in_image else _WITHOUT_STRIDE
