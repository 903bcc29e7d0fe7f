"""The last pass turns each call into a function: an eager call, or an operator for Inductor."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph
from torch.utils.checkpoint import CheckpointPolicy

from normkit._core import layout
from normkit._core.dispatch import BoundCall, dispatcher
from normkit._core.layout import Order
from normkit._core.slots import CHANNELS, SAMPLE_CHANNELS
from normkit._ops import roles
from normkit._ops.operator import Attributes, Operator
from normkit.torch import _dispatch, _private
from normkit.torch._graph import calls, operations
from normkit.torch._graph.calls import Call, Reduction
from normkit.torch._graph.values import Axes, dtype_of, shape_of, strides_of, varying_axes
from normkit.torch._kernels import routes
from normkit.torch._operators import arguments, policy, strides
from normkit.torch._operators.aliases import Results, Tensors

CACHED_FORMS = 64
"""A node keeps its bound calls for this many sizes and modes. Most nodes see one or two."""


def emit(graph: Graph, for_inductor: bool = False, recomputes: bool = False) -> None:
    for node in filter(calls.is_call, graph.nodes):
        call = calls.read(node)
        node.target = function_for(call, routes.COMPILED if for_inductor else None)
        node.args = (*call.tensors.values(), *operations.settled(call.settings))
        if recomputes and for_inductor and not call.updated:
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": id(node)}


def function_for(call: Call, route: str | None = None) -> Callable[..., Results]:
    """Returns a function that takes the call's tensors, and then the values of its `settings`.

    With a `route`, the call always takes that, and never a kernel directly.
    """
    return _Emitted(call, route).as_function()


class Fitting(NamedTuple):
    """An operand that must be expanded or cast to its role. Autograd finishes its gradient."""

    name: str
    axes: Axes
    role: str
    dtype: torch.dtype


def fittings_for(call: Call, prefix: str = "") -> list[Fitting]:
    found, x = [], shape_of(call.x)
    for name, axes in call.operand_axes.items():
        node, role, dtype = call.tensors[name], call.role(name), call.operand_dtype(name)
        shape = roles.shape_of(role, x, call.channel_axes)
        fits = axes == varying_axes(shape, len(x)) and dtype == dtype_of(node)
        if not fits or (role not in (CHANNELS, SAMPLE_CHANNELS) and shape_of(node) != shape):
            found.append(Fitting(prefix + name, axes, role, dtype))
    return found


def fit(
    tensors: dict[str, Tensor], fittings: list[Fitting], x: Sequence[int], channel_axes: Axes
) -> None:
    for name, axes, role, dtype in fittings:
        aligned = tensors[name].to(dtype).reshape(calls.along(axes, x))
        tensors[name] = aligned.expand(roles.shape_of(role, tuple(x), channel_axes))


def _order_rule(call: Call) -> Callable[[Tensor], Order]:
    """Prefers a rule on the real input to the call's own order, since a fake's strides may err."""
    shape, own = shape_of(call.x), strides_of(call.x)
    op = calls.check(call).op
    rules: list[strides.Rule] = [] if call.has_fixed_order else [strides.as_input]
    if call.is_native and not call.has_fixed_order:
        rules.insert(0, policy.POLICIES[call.operator.name].order)
    wanted, order = layout.dense_strides(shape, call.order), call.order
    for rule in rules:
        if layout.dense_strides(shape, rule(op, shape, own)) == wanted:
            return lambda x: rule(op, x.shape, x.stride())
    return lambda x: order


class _Emitted:
    def __init__(self, call: Call, route: str | None) -> None:
        self._call, self._settings, self._route = call, call.settings, route
        self._names, self._fittings = list(call.tensors), fittings_for(call)
        self._fixed, self._order_of = call.fixed_attributes(), _order_rule(call)
        self._dtype = call.dtype if call.reduction is None else call.compute_dtype

    def as_function(self) -> Callable[..., Results]:
        """Returns the call as a named function, since a graph calls functions and shows names."""
        names, count, fittings = self._names, len(self._names), self._fittings
        record, reduction = self._call.operator, self._call.reduction
        dispatch = dispatcher(_dispatch.describe, self._bind, CACHED_FORMS)

        def function(*given: Any) -> Results:
            tensors = dict(zip(names, given))  # noqa: B905 (the settings are left over)
            if fittings:
                fit(tensors, fittings, tensors["x"].shape, self._call.channel_axes)
            settings = given[count:]
            found = dispatch(record, tensors, {}, settings, repr(settings))
            if reduction is None:
                return found
            return _finish(found, reduction, tensors["x"].shape, self._call.dtype)

        function.__name__ = function.__qualname__ = f"normkit_{record.name}"
        return function

    def _bind(
        self,
        record: type[Operator],
        tensors: Tensors,
        _: Attributes,
        settings: Sequence[Any],
        settings_as_text: str,  # It keeps 0.0 and −0.0 apart in the cache.
    ) -> BoundCall | Results:
        x, values = tensors["x"], dict(zip(self._settings, settings, strict=True))
        trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
        attributes = self._fixed | self._call.attributes_for(x.shape, trained, values.__getitem__)
        order = self._order_of(x)
        if self._route is not None:
            op = arguments.check(record, tensors, attributes)
            return _dispatch.fall_back(self._route, op, tensors, self._dtype, False, order)
        may_overwrite = not (torch.is_grad_enabled() or _private.is_transformed())
        overwrites = self._call.in_place and may_overwrite
        overwrites = overwrites and layout.dense_strides(x.shape, order) == x.stride()
        return _dispatch.bind(record, tensors, attributes, self._dtype, overwrites, order)


def _finish(sums: Tensor, reduction: Reduction, x: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The kernel's sums may still vary along some of the reduced axes."""
    total = sums.sum(reduction.axes, reduction.keepdim)
    if reduction.name == "mean":
        total = total / math.prod([x[axis] for axis in reduction.axes])
    elif reduction.name == "norm" and total.requires_grad:
        is_zero = total == 0  # There a norm's gradient is zero, and a root's is infinite.
        total = total.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
    elif reduction.name == "norm":
        total = total.sqrt()
    return total.to(dtype)
