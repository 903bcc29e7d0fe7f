"""The last pass. Each call becomes a function: an eager call, or a custom operator for Inductor."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from normkit import _ops
from normkit._core import expression, layout
from normkit._core.activations import OFFERED
from normkit._core.fusion import NORMALIZED, X
from normkit._core.layout import Order
from normkit._core.slots import CHANNELS, SAMPLE_CHANNELS
from normkit._ops import roles
from normkit.torch import _dispatch, _private
from normkit.torch._graph import calls, operations
from normkit.torch._graph.calls import Call, Reduction, Refused
from normkit.torch._graph.values import Axes, dtype_of, shape_of, strides_of, varying_axes
from normkit.torch._kernels import autograd, planning, routes
from normkit.torch._kernels.guards import Guard, guard_for
from normkit.torch._operators import arguments, policy, strides
from normkit.torch._operators.aliases import Results

_WEIGHTED = NORMALIZED * expression.operand("t0")
_AFFINE_FORMS = {
    NORMALIZED: {},
    _WEIGHTED: {"t0": "weight"},
    _WEIGHTED + expression.operand("t1"): {"t0": "weight", "t1": "bias"},
}


def emit(graph: Graph, for_inductor: bool = False, recomputes: bool = False) -> None:
    for node in filter(calls.is_call, graph.nodes):
        call = _by_keywords(calls.read(node))
        node.target = _Emitted(call, for_inductor).as_function()
        node.args = (*call.tensors.values(), *operations.settled(call.settings))
        if recomputes and for_inductor and not call.updated:
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": id(node)}


def _by_keywords(call: Call) -> Call:
    """A norm with a weight, a bias and an activation has the kernels that `normkit warm` builds."""
    if (plain := with_keywords(call)) is None:
        return call
    try:
        calls.check(plain)
    except Refused:  # Parameters of another shape or precision.
        return call
    return plain


def with_keywords(call: Call) -> Call | None:
    """The same norm without expressions, if they hold only a weight, a bias and an activation."""
    if call.fusion is None or call.fusion.before != X:
        return None
    if issubclass(call.operator, _ops.LayerNorm) and "groups" in call.attributes:
        return None
    after, slopes = call.fusion.after, []
    activation: object = None
    if after.primitive in OFFERED:
        activation = (after.primitive, *call.numbers) if call.numbers else after.primitive
        after, *slopes = after.arguments
    names = _AFFINE_FORMS.get(after)
    if names is None or len(slopes) != len(call.numbers):
        return None
    channels = varying_axes(calls.along(call.channel_axes, shape_of(call.x)), len(shape_of(call.x)))
    if any(axes != channels for axes in call.operand_axes.values()):
        return None
    return dataclasses.replace(
        call,
        tensors={names.get(name, name): node for name, node in call.tensors.items()},
        attributes={**call.attributes, "activation": activation},
        fusion=None,
        operand_axes={},
        numbers=(),
    )


class _Fitting(NamedTuple):
    """How an operand gets the shape of its role. Autograd then finishes its gradient's sum."""

    name: str
    axes: Axes
    role: str
    dtype: torch.dtype


def _fittings(call: Call) -> list[_Fitting]:
    found, x = [], shape_of(call.x)
    for name, axes in call.operand_axes.items():
        node, role, dtype = call.tensors[name], call.role(name), call.operand_dtype(name)
        shape = roles.shape_of(role, x, call.channel_axes)
        fits = axes == varying_axes(shape, len(x)) and dtype == dtype_of(node)
        if not fits or (role not in (CHANNELS, SAMPLE_CHANNELS) and shape_of(node) != shape):
            found.append(_Fitting(name, axes, role, dtype))
    return found


def _order_rule(call: Call) -> Callable[[Tensor], Order]:
    """A rule on the real input where one gives the call's order, since a fake's strides may err."""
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


class _MinusZero(float):
    """Equals only itself, so that a call that was cached for 0.0 does not answer for −0.0."""

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = float.__hash__


_MINUS_ZERO = _MinusZero(-0.0)


class _Bound(NamedTuple):
    """The kernels for the first tensors that a call got. Most calls never get others."""

    settings: str  # as text, in which 0.0 and −0.0 differ
    may_overwrite: bool
    guard: Guard
    run: autograd.Runner


