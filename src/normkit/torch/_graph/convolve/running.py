"""Makes the function that runs a layer: in the kernel if it can, and else step by step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from normkit._core.convolution import FilterForm
from normkit._core.layout import Order
from normkit._ops.convolution import Convolution
from normkit.torch import _private
from normkit.torch._graph.convolve import autograd
from normkit.torch._graph.convolve.autograd import Mailbox
from normkit.torch._graph.convolve.binding import binder_for
from normkit.torch._graph.convolve.reading import Layer
from normkit.torch._graph.convolve.stepping import StepByStep
from normkit.torch._graph.convolve.training import TrainingCall
from normkit.torch._kernels import routes
from normkit.torch._kernels.relayout import relayout
from normkit.torch._operators.aliases import Tensors

_Function = TypeVar("_Function", bound=Callable[..., Any])


def empty_dictionary(*_sources: Tensor) -> dict[Any, Tensor]:
    """A layer's node has one tensor as its value, so that later passes can treat it as any other.

    What else it makes, it leaves in a dictionary from a node of this function.
    """
    return {}


def function_for(layer: Layer, measures: bool, insists: bool) -> Callable[..., Tensor]:
    """With `insists`, the kernel runs whatever the estimate says."""
    binder, step_by_step = binder_for(layer, measures, insists), StepByStep(layer)
    # For second derivatives, PyTorch's own norms take half the time of normkit's formulas.
    as_written = StepByStep(layer, routes.RECORDED) if layer.trains else step_by_step

    def normkit_convolution(
        tensors: Tensors,
        settings: Sequence[Any],
        measured: Mapping[str, Mailbox],
        own: Mailbox | None,
        kept: dict[FilterForm, Tensor] | None,
        *,
        order: Order,
    ) -> Tensor:
        fitted = binder.fit(tensors)
        if (call := binder.call_for(fitted, settings, order, kept is not None)) is not None:
            moments = {name: each["y"] for name, each in measured.items() if each}
            if isinstance(call, TrainingCall):
                given = autograd.LayerInputs(
                    call, step_by_step, as_written, settings, order, moments, own
                )
                return autograd.record(given, fitted)
            run = _profiled(call.run) if _private.may_profile() else call.run
            if (found := run(fitted, moments, kept)) is not None:
                if own is not None and found.moments is not None:
                    own["y"] = found.moments
                return found.y
        return relayout(step_by_step(tensors, settings), order)

    return normkit_convolution


def _profiled(function: _Function) -> _Function:
    return torch.profiler.record_function(f"normkit::{Convolution.name}")(function)
