"""Many weight norms of parameters as one node of autograd's graph, with one launch each way."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normkit import _ops
from normkit._core.gathered_call import GatheredCall, arrays_of
from normkit._core.interfaces import Columns
from normkit._ops.operator import Attributes
from normkit.torch import _private
from normkit.torch._kernels import autograd, planning, routes
from normkit.torch._kernels.guards import guard_for
from normkit.torch._kernels.planning import TorchCall
from normkit.torch._kernels.recompute.region import innermost_region

_TITLE = "normkit::weight_norms"


class WeightNorms:
    """Takes each weight's direction and then its gain, and binds the first that it can read.

    `attributes` are those of each norm. `distinct` has one place for each parameter, since a layer
    that runs twice gives its parameters twice.
    """

    gathered: GatheredCall[Tensor]
    calls: list[TorchCall]

    def __init__(self, attributes: Sequence[Attributes], distinct: Sequence[int]) -> None:
        self._attributes, self._distinct = attributes, distinct
        self._guard: Callable[[Any], bool] | None = None
        self._upstream_guard: Callable[[Any], bool] | None = None
        self._is_trained = self._has_tried = False

    def can_take(self, parameters: Sequence[Tensor]) -> bool:
        # `recompute()` rebuilds each weight by itself. A hook would be called for an unused one.
        if innermost_region() or _private.may_have_gradient_hooks(parameters):
            return False
        if not routes.guards_suffice(parameters[0], parameters):
            return False
        if not self._has_tried and routes.choose(parameters[0], parameters) is routes.KERNEL:
            self._bind(parameters)
        return self.can_read(parameters)

    def can_read(self, parameters: Sequence[Tensor]) -> bool:
        return self._guard is not None and self._guard(parameters)

    def conformed(self, upstream: Sequence[Any]) -> Sequence[Tensor] | None:
        """The gradients as kernels read them, or None if one is missing or no plain tensor."""
        if set(map(type, upstream)) != {Tensor}:
            return None
        if self._upstream_guard is not None and self._upstream_guard(upstream):
            return upstream
        if not routes.are_plain(upstream):
            return None
        pairs = zip(self.calls, upstream, strict=True)
        found = [call.conformer.conform(dy, call.problem.results["y"]) for call, dy in pairs]
        if self._upstream_guard is None:
            by_place: Any = dict(enumerate(found))
            self._upstream_guard = guard_for(by_place)
        return found

    def _bind(self, parameters: Sequence[Tensor]) -> None:
        inputs, dtype = _by_name(parameters), parameters[0].dtype
        calls = [
            planning.call_for(_ops.WeightNorm, arrays_of(inputs, index), attributes, dtype, None)
            for index, attributes in enumerate(self._attributes)
        ]
        if all(call.is_direct for call in calls):
            self.calls, self.gathered = calls, planning.gather(calls, parameters[0].device)
            self._is_trained = any(parameter.requires_grad for parameter in parameters)
            by_place: Any = {place: parameters[place] for place in self._distinct}
            self._guard = guard_for(by_place)
        self._has_tried = True

    def __call__(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._is_trained and torch.is_grad_enabled():
            return _record(self, *parameters)  # type: ignore[return-value]
        if _private.may_profile():
            with torch.profiler.record_function(_TITLE):
                return self.gathered.forward(_by_name(parameters))["y"]
        return self.gathered.forward(_by_name(parameters))["y"]


def _by_name(parameters: Sequence[Tensor]) -> Columns[Tensor]:
    return {"x": parameters[::2], "gain": parameters[1::2]}


class _Kernel(torch.autograd.Function):
    """It holds the parameters itself, and checks only those of the weights that got a gradient.

    A model may have several losses, each on its own layers. With `save_for_backward`, the first
    backward pass would free what the second needs, and a step between the two would be an error.
    """

    @staticmethod
    def forward(ctx: Any, norms: WeightNorms, *parameters: Tensor) -> tuple[Tensor, ...]:
        columns = norms.gathered.forward(_by_name(parameters))
        ctx.set_materialize_grads(False)
        ctx.norms, ctx.parameters, ctx.statistics = norms, parameters, columns["statistics"]
        ctx.versions = _private.versions(parameters)
        return tuple(columns["y"])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        norms: WeightNorms = ctx.norms
        _check_versions(ctx.parameters, ctx.versions, upstream)
        inputs = _by_name(ctx.parameters)
        found: list[Tensor | None] = [None] * len(ctx.parameters)
        # Not where the backward pass is itself differentiated or traced.
        takes_kernels = not (torch.is_grad_enabled() or routes.is_traced())
        readable = norms.conformed(upstream) if takes_kernels else None
        if readable is not None and norms.can_read(ctx.parameters):
            columns = norms.gathered.backward(
                {**inputs, "statistics": ctx.statistics, "dy": readable}
            )
            found[::2], found[1::2] = columns["dx"], columns["dgain"]
            return None, *found
        for index, (call, dy) in enumerate(zip(norms.calls, upstream, strict=True)):
            if dy is not None:
                named = arrays_of(inputs, index) | {"dy": dy}
                own = autograd.gradients_of(call, named, ctx.statistics[index], needs_dx=True)
                found[2 * index : 2 * index + 2] = own["x"], own["gain"]
        return None, *found


def _check_versions(
    parameters: Sequence[Tensor], saved: Sequence[int], upstream: Sequence[Tensor | None]
) -> None:
    versions = _private.versions(parameters)
    if versions == saved:
        return
    for place, parameter in enumerate(parameters):
        if versions[place] != saved[place] and upstream[place // 2] is not None:
            raise RuntimeError(
                f"weight_norm: a parameter of shape {tuple(parameter.shape)} that the backward "
                f"pass needs has been modified by an inplace operation: it is at version "
                f"{versions[place]}, expected version {saved[place]}"
            )


_record = _private.fast_apply(type(_TITLE, (_Kernel,), {}))