class _Emitted:
    """Takes the call's tensors, and then the values of the nodes among its numbers."""

    def __init__(self, call: Call, for_inductor: bool) -> None:
        self._call, self._settings, self._for_inductor = call, call.settings, for_inductor
        self._names, self._fittings = list(call.tensors), _fittings(call)
        self._fixed, self._order_of = call.fixed_attributes(), _order_rule(call)
        self._dtype = call.dtype if call.reduction is None else call.compute_dtype
        self._bound: _Bound | None = None

    def as_function(self) -> Callable[..., Results]:
        """A graph calls functions, and shows their names."""
        names, count, fittings = self._names, len(self._names), self._fittings
        in_place, reduction = self._call.in_place, self._call.reduction

        def function(*given: Any) -> Results:
            tensors = dict(zip(names, given))  # noqa: B905 (the settings are left over)
            if fittings:
                self._fit(tensors)
            may_overwrite = in_place and not (torch.is_grad_enabled() or _private.is_transformed())
            bound = self._bound
            if (
                bound is not None
                and bound.settings == repr(given[count:])
                and bound.may_overwrite == may_overwrite
                and _may_run_bound(tensors)
                and bound.guard(tensors)
            ):
                found = bound.run(tensors)
            else:
                found = self._dispatch(tensors, given[count:], may_overwrite)
            if reduction is None:
                return found
            assert isinstance(found, Tensor)
            return _finish(found, reduction, tensors["x"].shape, self._call.dtype)

        function.__name__ = function.__qualname__ = f"normkit_{self._call.operator.name}"
        return function

    def _fit(self, tensors: dict[str, Tensor]) -> None:
        x = tensors["x"].shape
        for name, axes, role, dtype in self._fittings:
            aligned = tensors[name].to(dtype).reshape(calls.along(axes, x))
            tensors[name] = aligned.expand(roles.shape_of(role, x, self._call.channel_axes))

    def _attributes(self, tensors: dict[str, Tensor], settings: Sequence[Any]) -> dict[str, Any]:
        call, found = self._call, self._fixed | dict(self._call.attributes)
        numbers = call.numbers
        if settings:
            values = dict(zip(self._settings, settings, strict=True))
            found |= map_arg(dict(call.attributes), values.__getitem__)
            numbers = map_arg(numbers, values.__getitem__)
        if issubclass(call.operator, _ops.LayerNorm):
            found["normalized_shape"] = tuple([tensors["x"].shape[a] for a in call.channel_axes])
        if call.fusion is not None:
            frozen = [name for name in call.operand_axes if not tensors[name].requires_grad]
            numbers = tuple([_MINUS_ZERO if repr(each) == "-0.0" else each for each in numbers])
            found |= {"number_values": numbers, "frozen_tensors": tuple(frozen)}
        return found

    def _dispatch(
        self, tensors: dict[str, Tensor], settings: Sequence[Any], may_overwrite: bool
    ) -> Results:
        record, dtype, x = self._call.record, self._dtype, tensors["x"]
        attributes, order = self._attributes(tensors, settings), self._order_of(x)
        if self._for_inductor:
            op = arguments.check(record, tensors, attributes)
            return _dispatch.fall_back(routes.COMPILED, op, tensors, dtype, False, order)
        overwrites = may_overwrite and layout.dense_strides(x.shape, order) == x.stride()
        is_first = self._bound is None and _may_run_bound(tensors)
        if not is_first or routes.choose(x, tensors.values()) is not routes.KERNEL:
            return _dispatch.apply(record, tensors, attributes, dtype, overwrites, order)
        kernels = planning.call_for(record, tensors, attributes, dtype, order)
        arguments.check_result(kernels.op, tensors, dtype, overwrites)
        run = autograd.runner(kernels, tensors, overwrites)
        self._bound = _Bound(repr(settings), may_overwrite, guard_for(tensors), run)
        return run(tensors)


def _may_run_bound(tensors: dict[str, Tensor]) -> bool:
    return routes.guards_suffice(tensors["x"], tensors.values()) and not _dispatch.observers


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
