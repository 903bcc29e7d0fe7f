"""Makes a layer that trains one node of autograd's graph."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._core import layout
from normkit._core.convolution import AFTER, SOURCES, LayerKind
from normkit._core.interfaces import OutOfRange
from normkit._core.layout import Order, Shape
from normkit._core.slots import CHANNELS, ELEMENTS
from normkit._ops import roles
from normkit._ops.batch_norm import RUNNING
from normkit._ops.convolution import Convolution
from normkit.torch import _private
from normkit.torch._graph.convolve.stepping import StepByStep
from normkit.torch._graph.convolve.training import TrainingCall
from normkit.torch._kernels import routes
from normkit.torch._kernels.recompute.region import Region, innermost_region
from normkit.torch._kernels.relayout import relayout
from normkit.torch._operators.aliases import Tensors

Mailbox = dict[str, Tensor]
"""A layer leaves its result's moments here under "y". One that goes step by step leaves none."""


class LayerInputs(NamedTuple):
    """All that one forward pass is given beside its tensors."""

    call: TrainingCall
    step_by_step: StepByStep
    as_written: StepByStep  # This one uses nothing but PyTorch's operators.
    settings: Sequence[Any]
    order: Order
    moments: Tensors  # Earlier layers have measured these sources.
    mailbox: Mailbox | None


class _Form(NamedTuple):
    shape: Shape
    strides: Shape


def _is_summand(name: str) -> bool:
    """The gradient of such a tensor follows from dy alone."""
    return name == "bias" or name.startswith(AFTER)


def record(given: LayerInputs, tensors: Tensors) -> Tensor:
    if region := innermost_region():
        region.has_calls = True
        if given.call.op.before is not None:  # The result of those steps is as good as dropped.
            Region.covered += 1
    y = _apply(given, tuple(tensors), *tensors.values())
    assert isinstance(y, Tensor)
    return y


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, given: LayerInputs, names: Sequence[str], *inputs: Tensor) -> Tensor:
        tensors = dict(zip(names, inputs, strict=True))
        # The backward pass needs the running statistics as they are now.
        running = _copies_of_running(tensors)
        prepared = given.call.prepare(tensors, given.moments)
        found = None if prepared is None else given.call.forward(tensors | prepared)
        if found is None:
            # If `prepare` has updated the running statistics, the steps get copies to update.
            current = tensors if prepared is None else tensors | _copies_of_running(running)
            y = relayout(given.step_by_step(current, given.settings), given.order)
        else:
            y = found.y
            if given.mailbox is not None and found.moments is not None:
                given.mailbox["y"] = found.moments
        ctx.given, ctx.running, ctx.prepared = given, running, prepared
        ctx.forms = {name: _Form(each.shape, each.stride()) for name, each in tensors.items()}
        ctx.set_materialize_grads(False)
        ctx.kept = _names_to_keep(given.call.op, tensors)
        ctx.save_for_backward(*(_copy_if_data(name, tensors[name]) for name in ctx.kept))
        return y.detach()  # Autograd would refuse to change a view in place.

    @staticmethod
    @_private.untraced
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        found = {} if dy is None else _gradients(ctx, dy)
        return None, None, *map(found.get, ctx.forms)


_apply = _private.fast_apply(type(f"normkit::{Convolution.name}", (_Layer,), {}))


def _names_to_keep(op: Convolution, tensors: Tensors) -> list[str]:
    names = [name for name in tensors if not _is_summand(name) and name not in RUNNING]
    trained = {name for name in names if tensors[name].requires_grad}
    # As in eager mode, a linear layer keeps each of its factors only for the other's gradient.
    if op.kind is LayerKind.LINEAR and trained == {"weight"}:
        names.remove("weight")
    elif op.kind is LayerKind.LINEAR and trained == {"x"} and op.before is None:
        names.remove("x")
    return names if trained else []


def _copy_if_data(name: str, tensor: Tensor) -> Tensor:
    """Copies a small operand that eager mode may not keep, and that the caller may so change."""
    is_data = not (tensor.requires_grad or isinstance(tensor, nn.Parameter))
    return tensor.clone() if is_data and name not in (*SOURCES, "weight") else tensor


def _copies_of_running(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensors[name].clone() for name in RUNNING if name in tensors}


def _gradients(ctx: Any, dy: Tensor) -> dict[str, Tensor]:
    forms: Mapping[str, _Form] = ctx.forms
    needed = list(itertools.compress(forms, _private.wanted_gradients(ctx, len(forms))))
    own = [name for name in needed if not _is_summand(name)]
    saved = dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
    for name in set(own) - set(saved):  # No gradient depends on the values of this factor.
        zero = torch.zeros((), dtype=torch.float32, device="cpu")
        saved[name] = zero.expand(forms[name].shape).requires_grad_()
    found = _convolved(ctx, saved, dy, own) if own else {}
    for name in set(needed) - set(own) - set(found):
        found[name] = _summand_gradient(ctx.given.call.op, name, forms[name].shape, dy)
    return {name: _laid_out(found[name], forms[name]) for name in needed if name in found}


def _convolved(ctx: Any, saved: Tensors, dy: Tensor, needed: Collection[str]) -> dict[str, Tensor]:
    """Runs the kernels, unless the pass is differentiated or traced, or its values are extreme."""
    given: LayerInputs = ctx.given
    is_plain = routes.choose(dy, [dy, *saved.values()]) is routes.KERNEL
    if is_plain and ctx.prepared is not None and not torch.is_grad_enabled():
        try:
            return given.call.backward({**saved, **ctx.running, **ctx.prepared}, dy, needed)
        except OutOfRange:
            pass
    creates_graph = torch.is_grad_enabled()
    steps = given.as_written if creates_graph else given.step_by_step
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # One input may be computed from another, and each gets only its direct share here.
        views = {name: each.view_as(each) for name, each in saved.items()}
        y = steps.convolve(views | _copies_of_running(ctx.running), given.settings)
    inputs = [views[name] for name in needed]
    found = torch.autograd.grad(y, inputs, dy, create_graph=creates_graph, allow_unused=True)
    return {name: each for name, each in zip(needed, found, strict=True) if each is not None}


def _summand_gradient(op: Convolution, name: str, shape: Shape, dy: Tensor) -> Tensor:
    role = CHANNELS
    if op.after is not None and name != "bias":
        role = op.after.role(name.removeprefix(AFTER))
    if role == ELEMENTS:
        return dy
    aligned = roles.shape_of(role, tuple(dy.shape), [op.channel_axis % dy.ndim])
    # Autograd may adopt a view of dy as a leaf's gradient, and later add to it in place.
    total = dy.clone() if aligned == dy.shape else dy.sum_to_size(aligned)
    return total.reshape(shape)


def _laid_out(gradient: Tensor, form: _Form) -> Tensor:
    """Returns the gradient in its tensor's order of axes."""
    if gradient.stride() == form.strides or 0 in form.strides:
        return gradient
    order = layout.memory_order(*form)
    is_in_order = layout.memory_order(gradient.shape, gradient.stride()) == order
    return gradient if is_in_order else relayout(gradient, order)
