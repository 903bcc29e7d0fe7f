"""Replaces each match in a graph by one call."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from normkit import _ops
from normkit._core.slots import CELLS, CHANNELS, ELEMENTS, Arrays, ArraySpec
from normkit._ops.checks import Refusal
from normkit._ops.lowering import make_tape
from normkit.torch import _dispatch, _private
from normkit.torch._graph import cores, own_calls, steps
from normkit.torch._graph.cores import Match
from normkit.torch._graph.effects import FUSED, Effects, is_understood, order_of
from normkit.torch._graph.spelling import hint, is_number, tensor, value
from normkit.torch._kernels import routes
from normkit.torch._operators import arguments, policy, strides

AS_INPUT = "as the input"


class Finding(NamedTuple):
    """A norm in a graph. `problem` says why it stays PyTorch's, if it does."""

    place: str
    name: str
    problem: str | None = None


listeners: list[Callable[[Finding], None]] = []


@contextmanager
def findings() -> Iterator[list[Finding]]:
    """Those of the graphs that are compiled within this."""
    found: list[Finding] = []
    listener = found.append
    listeners.append(listener)
    try:
        yield found
    finally:
        listeners.remove(listener)


def fuse(module: GraphModule, is_compiled: bool, recomputes: bool) -> None:
    graph, reasons = module.graph, {}
    if not is_compiled:
        own_calls.restore(graph)
    effects = Effects(graph)
    is_open = is_understood(graph)
    calls = []
    for node in list(graph.nodes) if is_open else ():
        if "normkit_gone" in node.meta or (match := cores.find(node)) is None:
            continue
        if problem := _problem(match, effects) or (is_compiled and _better_compiled(match)):
            reasons.update(dict.fromkeys(match.nodes, problem))
            continue
        match = steps.extended(match, lambda longer: not _problem(longer, effects))
        if (added := steps.with_residual(match)) and not _problem(added, effects):
            match = added
        _tell(node, " + ".join(_words(match)))
        calls.append((_replace(module, match, effects, is_compiled, recomputes), match))
    for call, match in calls:  # Only now are all readers of each input known.
        _choose_result(call, match, effects, is_compiled)
    unknown = "no chain computes this" if is_open else "the graph reshapes a tensor in place"
    for node in filter(cores.looks_like_a_norm, graph.nodes):
        _tell(node, getattr(node.target, "__name__", str(node.target)), reasons.get(node, unknown))
    module.recompile()


def _tell(node: Node, name: str, problem: str | None = None) -> None:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    for listener in listeners:
        listener(
            Finding(paths[-1].rpartition("']")[2].strip(".") if paths else node.name, name, problem)
        )


def _words(match: Match) -> list[str]:
    activation = match.attributes.get("activation")
    extras = [name for name in match.arrays if name in ("offset", "shortcut", "gate")]
    extras += ["modulation"] * ("scale" in match.arrays)
    return [
        match.record.name,
        *extras,
        *([activation] if isinstance(activation, str) else (activation or ())[:1]),
    ]


def _inputs(match: Match) -> list[Node]:
    given = *match.arrays.values(), *match.factors, match.extra.get("divisor")
    return [node for node in given if isinstance(node, Node)]


def _spec(fake: Tensor) -> ArraySpec:
    spec = arguments.describe("x", fake)
    return spec._replace(shape=hint(spec.shape))


def _specs(match: Match) -> dict[str, ArraySpec]:
    """Of the arrays as the call will get them."""
    x = tensor(match.arrays["x"])
    own = _spec(x)
    vector = own._replace(shape=tuple(own.shape[axis] for axis in match.axes if axis < x.ndim))
    specs = dict.fromkeys(
        ("running_mean", "running_var") if "is_folded" in match.extra else (), vector
    )
    for name, node in match.arrays.items():
        specs[name] = _spec(tensor(node))
        if _is_flattened(match, name):
            is_cells = match.record.slots[name].role == CELLS
            specs[name] = vector._replace(shape=own.shape[:1] * is_cells + vector.shape)
    return specs


