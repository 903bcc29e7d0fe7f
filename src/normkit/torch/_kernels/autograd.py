"""Runs a bound call in the way that autograd needs: as a node of its graph, or without one."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit._ops import formulas
from normkit.torch import _private
from normkit.torch._kernels import routes
from normkit.torch._kernels.guards import form_of, guard_for
from normkit.torch._kernels.planning import BackwardGuard, TorchCall
from normkit.torch._kernels.recompute.region import innermost_region
from normkit.torch._operators import primitives
from normkit.torch._operators.aliases import Results, Tensors

Runner = Callable[[Sequence[Tensor]], Results]
"""A runner takes a call's tensors in the order of its slots, and returns the public result."""

_is_grad_enabled = torch.is_grad_enabled


def runner(call: TorchCall, tensors: Sequence[Tensor], inplace: bool) -> Runner:
    """Returns the runner for the current modes, and tensors that need gradients as these do."""
    title = f"normkit::{call.op.name}"
    record = _recorder(title)

    def with_node(tensors: Sequence[Tensor]) -> Results:
        if region := innermost_region():
            return region.record(call, call.by_name(tensors), lambda own: record(own, *tensors))
        return record(call, *tensors)

    def overwrite(tensors: Sequence[Tensor]) -> Results:
        call.infer_in_place(tensors)
        torch.autograd.graph.increment_version(tensors[0])
        return tensors[0]

    def profiled(tensors: Sequence[Tensor]) -> Results:
        with torch.profiler.record_function(title):
            return without_node(tensors)

    if _is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return with_node
    without_node: Runner = overwrite if inplace else call.infer
    return profiled if _private.may_profile() else without_node


class _Kernel(torch.autograd.Function):
    # With `setup_context`, which torch.func would need, a call takes four times as long.
    @staticmethod
    def forward(ctx: Any, call: TorchCall, *tensors: Tensor) -> Results:
        named = call.forward(call.by_name(tensors))
        ctx.call, ctx.statistics = call, named["statistics"]
        ctx.save_for_backward(*call.kept(named))
        ctx.set_materialize_grads(False)  # Without a dy, eager mode leaves each `grad` as None.
        if "total" in named and not any(named[n].requires_grad for n in call.terms_of_total):
            ctx.mark_non_differentiable(named["total"])
        return call.results(named)

    @staticmethod
    @_private.untraced
    def backward(  # type: ignore[override]
        ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        call: TorchCall = ctx.call
        if dy is None:
            return None, *map(_gradients_of_total(ctx, dtotal).get, call.problem.inputs)
        named = dict(zip(call.problem.backward_plan.kept, ctx.saved_tensors))  # noqa: B905 (faster)
        named["dy"] = dy
        if dtotal is not None:
            named["dtotal"] = dtotal
        # Kernels cannot serve a backward pass that is itself differentiated or traced.
        if not (_is_grad_enabled() or routes.is_traced()):
            are_readable = _are_readable(call, named)
            if are_readable or routes.are_plain(named.values()):
                named["statistics"] = ctx.statistics
                call.launch_backward(named, ctx.needs_input_grad[1], are_readable)
                return None, *map(named.get, call.gradient_names)
        named["statistics"] = ctx.statistics
        found = formulas.gradients(primitives, call.op, named, call.problem.backward_plan)
        return None, *map(found.get, call.problem.inputs)


def _are_readable(call: TorchCall, named: Tensors) -> bool:
    """Returns whether kernels can read the tensors as they lie. A guard remembers such tensors."""
    form, guard = form_of(named), call.backward_guard
    if guard and guard.form == form and guard.matches(*named.values()):
        return True
    if form is None or not call.reads_in_place(named):
        return False
    call.backward_guard = BackwardGuard(form, guard_for(list(named.values())))
    return True


def _gradients_of_total(ctx: Any, dtotal: Tensor | None) -> Mapping[str, Tensor | None]:
    """At most the second result has been used, so what comes after the norm gets no gradient."""
    call: TorchCall = ctx.call
    plan = call.problem.backward_plan
    if dtotal is None or plan.h_is_a_plain_sum:
        return plan.by_input({"dx": dtotal})
    named = dict(zip(plan.kept, ctx.saved_tensors, strict=True))
    found = formulas.gradients(primitives, call.op, named | {"dtotal": dtotal}, plan)
    return {name: found.get(name) for name in call.terms_of_total}


@functools.cache
def _recorder(title: str) -> Callable[..., Results]:
    """Makes a class for each operator, since profiles and graphs show its name."""
    return _private.fast_apply(type(title, (_Kernel,), {}))
