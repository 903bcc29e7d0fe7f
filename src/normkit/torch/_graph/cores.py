"""Finds the node at which a norm is complete: a function, or arithmetic written by hand."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from normkit import _ops
from normkit._ops.rows import OverChannels
from normkit._ops.weight_norm import axis_for_dim
from normkit.torch import _private
from normkit.torch._graph import own_calls
from normkit.torch._graph.spelling import (
    either_way,
    hint,
    is_number,
    operand,
    operands,
    read,
    sizes,
    tensor,
    unwidened,
)
from normkit.torch._operators.policy import POLICIES
from normkit.torch.functional import _RENORM_EPS


@dataclass(frozen=True)
class Match:
    """A call that can stand for `nodes`. Arrays and attributes may be nodes."""

    record: Any
    arrays: dict[str, Any]
    attributes: dict[str, Any]
    last: Node
    nodes: tuple[Node, ...]
    axes: tuple[int, ...] = (1,)  # along which parameters lie
    factors: tuple[Any, ...] = ()  # further ones of the weight
    loose: tuple[Node, ...] = ()  # read through, and removed only if nothing else reads them
    is_stock: bool = False  # whether PyTorch's rule gives the result's strides
    extra: dict[str, Any] = field(default_factory=dict)

    def then(self, *nodes: Node, **changes: Any) -> "Match":
        """With these nodes after it."""
        return replace(self, last=nodes[-1], nodes=(*self.nodes, *nodes), **changes)


_AFFINE, _RUNNING = {"weight": None, "bias": None}, ("running_mean", "running_var")


def _moments(record: Any, training: str) -> Any:
    def attributes(a: dict[str, Any]) -> dict[str, Any]:
        fixed = {"channel_axis": 1, "activation": None, "unbiased": True}
        return {"training": a[training], "momentum": a["momentum"], "eps": a["eps"], **fixed}

    return record, attributes


def _group(a: dict[str, Any]) -> dict[str, Any]:
    return {"groups": a["num_groups"], "eps": a["eps"], "channel_axis": 1, "activation": None}


def _rows(a: dict[str, Any], axis: int | None = None) -> dict[str, Any]:
    shape = a["normalized_shape"]
    shape = tuple(shape) if isinstance(shape, tuple | list) else shape
    return dict(
        normalized_shape=shape,
        eps=a["eps"],
        channel_axis=axis,
        activation=None,
        gate_first=False,
        rounds_after=(),
    )


def _normalize(a: dict[str, Any]) -> dict[str, Any]:
    axes = tuple(a["dim"]) if isinstance(a["dim"], tuple | list) else a["dim"]
    return {"p": a["p"], "axis": axes, "eps": a["eps"], "activation": None}


def _window(a: dict[str, Any]) -> dict[str, Any]:
    return {n: a[n] for n in ("size", "alpha", "beta", "k")} | {
        "channel_axis": 1,
        "convention": "torch",
    }


_CUDNN = {"cudnn_enabled": True}
_GROUP = ("input", "num_groups"), _AFFINE | {"eps": 1e-5} | _CUDNN, _ops.GroupNorm, _group
_LAYER = ("input", "normalized_shape"), _AFFINE | {"eps": 1e-5} | _CUDNN, _ops.LayerNorm, _rows
_RMS = ("input", "normalized_shape"), {"weight": None, "eps": None}, _ops.RMSNorm, _rows
_RENORM: Any = (
    ("input", "p", "dim", "maxnorm"),
    {},
    _ops.Renorm,
    lambda a: dict(p=a["p"], axis=a["dim"], max_norm=a["maxnorm"], eps=_RENORM_EPS),
)
_NATIVE = "input", "weight", "bias", *_RUNNING

# Each function's required and optional parameters, its record, and the record's attributes.
FUNCTIONS: dict[Any, Any] = {
    **dict.fromkeys((F.group_norm, torch.group_norm), _GROUP),
    **dict.fromkeys((F.layer_norm, torch.layer_norm), _LAYER),
    **dict.fromkeys((F.rms_norm, torch.rms_norm), _RMS),
    **dict.fromkeys((torch.renorm, "renorm"), _RENORM),
    F.batch_norm: (
        ("input", *_RUNNING),
        _AFFINE | dict(training=False, momentum=0.1, eps=1e-5),
        *_moments(_ops.BatchNorm, "training"),
    ),
    F.instance_norm: (
        ("input",),
        dict.fromkeys(_RUNNING) | _AFFINE | dict(use_input_stats=True, momentum=0.1, eps=1e-5),
        *_moments(_ops.InstanceNorm, "use_input_stats"),
    ),
    torch.batch_norm: (
        (*_NATIVE, "training", "momentum", "eps"),
        _CUDNN,
        *_moments(_ops.BatchNorm, "training"),
    ),
    torch.instance_norm: (
        (*_NATIVE, "use_input_stats", "momentum", "eps"),
        _CUDNN,
        *_moments(_ops.InstanceNorm, "use_input_stats"),
    ),
    F.normalize: (("input",), dict(p=2.0, dim=1, eps=1e-12), _ops.Normalize, _normalize),
    F.local_response_norm: (
        ("input", "size"),
        dict(alpha=1e-4, beta=0.75, k=1.0),
        _ops.LocalResponseNorm,
        _window,
    ),
    _private.fused_weight_norm: (
        ("input", "gain"),
        {"dim": 0},
        _ops.WeightNorm,
        lambda a: {"axis": axis_for_dim(a["dim"])},
    ),
}


def find(node: Node) -> Match | None:
    if node.op not in ("call_function", "call_method") or tensor(node) is None:
        return None
    if node.target in FUNCTIONS:
        return _function(node)
    if node.target is own_calls.plain_call:
        return _own(node, *node.args)
    return _ByHand().standardized(node) or _frozen(node)


def _function(node: Node) -> Match | None:
    required, optional, record, attributes = FUNCTIONS[node.target]
    if (given := read(node).bind(*required, **optional)) is None or tensor(given["input"]) is None:
        return None
    arrays = {"x": given["input"]} | {n: given[n] for n in record.slots if given.get(n) is not None}
    rank, axes = tensor(node).ndim, (1,)
    if "normalized_shape" in given:
        shape = hint(given["normalized_shape"])
        axes = tuple(range(rank - (len(shape) if isinstance(shape, tuple) else 1), rank))  # type: ignore[assignment]
    elif record is _ops.Normalize:
        axes = _axes(given["dim"], rank) or ()  # type: ignore[assignment]
    return Match(record, arrays, attributes(given), node, (node,), axes, is_stock=True)


def _own(node: Node, name: Any, arrays: Any, attributes: Any) -> Match:
    record = POLICIES[name].record
    op, named = record(*hint(attributes)), dict(zip(record.__match_args__, attributes, strict=True))
    axes = tuple(op.axes(tensor(node).ndim)) if isinstance(op, OverChannels) else (1,)
    return Match(record, dict(arrays), named, node, (node,), axes, is_stock=True)


def _axes(dim: Any, rank: int) -> tuple[int, ...] | None:
    given = dim if isinstance(dim, tuple | list) else [dim]
    is_known = rank and given and all(type(axis) is int for axis in given)
    return tuple(sorted(axis % rank for axis in given)) if is_known else None


def _same(first: Any, second: Any) -> bool:
    """Whether two nodes compute the same values, perhaps each on its own."""
    first, second = unwidened(first), unwidened(second)
    if not isinstance(first, Node) or not isinstance(second, Node) or first is second:
        return first is second or (not isinstance(first, Node) and first == second)
    one, other = read(first), read(second)
    is_alike = one.name in ("sub", "mean") and (one.name, one.kwargs) == (other.name, other.kwargs)
    return is_alike and len(one.args) == len(other.args) and all(map(_same, one.args, other.args))


def _between(last: Node, inputs: list[Any]) -> tuple[Node, ...]:
    """The tensors that lead from the inputs to `last`."""
    found: dict[Node, None] = {}
    waiting = [last]
    while waiting:
        node = waiting.pop()
        if node not in found and node not in inputs and tensor(node) is not None:
            found[node] = None
            is_cast = read(node).name in ("to", "expand_as")  # Its other argument is only a model.
            waiting += node.all_input_nodes[: 1 if is_cast else None]
    return tuple(found)


class _ByHand:
    """Each method returns what a node is made of, or None if it is something else."""

    def standardized(self, node: Node) -> Match | None:
        quotient = operands(node, "div")
        options = [(d, self._inverse_root(i)) for d, i in either_way(node, "mul")]
        options += [(quotient[0], self._root(quotient[1]))] if quotient else []
        for deviation, spread in options:
            if (
                spread
                and tensor(deviation) is not None
                and (match := self._match(node, deviation, *spread))
            ):
                return match
        return None

    def _match(
        self,
        node: Node,
        deviation: Node,
        squared: Any,
        axes: Any,
        kind: str,
        eps: Any,
        is_clamped: bool,
    ) -> Match | None:
        centered = self._centered(deviation, axes)
        x = unwidened(deviation if centered is None else centered)
        if not (
            centered is not None and _same(squared, x)
            if kind == "var"
            else _same(squared, deviation)
        ):
            return None
        fake = tensor(x)
        shape, factors = tuple(sizes(fake)[axis] for axis in axes), ()
        if not all(isinstance(size, int) for size in shape) or sizes(fake) != sizes(tensor(node)):
            return None
        every = _between(node, [x])
        loose = tuple(each for each in every if unwidened(each) is x)
        nodes = tuple(each for each in every if each not in loose)
        if kind == "sum" and centered is None and (is_clamped or eps == 0):
            attributes = _normalize({"p": 2.0, "dim": axes, "eps": eps})
            return Match(_ops.Normalize, {"x": x}, attributes, node, nodes, axes, loose=loose)
        if is_clamped or (kind == "sum" and isinstance(eps, Node)):
            return None
        if kind == "sum":
            eps, factors = eps / math.prod(shape), (math.prod(shape) ** -0.5,)  # type: ignore[assignment]
        is_trailing = axes == tuple(range(fake.ndim - len(axes), fake.ndim))
        if not is_trailing and len(axes) > 1:
            return None
        attributes = _rows(
            {"normalized_shape": shape, "eps": eps}, None if is_trailing else axes[0]
        )
        record = _ops.RMSNorm if centered is None else _ops.LayerNorm
        return Match(record, {"x": x}, attributes, node, nodes, axes, factors, loose)

    def _centered(self, node: Any, axes: Any) -> Any:
        pair = operands(unwidened(node), "sub")
        mean = pair and self._reduced(pair[1], "mean")
        return pair[0] if pair and mean and mean[1] == axes and _same(mean[0], pair[0]) else None

    def _inverse_root(self, node: Any) -> Any:
        node = unwidened(node)
        if (variance := operand(node, "rsqrt") or self._power(node, -0.5)) is not None:
            return self._variance(variance)
        quotient = operands(node, "div")
        root = quotient[1] if quotient and is_number(quotient[0]) and quotient[0] == 1 else None
        return self._root(root or operand(node, "reciprocal") or self._power(node, -1))

    def _root(self, node: Any) -> Any:
        """(what is squared, the axes, "mean" or "sum" or "var", eps, whether that is a floor)."""
        node, call = unwidened(node), read(unwidened(node))
        if call.name == "expand_as":
            return self._root(call.args[0])
        if (floor := self._floor(node)) and (inner := self._root(floor[0])):
            return (*inner[:3], floor[1], True) if inner[3] == 0 else None
        if (variance := operand(node, "sqrt") or self._power(node, 0.5)) is not None:
            return self._variance(variance)
        given = call.name == "norm" and call.bind("input", p=2, dim=None, keepdim=False)
        if not given or given["p"] not in (2, "fro", None) or given["keepdim"] is not True:
            return None
        axes = _axes(given["dim"], tensor(node).ndim)
        is_vector = axes and (len(axes) == 1 or "linalg_norm" not in str(node.target))
        return (given["input"], axes, "sum", 0.0, False) if is_vector else None

    def _variance(self, node: Any) -> Any:
        node = unwidened(node)
        for moment, eps in either_way(node, "add"):
            if is_number(eps) and (found := self._moment(moment)):
                return *found, eps, False
        if (floor := self._floor(node)) and (found := self._moment(floor[0])):
            return (
                (*found, math.sqrt(floor[1]), True)
                if type(floor[1]) is float and floor[1] >= 0
                else None
            )
        return (found := self._moment(node)) and (*found, 0.0, False)

    def _moment(self, node: Any) -> Any:
        node = unwidened(node)
        call = read(node)
        if call.name == "var":
            given = call.bind("input", "dim", unbiased=True, keepdim=False, correction=None)
            if (
                not given
                or given["keepdim"] is not True
                or (given["unbiased"] and given["correction"] != 0)
            ):
                return None
            axes = _axes(given["dim"], tensor(node).ndim)
            return axes and (given["input"], axes, "var")
        quotient = operands(node, "div")
        if quotient and type(quotient[1]) is int and (found := self._moment(quotient[0])):
            count = math.prod(sizes(tensor(found[0]))[axis] for axis in found[1])
            return (*found[:2], "mean") if found[2] == "sum" and count == quotient[1] else None
        for kind in "mean", "sum":
            if (found := self._reduced(node, kind)) and (
                squared := self._squared(found[0])
            ) is not None:
                return squared, found[1], kind
        return None

    def _reduced(self, node: Any, kind: str) -> Any:
        call = read(node := unwidened(node))
        given = call.name == kind and call.bind("input", "dim", keepdim=False)
        if not given or given["keepdim"] is not True or tensor(given["input"]) is None:
            return None
        axes = _axes(given["dim"], tensor(given["input"]).ndim)
        return axes and (given["input"], axes)

    def _squared(self, node: Any) -> Any:
        node = unwidened(node)
        pair = operands(node, "mul")
        return pair[0] if pair and _same(*pair) else operand(node, "square") or self._power(node, 2)

    def _power(self, node: Any, exponent: float) -> Any:
        pair = operands(node, "pow")
        return pair[0] if pair and type(pair[1]) in (int, float) and pair[1] == exponent else None

    def _floor(self, node: Any) -> Any:
        given = read(node).name == "clamp" and read(node).bind("input", "min", max=None)
        is_floor = given and given["max"] is None and is_number(given["min"])
        return (given["input"], given["min"]) if given and is_floor else None


def lies_along(node: Any, x: Any, axes: tuple[int, ...]) -> bool:
    """Whether it has x's sizes on these axes, and broadcasts over the others."""
    own = tensor(node)
    if own is None or own.ndim > x.ndim or own.device != x.device:
        return False
    padded = (1,) * (x.ndim - own.ndim) + sizes(own)
    return padded == tuple(size if axis in axes else 1 for axis, size in enumerate(sizes(x)))