def _is_flattened(match: Match, name: str) -> bool:
    """Whether it is a broadcast operand, which the call takes in another shape and dtype."""
    role, shapes = (
        match.record.slots[name].role,
        (tensor(match.arrays[n]).shape for n in (name, "x")),
    )
    if "activation" not in match.attributes or role == ELEMENTS:
        return False
    if name.startswith("running"):
        return "is_folded" in match.extra
    return (
        role == CHANNELS
        or "groups" in match.attributes
        or "training" in match.attributes
        or operator.ne(*map(hint, map(tuple, shapes)))
    )


def _problem(match: Match, effects: Effects) -> str | None:
    """Why one call cannot stand for the match, if it cannot."""
    if any(tensor(node) is None for node in match.arrays.values()):
        return "it takes a tensor that is not a plain one of floats"
    x = tensor(match.arrays["x"])
    if obstacle := routes.obstacle(x):
        return obstacle
    if None in hint((*x.shape, *x.stride())):
        return "its sizes depend on data"
    if x.dtype != torch.float64 and tensor(match.last).dtype == torch.float64:
        return "it is computed in float64"
    try:
        specs = _specs(match)
        op = match.record.check(specs, *hint(tuple(match.attributes.values())))
    except Refusal as refusal:
        return refusal.message(match.record.name, {})
    if not op.has_kernels:
        return "no kernel for these arguments"
    total: Any = match.extra.get("total")
    inputs = _inputs(match)
    updated = [match.arrays[name] for name in op.updated(specs)]
    if not effects.can_join(match.nodes, match.last, inputs, updated):
        return "another operator reads or changes one of its values"
    early = [node for node in (*match.loose, total) if node]
    if early and not effects.reads_alike(early, match.nodes, match.last, inputs):
        return "another operator changes one of its values"
    if total and not all(
        u > match.last or u in match.nodes or _ends_in(u, match) for u in total.users
    ):
        return "its sum is read earlier"
    if tensor(match.last).requires_grad and len(match.nodes) + len(early) > 1:
        named = match.arrays | {"y": match.last, "total": total}
        kept = make_tape(op, specs, op.chain(specs, specs["x"].dtype)).kept.values()
        if effects.is_changed_after(match.last, [named[name] for name in kept if name in named]):
            return "a tensor that backward needs is changed later"
    return None


def _better_compiled(match: Match) -> str | None:
    """Why Inductor does better without a call that it cannot look into, if it does."""
    x, graph = tensor(match.arrays["x"]), match.last.graph
    if match.attributes.get("training") is False:
        return "Inductor fuses a frozen norm with everything around it"
    has_convolutions = any(node.target is torch.conv2d for node in graph.nodes)
    if has_convolutions and x.ndim == 4 and order_of(x) == (0, 1, 2, 3):
        return "Inductor makes the images around it channels-last"
    return None


def _ends_in(node: Node, match: Match) -> bool:
    return node in match.loose and all(u in match.nodes or _ends_in(u, match) for u in node.users)


def _replace(
    module: GraphModule, match: Match, effects: Effects, is_compiled: bool, recomputes: bool
) -> Node:
    graph, last = module.graph, match.last
    total: Any = match.extra.get("total")
    flattened = tuple(name for name in match.arrays if _is_flattened(match, name))
    function = _Fused(match.record, match.axes, flattened, "is_folded" in match.extra, is_compiled)
    operands = (
        match.arrays,
        match.factors,
        match.extra.get("divisor"),
        tuple(match.attributes.values()),
    )
    with graph.inserting_before(last):
        call = graph.call_function(function.as_function(), operands)
        results = (
            [graph.call_function(operator.getitem, (call, i)) for i in (0, 1)] if total else [call]
        )
    is_training = match.attributes.get("training")
    call.meta[FUSED] = [
        n for name, n in match.arrays.items() if is_training and name.startswith("running")
    ]
    for old, new in zip((last, total), results, strict=False):
        new.meta = {**old.meta, FUSED: [], **new.meta}
        old.replace_all_uses_with(
            new, lambda user: user is not call and user not in (*match.nodes, *match.loose)
        )
        effects.replace(old, new)
    if recomputes and is_compiled and not call.meta[FUSED]:
        call.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": id(call)}
    for node in sorted({*match.nodes, *match.loose, *[total] * bool(total)}, reverse=True):
        if not node.users:
            node.meta["normkit_gone"] = True
            graph.erase_node(node)
    call.meta["normkit_result"] = results[0]
    return call


