"""Keeps a recipe in place of a norm's result, for each operator that saves it for backward."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normkit._core.problem import Stage
from normkit._core.slots import ELEMENTS, Arrays
from normkit.torch import _private
from normkit.torch._kernels import autograd
from normkit.torch._kernels.planning import TorchCall

_MOST_KEPT = 16  # by one call

# How to undo a view of a whole tensor, from what its autograd node has saved.
_UNDO: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "PermuteBackward0": lambda node, t: t.movedim(
        tuple(range(t.ndim)), tuple(map(_signed, node._saved_dims))
    ),
    "TransposeBackward0": lambda node, t: t.transpose(
        _signed(node._saved_dim0), _signed(node._saved_dim1)
    ),
    "ViewBackward0": lambda node, t: t.view(node._saved_self_sym_sizes),
}


def _signed(axis: int) -> int:
    """A node shows a negative axis as a 64-bit number without a sign."""
    return axis - 2**64 if axis >= 2**63 else axis


@contextlib.contextmanager
def recompute() -> Iterator[None]:
    """Within this, no operator keeps a norm's result for backward: that rebuilds it instead.

    It takes one pass over memory, from the input and the statistics that the norm keeps anyway.
    """
    hooks = _Hooks()
    autograd.listeners.append(hooks.note)
    try:
        with torch.autograd.graph.saved_tensors_hooks(hooks.pack, lambda packed: packed()):
            yield
    finally:
        autograd.listeners.remove(hooks.note)


class _Shared:
    """A value that is made for its first reader in a pass, and dropped after its last."""

    def __init__(self) -> None:
        self.readers = self._read = 0
        self._value: Any = None

    def take(self, make: Callable[[], Tensor]) -> Tensor:
        value: Tensor = make() if self._value is None else self._value
        self._read = (self._read + 1) % max(self.readers, 1)
        self._value = value if self._read else None
        return value


class _Watch:
    """With hooks on, PyTorch no longer notices a change in place."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor.detach(), _version(tensor)

    def __call__(self) -> Tensor:
        if (version := _version(self.tensor)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{self.tensor.type()} {list(self.tensor.shape)}] is at "
                f"version {version}; expected version {self._version} instead."
            )
        return self.tensor


def _version(tensor: Tensor) -> int | None:
    found = _private.version_and_base(tensor)
    return found and found[0]


class _Kept:
    """A tensor that is saved as usual, by the hooks around ours if there are any."""

    def __init__(self, tensor: Tensor, outer: Any) -> None:
        self.identity, self.shared = id(tensor), _Shared()
        self.shared.readers = 1
        hooks: Any = outer or (_Watch, _Watch.__call__)
        pack, self._unpack = hooks
        self._packed = pack(tensor)
        self._is_plain = not outer

    def __call__(self) -> Tensor:
        if self._is_plain:
            return self._unpack(self._packed)
        return self.shared.take(lambda: self._unpack(self._packed))  # Checkpointing unpacks once.


class _Source:
    """On a norm's autograd node. It holds nothing large, since the node outlives its tensors."""

    def __init__(self, call: TorchCall, large: dict[str, _Kept], small: Arrays, y: Tensor) -> None:
        self.call, self.large = call, {name: weakref.ref(kept) for name, kept in large.items()}
        self.watches = [_Watch(tensor) for tensor in small.values()]
        # A sharded model has freed a layer's parameters when the next layer's backward runs.
        self.small = {name: tensor.detach().clone() for name, tensor in small.items()}
        self.small["statistics"] = y.grad_fn.statistics  # type: ignore[union-attr]
        self.result, self.version, self.address = weakref.ref(y), _version(y), y.data_ptr()
        self.recipes: weakref.WeakValueDictionary[Any, _Recipe] = weakref.WeakValueDictionary()

    def recipe(self, dtype: torch.dtype) -> _Recipe | None:
        """None if the result has been changed, or the norm's backward has run."""
        y, large = self.result(), {name: kept() for name, kept in self.large.items()}
        if (
            y is None
            or (_version(y), y.data_ptr()) != (self.version, self.address)
            or None in large.values()
        ):
            return None
        return self.recipes.get(dtype) or self.recipes.setdefault(
            dtype, _Recipe(self, large, dtype)
        )


