"""Bound calls as nodes of PyTorch's autograd graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normkit._core.call import picker
from normkit._core.slots import Arrays
from normkit._ops import formulas
from normkit.torch import _private
from normkit.torch._kernels import routes
from normkit.torch._kernels.guards import guard_for
from normkit.torch._kernels.planning import TorchCall
from normkit.torch._operators import arguments, primitives

listeners: list[Callable[[TorchCall, Arrays, Any], None]] = []
"""Told of each call that autograd has recorded, with its results."""

_is_grad_enabled, _may_profile = torch.is_grad_enabled, _private.may_profile


def runner(call: TorchCall, arrays: Arrays, inplace: bool) -> Callable[[Arrays], Any]:
    """Runs the call on tensors that need gradients where these do."""
    forward, results, title = call.forward, call.results, f"normkit::{call.op.name}"
    record, pick = _recorder(title), picker(call.problem.inputs)

    def plain(found: Arrays) -> Any:
        if _may_profile():
            with torch.profiler.record_function(title):
                return results(forward(found, found["x"] if inplace else None))
        return results(forward(found, found["x"] if inplace else None))

    def recorded(found: Arrays) -> Any:
        if not _is_grad_enabled():
            return plain(found)
        y = record(call, found, *pick(found))
        for listener in listeners:
            listener(call, found, y)
        return y

    def overwriting(found: Arrays) -> Any:
        arguments.check_overwriting(call.op, found)
        torch.autograd.graph.increment_version(plain(found))
        return found["x"]

    if inplace:
        return overwriting
    return recorded if any(tensor.requires_grad for tensor in arrays.values()) else plain


class _Kernel(torch.autograd.Function):
    # With `setup_context`, which torch.func would need, a call takes four times as long.
    @staticmethod
    def forward(ctx: Any, call: TorchCall, arrays: Arrays, *tensors: Tensor) -> Any:
        named = call.forward(arrays)
        ctx.call, ctx.statistics = call, named["statistics"]
        ctx.save_for_backward(*call.kept(named))
        if "total" in named:
            ctx.set_materialize_grads(False)
        return call.results(named)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None) -> Any:  # type: ignore[override]
        call: TorchCall = ctx.call
        if dy is None:
            sources = {"x": "dx", **call.problem.tape.shared}
            found = {name: dtotal for name, source in sources.items() if source == "dx"}
        else:
            named = dict(zip(call.problem.tape.kept, ctx.saved_tensors))  # noqa: B905 (faster)
            named["dy"] = dy
            if dtotal is not None:
                named["dtotal"] = dtotal
            found = _gradients(call, named, ctx.statistics, ctx.needs_input_grad[2])
        return None, None, *map(found.get, call.problem.inputs)


def _gradients(call: TorchCall, named: dict[str, Any], statistics: Tensor, needs_dx: bool) -> Any:
    if not (_is_grad_enabled() or routes.is_traced()):
        guard, has_one_gradient = call.backward_guard, "dtotal" not in named
        if guard and has_one_gradient and type(named["dy"]) is Tensor and guard(named):
            named["statistics"] = statistics
            return call.backward(named, needs_dx, True)
        if routes.are_plain(named.values()):
            if has_one_gradient and call.reads_in_place(named):
                call.backward_guard = guard_for(named)
            return call.backward(named | {"statistics": statistics}, needs_dx)
    named["statistics"] = statistics
    return formulas.gradients(primitives, call.op, named, call.problem.tape)


@functools.cache
def _recorder(title: str) -> Callable[..., Any]:
    """A class for each operator, since profiles and graphs show its name."""
    return _private.fast_apply(type(title, (_Kernel,), {}))