def _choose_result(call: Node, match: Match, effects: Effects, is_compiled: bool) -> None:
    """The result's dtype and strides are those that eager gives, unless nobody can tell."""
    arrays: Any = call.args[0]
    result, x = call.meta.pop("normkit_result"), tensor(arrays["x"])
    dtype, own, wanted = (
        match.extra.get("dtype", value(result).dtype),
        order_of(x),
        order_of(value(result)),
    )
    op = match.record.check(_specs(match), *hint(tuple(match.attributes.values())))
    usual = policy.POLICIES[op.name].order(op, hint(tuple(x.shape)), hint(x.stride()))
    order: Any = (
        None if match.is_stock and usual == wanted else AS_INPUT if own == wanted else wanted
    )
    is_lost = match.record is _ops.InstanceNorm and own != wanted
    if is_lost and effects.nobody_sees_layout(result, own):
        order, wanted = AS_INPUT, own
    is_alike = op.offers_inplace and dtype == x.dtype and own == wanted and not is_compiled
    is_once = sum(node is arrays["x"] for node in arrays.values()) == 1
    call.args = (
        *call.args,
        dtype,
        order,
        is_alike and is_once and effects.may_overwrite(arrays["x"], call),
    )


class _Fused(NamedTuple):
    record: Any
    axes: Sequence[int]
    flattened: Sequence[str]
    is_folded: bool
    is_compiled: bool

    def as_function(self) -> Callable[..., Any]:
        """A graph calls functions, and shows their names."""

        def function(*arguments: Any) -> Any:
            return self._run(*arguments)

        function.__name__ = function.__qualname__ = f"normkit_{self.record.name}"
        return function

    def _run(
        self,
        arrays: Arrays,
        factors: Sequence[Any],
        divisor: Any,
        attributes: Any,
        dtype: Any,
        order: Any,
        overwrites: bool,
    ) -> Any:
        arrays, x = self._gathered(dict(arrays), factors, divisor), arrays["x"]
        order = strides.as_input(None, x.shape, x.stride()) if order == AS_INPUT else order
        if self.is_compiled:
            op = arguments.check(self.record, arrays, attributes)
            return _dispatch.detour(routes.COMPILED, op, arrays, dtype, False, order)
        overwrites = overwrites and not (torch.is_grad_enabled() or _private.is_transformed())
        return _dispatch.apply(self.record, arrays, attributes, dtype, overwrites, order)

    def _gathered(self, arrays: dict[str, Any], factors: Sequence[Any], divisor: Any) -> Arrays:
        x = arrays["x"]
        shape = tuple([x.shape[axis] for axis in self.axes if axis < x.ndim])
        wide = torch.float64 if x.dtype == torch.float64 else torch.float32

        def fitted(array: Tensor, sizes: tuple[int, ...]) -> Tensor:
            array = array if array.shape == sizes else array.reshape(sizes)
            return array if array.dtype in (x.dtype, wide) else array.to(wide)

        for name in self.flattened:
            is_cells = self.record.slots[name].role == CELLS
            arrays[name] = fitted(arrays[name], (x.shape[0], *shape) if is_cells else shape)
        if factors or divisor is not None:
            terms = [f if is_number(f) else fitted(f, shape) for f in factors]
            terms += [arrays["weight"]] if "weight" in arrays else []
            terms += [] if divisor is None else [1 / fitted(divisor, shape).to(wide)]
            if len(terms) > 1 or is_number(terms[0]):
                terms.insert(0, torch.ones(shape, dtype=wide, device=x.device))
            arrays["weight"] = functools.reduce(operator.mul, terms)
        if self.is_folded:
            arrays["running_var"] = torch.ones(shape, dtype=wide, device=x.device)
            if "running_mean" not in arrays:
                arrays["running_mean"] = torch.zeros_like(arrays["running_var"])
        return arrays
