"""Says which of a training layer's three products the kernel runs, and whether the layer pays."""

from typing import Any, NamedTuple

import torch

from normkit._core.convolution import ConvolvingDevice, LayerKind
from normkit._ops.convolution_training import Training

# Beside PyTorch's product the steps make passes of their own, so the kernel's may be slower.
_SLOWEST_WITH_STEPS = 0.8
# A layer must promise this speed-up, since the estimate can be off by about as much.
_MARGIN = 1.1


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
    speedups = (
        device.estimate_convolution(plan.forward, keeps_filters=False).speedup,
        min((device.estimate_convolution(each, False).speedup for each in products), default=0),
        device.estimate_weight_gradient(plan.weight_gradient).speedup,
    )
    if plan.forward.kind is LayerKind.LINEAR:  # `NativeProducts` has only convolutions.
        return Choice(
            True, True, True, pays=min(speedups) >= _MARGIN and torch.backends.mkl.is_available()
        )
    slowest = 1 if plan.before is None else _SLOWEST_WITH_STEPS
    forward, input_gradient, weight_gradient = (each >= slowest for each in speedups)
    time = sum(1 / max(each, slowest) for each in speedups) / len(speedups)
    return Choice(
        forward,
        input_gradient,
        weight_gradient,
        pays=1 / time >= _MARGIN * slowest and max(speedups) > 0,
    )