def _has_root(node: Any, depth: int = 4) -> bool:
    if read(node).name in ("rsqrt", "sqrt"):
        return True
    return (
        depth > 0
        and isinstance(node, Node)
        and any(_has_root(n, depth - 1) for n in node.all_input_nodes)
    )


def _frozen(node: Node) -> Match | None:
    """Batch norm with its statistics folded into a scale for each channel, which stays as it is."""
    fake, quotient = tensor(node), operands(node, "div")
    for x, scale in [quotient] if quotient else either_way(node, "mul"):
        if fake.ndim < 3 or tensor(x) is None or not lies_along(x, fake, tuple(range(fake.ndim))):
            continue
        is_vector = lies_along(scale, fake, (1,)) and not lies_along(x, fake, (1,))
        if not is_vector or not _has_root(scale) or tensor(x).dtype != fake.dtype:
            continue
        nodes, arrays, pair = [node], {"x": x}, operands(x, "sub")
        if (
            pair
            and len(x.users) == 1
            and lies_along(pair[1], fake, (1,))
            and not tensor(pair[1]).requires_grad
        ):
            nodes, arrays = [x, node], {"x": pair[0], "running_mean": pair[1]}
        attributes = _moments(None, "training")[1](dict(training=False, momentum=0.0, eps=0.0))
        extra = {"is_folded": True, "divisor": scale if quotient else None}
        factors = () if quotient else (scale,)
        return Match(
            _ops.BatchNorm, arrays, attributes, node, tuple(nodes), factors=factors, extra=extra
        )
    return None


def looks_like_a_norm(node: Node) -> bool:
    """A root of a mean or a variance, or a function of a norm's name. For the report."""
    call = read(node)
    if call.name in ("rsqrt", "sqrt"):
        inner = unwidened(call.args[0])
        terms = [inner, *(operands(inner, "add") or ())]
        return any(read(unwidened(term)).name in ("mean", "var") for term in terms)
    return node.op.startswith("call_") and node.target in FUNCTIONS
