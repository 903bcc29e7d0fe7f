"""Bound calls as nodes of PyTorch's autograd graph."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from normkit._core.picking import picker
from normkit._ops import formulas
from normkit.torch import _private
from normkit.torch._kernels import routes
from normkit.torch._kernels.guards import guard_for
from normkit.torch._kernels.planning import TorchCall
from normkit.torch._kernels.recompute.region import innermost_region
from normkit.torch._operators import arguments, primitives
from normkit.torch._operators.aliases import Results, Tensors

Runner = Callable[[Tensors], Results]
"""Takes a call's tensors, and returns what the public function does."""

_is_grad_enabled, _may_profile = torch.is_grad_enabled, _private.may_profile


def runner(call: TorchCall, arrays: Tensors, inplace: bool) -> Runner:
    """Runs the call on tensors that need gradients where these do."""
    forward, results, title = call.forward, call.results, f"normkit::{call.op.name}"
    record, pick = _recorder(title), picker(call.problem.inputs)

    def plain(tensors: Tensors) -> Results:
        if _may_profile():
            with torch.profiler.record_function(title):
                return results(forward(tensors, tensors["x"] if inplace else None))
        return results(forward(tensors, tensors["x"] if inplace else None))

    def recorded(tensors: Tensors) -> Results:
        if not _is_grad_enabled():
            return plain(tensors)
        if region := innermost_region():
            return region.record(call, tensors, lambda own: record(own, tensors, *pick(tensors)))
        return record(call, tensors, *pick(tensors))

    def overwriting(tensors: Tensors) -> Results:
        arguments.check_overwriting(call.op, tensors)
        torch.autograd.graph.increment_version(plain(tensors))
        return tensors["x"]

    if inplace:
        return overwriting
    return recorded if any(tensor.requires_grad for tensor in arrays.values()) else plain


class _Kernel(torch.autograd.Function):
    # With `setup_context`, which torch.func would need, a call takes four times as long.
    @staticmethod
    def forward(ctx: Any, call: TorchCall, arrays: Tensors, *tensors: Tensor) -> Results:
        named = call.forward(arrays)
        ctx.call, ctx.statistics = call, named["statistics"]
        ctx.save_for_backward(*call.kept(named))
        if "total" in named:
            ctx.set_materialize_grads(False)
            if not any(arrays[name].requires_grad for name in call.terms_of_total):
                ctx.mark_non_differentiable(named["total"])
        return call.results(named)

    @staticmethod
    def backward(  # type: ignore[override]
        ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        call: TorchCall = ctx.call
        found: Mapping[str, Tensor | None]
        if dy is None:
            found = _gradients_of_total(ctx, dtotal)
        else:
            named = dict(zip(call.problem.backward_plan.kept, ctx.saved_tensors))  # noqa: B905 (faster)
            named["dy"] = dy
            if dtotal is not None:
                named["dtotal"] = dtotal
            found = gradients_of(call, named, ctx.statistics, ctx.needs_input_grad[2])
        return None, None, *map(found.get, call.problem.inputs)


def _gradients_of_total(ctx: Any, dtotal: Tensor | None) -> Mapping[str, Tensor | None]:
    """Only the second result has been used, so what comes after the norm gets no gradient."""
    call: TorchCall = ctx.call
    plan = call.problem.backward_plan
    if dtotal is None or plan.h_is_a_plain_sum:
        return plan.by_input({"dx": dtotal})
    named = dict(zip(plan.kept, ctx.saved_tensors, strict=True))
    found = formulas.gradients(primitives, call.op, named | {"dtotal": dtotal}, plan)
    return {name: found.get(name) for name in call.terms_of_total}


def gradients_of(
    call: TorchCall, named: dict[str, Tensor], statistics: Tensor, needs_dx: bool
) -> Tensors:
    """By the kernels, unless the backward pass is itself differentiated or traced."""
    if not (_is_grad_enabled() or routes.is_traced()):
        guard, has_one_gradient = call.backward_guard, "dtotal" not in named
        if guard and has_one_gradient and type(named["dy"]) is Tensor and guard(named):
            named["statistics"] = statistics
            return call.backward(named, needs_dx, are_readable=True)
        if routes.are_plain(named.values()):
            if has_one_gradient and call.reads_in_place(named):
                call.backward_guard = guard_for(named)
            return call.backward(named | {"statistics": statistics}, needs_dx)
    named["statistics"] = statistics
    return formulas.gradients(primitives, call.op, named, call.problem.backward_plan)


@functools.cache
def _recorder(title: str) -> Callable[..., Results]:
    """A class for each operator, since profiles and graphs show its name."""
    return _private.fast_apply(type(title, (_Kernel,), {}))
