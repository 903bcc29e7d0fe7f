"""Finds what a node writes, aliases and draws, by running it on fake tensors.

A dispatch mode sees each ATen call. Its schema says what it writes, its tags whether it draws
random numbers, and the storage of its result what that is a view of.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from normkit.torch import _private
from normkit.torch._graph.values import TensorSpec, is_plain, tensors_in, value

_CACHED = "normkit_effects"
# An operator that needs a size which depends on data gets this for each such symbol.
_SOME_SIZE = 2
_MOST_REMEMBERED = 4096


_Input = TypeVar("_Input", Node, int)


class Effects(NamedTuple, Generic[_Input]):
    """A node's effects. Each input is named by its node, or by its place among the inputs."""

    writes: Sequence[_Input] = ()
    aliases: Sequence[_Input] = ()
    """The result may share the memory of these inputs."""
    draws: bool = False


def effects_of(node: Node) -> Effects[Node] | None:
    """Returns None for a node that cannot run on fake tensors. Such a node may do anything."""
    args, kwargs, found = node.meta.get(_CACHED, (None, None, None))
    if args is not node.args or kwargs is not node.kwargs:
        found = _observe(node)
        node.meta[_CACHED] = node.args, node.kwargs, found
    return found


def is_pytorchs(node: Node) -> bool:
    """Returns whether the node is a tensor's method, or a function of PyTorch's or Python's."""
    if node.op != "call_function":
        return node.op == "call_method"
    home = getattr(node.target, "__module__", None) or ""
    if home in (operator.add.__module__, "builtins", torch.ops.aten.add.__module__):
        return True
    return home.partition(".")[0] == "torch" and not _private.runs_other_code(home)


def function_of(node: Node) -> Callable[..., Any]:
    """Returns what the node calls. A method takes its tensor as the first argument."""
    return getattr(Tensor, node.target) if isinstance(node.target, str) else node.target


_remembered: dict[object, Effects[int] | None] = {}
"""A model repeats its layers, and each kind is run once."""


def _observe(node: Node) -> Effects[Node] | None:
    sources = node.all_input_nodes
    has_tensors = bool(tensors_in([value(each) for each in (node, *sources)]))
    if not (has_tensors and is_pytorchs(node) and all(map(is_plain, tensors_in(value(node))))):
        return None
    try:
        forms = [map_aggregate(value(source), _form) for source in sources]
    except TypeError:
        return None
    arguments = map_arg((node.args, node.kwargs), lambda source: f"%{sources.index(source)}")
    key = node.target, repr(arguments), repr(forms)
    if key not in _remembered:
        if len(_remembered) == _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = _run(node, forms)
    if (seen := _remembered[key]) is None:
        return None
    return Effects(
        writes=[sources[place] for place in seen.writes],
        aliases=[sources[place] for place in seen.aliases],
        draws=seen.draws,
    )


def _form(found: object) -> Any:
    """Returns a tensor's form, or a plain number. Raises `TypeError` for anything else."""
    if isinstance(found, Tensor) and is_plain(found):
        shape, strides = (tuple(map(_form, each)) for each in (found.shape, found.stride()))
        return TensorSpec(shape, strides, found.dtype, found.device)
    if isinstance(found, torch.SymInt) and found.node.hint is None:
        symbols = found.node.expr.free_symbols
        return int(found.node.expr.xreplace(dict.fromkeys(symbols, _SOME_SIZE)))
    if isinstance(found, torch.SymInt | torch.SymFloat) and found.node.hint is not None:
        return found.node.hint
    if isinstance(found, int | float):
        return found
    raise TypeError(f"{type(found).__name__} has no stand-in")


def _run(node: Node, forms: Any) -> Effects[int] | None:
    """Runs the node on new fake tensors. `forms` has what `_form` gives for each input."""
    sources = node.all_input_nodes
    tensors = tensors_in([value(source) for source in sources])
    # The graph may have switched autocast on, without which a product refuses mixed dtypes.
    is_mixed = len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) > 1
    device = tensors[0].device.type if tensors else "cpu"
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.inference_mode(False),
            torch.autocast(device if device != "meta" else "cpu", enabled=is_mixed),
            _fake_mode(),
        ):
            inputs = map_aggregate(forms, lambda a: a.empty() if isinstance(a, TensorSpec) else a)
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: inputs[sources.index(n)])
            is_clone = node.target in ("clone", torch.clone)
            with _Watcher(inputs, counts_copies=not is_clone) as watcher:
                result = function_of(node)(*args, **kwargs)
    except Exception:  # Each operator has its own way to refuse a fake tensor.
        return None
    results = tensors_in(result)
    if watcher.has_seen_other_code or not (results or watcher.writes):
        return None  # The node is there for an effect that does not show, as `retain_grad` is.
    aliases = {place for each in results for place in watcher.may_be(each)}
    return Effects(sorted(watcher.writes), sorted(aliases), watcher.draws)


@functools.cache
def _fake_mode() -> Any:
    """Returns a mode without symbols, so that nothing here can add a guard to the graph."""
    return _private.FakeTensorMode(allow_non_fake_inputs=True)


class _Watcher(_private.DispatchMode):  # type: ignore[misc, valid-type]
    """A mode that notes what the ATen calls do to some inputs, which it names by their places.

    `contiguous` and `reshape` copy only for certain strides, and the real strides may be others
    than the fake ones. So with `counts_copies`, a plain copy of an input may be that input.
    """

    def __init__(self, inputs: Sequence[object], counts_copies: bool) -> None:
        super().__init__()
        self._counts_copies = counts_copies
        self._places = {
            tensor.untyped_storage(): place
            for place, each in enumerate(inputs)
            for tensor in tensors_in(each)
        }
        self._copies: dict[torch.UntypedStorage, list[int]] = {}
        self.writes: set[int] = set()
        self.draws = self.has_seen_other_code = False

    def may_be(self, tensor: Tensor) -> list[int]:
        """Returns the inputs whose memory this tensor may be."""
        storage = tensor.untyped_storage()
        return [self._places[storage]] if storage in self._places else self._copies.get(storage, [])

    def __torch_dispatch__(
        self,
        aten: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        result = aten(*args, **(kwargs or {}))
        self.has_seen_other_code |= aten.namespace not in ("aten", "prim")
        self.draws |= torch.Tag.nondeterministic_seeded in aten.tags
        for tensor in tensors_in(_private.written_by(aten, args, kwargs or {})):
            # A copy that its own operator changes was made on purpose, whatever the strides.
            self._copies.pop(tensor.untyped_storage(), None)
            self.writes.update(self.may_be(tensor))
        if self._counts_copies and aten.overloadpacket.__name__ in _private.COPYING_OPERATORS:
            source = args[0]
            if (result.dtype, result.device) == (source.dtype, source.device):
                self._copies[result.untyped_storage()] = self.may_be(source)
        return result
