"""Takes the nodes around a norm into its chain. Each function offers a longer match, or None."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from normkit import _ops
from normkit._core.activations import ACTIVATIONS, Choice, recognized
from normkit.torch._graph.cores import Match, lies_along
from normkit.torch._graph.effects import MATRIX_PRODUCTS
from normkit.torch._graph.spelling import (
    cast_source,
    either_way,
    hint,
    is_number,
    operand,
    permutation,
    read,
    sizes,
    tensor,
    unwidened,
    value,
)

_ADDED = {_ops.LayerNorm: _ops.AddLayerNorm, _ops.RMSNorm: _ops.AddRMSNorm}
# The chain's order. A step can be taken only while no later one has been.
_ORDER = "weight", "bias", "scale", "shortcut", "activation", "gate"
_DEFAULTS = {"approximate": "none", "negative_slope": 0.01}


def _is_open(match: Match, step: str) -> bool:
    taken = {*match.arrays, *["activation"] * bool(match.attributes.get("activation"))}
    taken -= {"gate"} if match.attributes.get("gate_first") else {""}
    is_offered = step in match.record.slots or step in match.attributes
    later = _ORDER[_ORDER.index(step) + (step == "weight") :]
    return is_offered and not taken & set(later) and "is_narrowed" not in match.extra


def _reader(match: Match) -> Any:
    users = list(match.last.users)
    is_same_shape = len(users) == 1 and tensor(users[0]) is not None
    return (
        users[0] if is_same_shape and sizes(tensor(users[0])) == sizes(tensor(match.last)) else None
    )


def _other(node: Any, name: str, own: Node) -> Any:
    return next((b for a, b in either_way(node, name) if a is own and b is not own), None)


def _is_full(node: Any, match: Match) -> bool:
    x = tensor(match.last)
    return lies_along(node, x, tuple(range(x.ndim))) and tensor(node).ndim == x.ndim


def _rounded(match: Match) -> dict[str, Any]:
    """Its attributes, with the rounding that a separate operator has left behind."""
    dtype, rounds = tensor(match.last).dtype, match.attributes.get("rounds_after")
    if (
        rounds is None
        or dtype.itemsize != 2
        or match.attributes["activation"]
        or "scale" in match.arrays
    ):
        return match.attributes
    has_weight = "weight" in match.arrays or match.factors
    place = "bias" if "bias" in match.arrays else "weight" if has_weight else "norm"
    return match.attributes | {"rounds_after": tuple(dict.fromkeys((*rounds, place)))}


def _with(match: Match, *nodes: Node, loose: tuple[Any, ...] = (), **arrays: Any) -> Match:
    return match.then(*nodes, arrays=match.arrays | arrays, loose=(*match.loose, *loose))


def _cast(match: Match) -> Match | None:
    if cast_source(node := _reader(match)) is not match.last:
        return None
    own, before, after = (tensor(n).dtype for n in (match.arrays["x"], match.last, node))
    if before.itemsize == 2 and before != after:
        # Widening keeps the rounding, which only some chains can state, and to the input's dtype.
        can_round = (
            before == own and "rounds_after" in match.attributes and _is_open(match, "scale")
        )
        return match.then(node, attributes=_rounded(match)) if can_round else None
    if torch.float64 in (before, after) and before != after:
        return None
    is_narrowed = after.itemsize == 2 and after != own
    return match.then(node, extra=match.extra | ({"is_narrowed": True} if is_narrowed else {}))


def _weight(match: Match) -> Match | None:
    factor = _other(node := _reader(match), "mul", match.last)
    if factor is None or not _is_open(match, "weight"):
        return None
    has_weight = "weight" in match.arrays or match.factors
    if not (is_number(factor) or lies_along(factor, tensor(match.last), match.axes)):
        return None
    attributes = match.attributes if has_weight else _rounded(match)
    if "weight" in attributes.get("rounds_after", ()) or (
        has_weight and _plus_one(factor) is not None
    ):
        return None
    return match.then(node, factors=(*match.factors, factor), attributes=attributes)


def _bias(match: Match) -> Match | None:
    bias = _other(node := _reader(match), "add", match.last)
    if type(bias) in (int, float) and bias == 0:
        return match.then(node)
    is_vector = _is_open(match, "bias") and lies_along(bias, tensor(match.last), match.axes)
    return replace(_with(match, node, bias=bias), attributes=_rounded(match)) if is_vector else None


def _plus_one(node: Any) -> Any:
    return next((a for a, b in either_way(node, "add") if type(b) in (int, float) and b == 1), None)


def _modulation(match: Match) -> Match | None:
    gain = _other(product := _reader(match), "mul", match.last)
    if (scale := _plus_one(gain)) is None or not _is_open(match, "scale"):
        return None
    shift = _other(total := _reader(match.then(product)), "add", product)
    x, may_be_full = tensor(match.last), "rounds_after" in match.attributes
    fits = (
        lies_along(m, x, (0, *match.axes)) or (may_be_full and _is_full(m, match))
        for m in (scale, shift)
    )
    if not all(fits) or (
        0 in match.axes and not (_is_full(scale, match) and _is_full(shift, match))
    ):
        return None
    return _with(match, product, total, loose=(gain,), scale=scale, shift=shift)


def _shortcut(match: Match) -> Match | None:
    shortcut = _other(node := _reader(match), "add", match.last)
    is_taken = _is_open(match, "shortcut") and _is_full(shortcut, match)
    return _with(match, node, shortcut=shortcut) if is_taken else None


def _activated(node: Any) -> tuple[Choice, Any, tuple[Node, ...]]:
    """The activation that the node completes, its input, and its nodes."""
    for z, gate in either_way(node, "mul"):
        if operand(gate, "sigmoid") is z:
            return "silu", z, (gate, node)
    call = read(node)
    if call.name == "hardtanh" and (given := call.bind("input", min_val=-1, max_val=1)):
        # Comparing a symbol makes Dynamo guard it.
        is_six = bool(value(given["min_val"]) == 0) and bool(value(given["max_val"]) == 6)
        call = call._replace(name="relu6" if is_six else "", args=(given["input"],), kwargs={})
    for row in ACTIVATIONS.values():
        names = [name for name in (row.parameter, *dict(row.keywords)) if name]
        if row.function == call.name and (
            given := call.bind("input", **{n: _DEFAULTS.get(n) for n in names})
        ):
            return recognized(call.name, given.get), given["input"], (node,)
    return None, None, ()


def _activation(match: Match) -> Match | None:
    for user in match.last.users:
        choice, z, nodes = _activated(user)
        if choice and z is match.last and _is_open(match, "activation"):
            return match.then(*nodes, attributes=match.attributes | {"activation": choice})
    return None


def _gated(node: Any) -> tuple[Any, tuple[Node, ...]]:
    """The z of a SiLU(z), and the nodes that lead to it."""
    choice, z, nodes = _activated(unwidened(node))
    if choice != "silu" or any(read(each).in_place for each in nodes):
        return None, ()
    return unwidened(z), (*_casts(z), *nodes, *_casts(node))


def _casts(node: Any) -> list[Node]:
    found: list[Node] = []
    while node is not unwidened(node):
        found, node = [node, *found], cast_source(node)
    return found


def _gate(match: Match) -> Match | None:
    gate, loose = _gated(_other(node := _reader(match), "mul", match.last))
    if "gate" in match.arrays or not _is_open(match, "gate") or not _is_full(gate, match):
        return None
    return replace(_with(match, node, loose=loose, gate=gate), attributes=_rounded(match))


def _permuted_back(match: Match) -> Match | None:
    """A norm over the last axis, between a permutation and its inverse."""
    x, users = match.arrays["x"], list(match.last.users)
    there, back = permutation(x), permutation(users[0]) if len(users) == 1 else None
    if not there or not back or [there[axis] for axis in back] != sorted(there):
        return None
    is_last_axis = match.axes == (len(there) - 1,) and "normalized_shape" in match.attributes
    if not is_last_axis or not set(match.arrays) <= {"x", "weight", "bias"}:
        return None
    return match.then(
        users[0],
        arrays=match.arrays | {"x": x.args[0]},
        attributes=match.attributes | {"channel_axis": there[-1]},
        axes=(there[-1],),
        loose=(*match.loose, x),
        is_stock=False,
    )


def _before(match: Match, **arrays: Any) -> Match:
    x = match.arrays["x"]
    casts = tuple(node for node in match.loose if unwidened(node) is x)
    return replace(match, arrays=match.arrays | arrays, nodes=(x, *casts, *match.nodes))


def _widened_input(match: Match) -> Match | None:
    x = match.arrays["x"]
    if unwidened(x) is x or not match.is_stock or "weight" not in match.record.slots:
        return None
    return replace(
        match, arrays=match.arrays | {"x": unwidened(x)}, loose=(*match.loose, *_casts(x))
    )


def _offset(match: Match) -> Match | None:
    for x, offset in either_way(match.arrays["x"], "add") if "offset" in match.record.slots else ():
        fits = _is_full(x, match) and tensor(x).dtype == tensor(match.arrays["x"]).dtype
        if fits and "offset" not in match.arrays and lies_along(offset, tensor(x), (0, 1)):
            return _before(match, x=x, offset=offset)
    return None


def _early_gate(match: Match) -> Match | None:
    is_offered = "gate" in match.record.slots and "gate" not in match.arrays
    for x, opening in either_way(match.arrays["x"], "mul") if is_offered else ():
        gate, loose = _gated(opening)
        if _is_full(x, match) and _is_full(gate, match):
            found = _before(match, x=unwidened(x), gate=gate)
            attributes = match.attributes | {"gate_first": True}
            return replace(found, attributes=attributes, loose=(*found.loose, *loose, *_casts(x)))
    return None


def _autocast(match: Match) -> Match | None:
    """The one reader would round the result to 16 bits before anything else."""
    users = list(match.last.users)
    if len(users) != 1 or read(users[0]).name not in MATRIX_PRODUCTS or tensor(users[0]) is None:
        return None
    dtype, is_input = tensor(users[0]).dtype, users[0].args[:1] == (match.last,)
    is_cast = dtype.itemsize == 2 and tensor(match.last).dtype == torch.float32
    return replace(match, extra=match.extra | {"dtype": dtype}) if is_input and is_cast else None


def with_residual(match: Match) -> Match | None:
    """The sum before a layer or RMS norm, which other nodes may read too."""
    total = match.arrays["x"]
    if match.record not in _ADDED or "gate" in match.arrays or match.attributes["activation"]:
        return None
    for x, residual in either_way(total, "add"):
        fits = (
            _is_full(t, match) and tensor(t).dtype == tensor(total).dtype for t in (x, residual)
        )
        if (
            all(fits)
            and not read(total).in_place
            and hint(tensor(x).stride()) == hint(tensor(residual).stride())
        ):
            arrays = match.arrays | {"x": x, "residual": residual}
            return replace(
                match,
                record=_ADDED[match.record],
                arrays=arrays,
                extra=match.extra | {"total": total},
            )
    return None


_EARLY = _widened_input, _offset, _early_gate
_LATE = _cast, _permuted_back, _modulation, _weight, _bias, _shortcut, _activation, _gate


def extended(match: Match, is_legal: Callable[[Match], bool]) -> Match:
    def longer(steps: Any) -> Iterator[Match]:
        return (found for step in steps if (found := step(match)) and is_legal(found))

    for step in _EARLY:
        match = next(longer([step]), match)
    while "activation" in match.attributes and (found := next(longer(_LATE), None)):
        match = found
    return next(longer([_autocast]), match)