class _Recipe:
    def __init__(self, source: _Source, large: dict[str, Any], dtype: torch.dtype) -> None:
        self._source, self._large, self._dtype, self.shared = source, large, dtype, _Shared()
        for kept in large.values():
            kept.shared.readers += 1

    def __call__(self) -> Tensor:
        for watch in self._source.watches:
            watch()
        return self.shared.take(self._rebuild)

    @torch.no_grad()
    def _rebuild(self) -> Tensor:
        arrays = self._source.small | {name: kept() for name, kept in self._large.items()}
        y: Tensor = self._source.call.rebuild(arrays).to(self._dtype)
        return y


class _View(NamedTuple):
    recipe: _Recipe
    shape: Any
    strides: Any
    offset: Any

    def __call__(self) -> Tensor:
        return self.recipe().as_strided(self.shape, self.strides, self.offset)


class _Hooks:
    def __init__(self) -> None:
        self._outer, self._thread = _private.saved_tensor_hooks(), threading.get_ident()
        self._latest: deque[weakref.ref[Any]] = deque(maxlen=_MOST_KEPT)

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if recipe := _recipe_for(tensor):
            recipe.shared.readers += 1
            view = _View(recipe, tensor.shape, tensor.stride(), tensor.storage_offset())
            packed: Any = _Reader(view, id(tensor))
        else:
            packed = _Kept(tensor, self._outer)
        self._latest.append(weakref.ref(packed))
        return packed

    def note(self, call: TorchCall, arrays: Arrays, results: Any) -> None:
        """A call has just been recorded, so the latest packed tensors are those that it keeps."""
        problem = call.problem
        if threading.get_ident() != self._thread or not problem.size:
            return
        y, *others = results if isinstance(results, tuple) else [results]
        named = {**arrays, **dict(zip(list(problem.results)[1:], others, strict=True))}
        needed = [name for name in problem.chain_in(Stage.REBUILD).inputs if name in problem.inputs]
        if not set(needed) <= set(problem.tape.kept):  # The recipe would keep one more array alive.
            return
        latest = {getattr(each, "identity", None): each for ref in self._latest if (each := ref())}
        self._latest.clear()
        large, small = {}, {}
        for name, source in problem.tape.kept.items():
            if problem.inputs[name].role != ELEMENTS:
                small[name] = named[source]
            elif (packed := latest.get(id(named[source]))) is None:  # Other hooks are innermost.
                return
            else:
                large[name] = packed
        y.grad_fn.source = _Source(call, large, small, y)


class _Reader:
    """One operator's hold on a recipe. That operator may be a norm with a recipe of its own."""

    def __init__(self, view: _View, identity: int) -> None:
        self._view, self.identity, self.shared = view, identity, view.recipe.shared

    def __call__(self) -> Tensor:
        return self._view()


def _recipe_for(tensor: Tensor) -> _Recipe | None:
    """If the tensor is a norm's result, a cast of that, or a view of either."""
    found = _private.version_and_base(tensor) if type(tensor) is Tensor else None
    if not found or not tensor.requires_grad or tensor.is_neg() or tensor.dtype != found[1].dtype:
        return None
    version, base = found
    node: Any = base.grad_fn
    if source := getattr(node, "source", None):
        return source.recipe(base.dtype) if source.result() is base else None
    if node is None or node.name() != "ToCopyBackward0" or version != 0:
        return None
    # The cast holds the result's values in the result's order, if its strides lead back to those.
    model = torch.empty_strided(base.shape, base.stride(), device="meta")
    node, output = node.next_functions[0]
    try:
        while node is not None and node.name() in _UNDO:
            model, (node, output) = _UNDO[node.name()](node, model), node.next_functions[0]
    except (RuntimeError, AttributeError):
        return None
    y = (source := getattr(node, "source", None)) and output == 0 and source.result()
    is_same = isinstance(y, Tensor) and (y.shape, y.stride(), y.device) == (
        model.shape,
        model.stride(),
        base.device,
    )
    return source.recipe(base.dtype) if source and is_same else None
