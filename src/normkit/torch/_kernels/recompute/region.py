"""The hooks that decide, for each tensor that autograd saves, whether to keep it or to drop it."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from normkit._core.slots import ELEMENTS
from normkit.torch import _private
from normkit.torch._kernels.planning import TorchCall
from normkit.torch._kernels.recompute import buffers, origins
from normkit.torch._kernels.recompute.recipes import Dropped, Recipe
from normkit.torch._kernels.recompute.saved import Delegated, Kept, Layout, Reader, Saved
from normkit.torch._operators.aliases import Results, Tensors

# Of results that are each rebuilt from the one before. Backward holds them all at once.
_LONGEST_CHAIN = 4


class _InUse(threading.local):
    """Results that the program may still write, by the identity of the storage that they hold.

    A result can outlive its region, so the thread's next region goes on watching it.
    """

    def __init__(self) -> None:
        self.results = weakref.WeakValueDictionary[int, Dropped]()


_in_use = _InUse()


class Region(torch.autograd.graph.saved_tensors_hooks):
    """`recompute()` without its warning."""

    covered: ClassVar[int] = 0
    """How many tensors all regions have dropped."""

    def __init__(self) -> None:
        around = innermost_region()
        self._outer: _private.SavedTensorHooks | None = (
            around._outer if around else _private.saved_tensor_hooks()
        )
        """The nearest hooks of another kind, such as those of `checkpoint`."""
        self.has_saved = self.has_calls = False
        self._packed_by_call: list[Reader] | None = None
        self._in_use = _in_use.results

    def __enter__(self) -> Self:  # type: ignore[override]
        self._pool = buffers.pool()
        self.pack_hook, self.unpack_hook = self._pack, Reader.read
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        del self.pack_hook, self._pool
        self._release_unused()

    def _release_unused(self) -> None:
        for key, dropped in list(self._in_use.items()):
            if not dropped.is_in_use:
                del self._in_use[key]
                dropped.release()

    def _pack(self, tensor: Tensor) -> Reader:
        self.has_saved = True
        self._release_unused()
        recipe = origins.recipe_for(tensor)
        # A checkpoint's second run must save what its first did, and it sees no earlier recipe.
        if recipe is not None and recipe.outer == self._outer:
            view = Layout(tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            reader = Reader(self._drop(tensor, recipe), view)
        else:
            reader = Reader(Delegated(tensor, self._outer) if self._outer else Kept(tensor))
        if self._packed_by_call is not None:
            self._packed_by_call.append(reader)
        return reader

    def _drop(self, tensor: Tensor, recipe: Recipe) -> Saved:
        storage = tensor.untyped_storage()
        if (dropped := self._in_use.get(id(storage))) is None:
            dropped = self._in_use[id(storage)] = Dropped(recipe, tensor)
            Region.covered += 1
        return dropped

    def record(self, call: TorchCall, arrays: Tensors, record: Callable[..., Results]) -> Results:
        """Runs `record(call)`, and leaves a recipe on the autograd node that it makes."""
        self.has_calls = True
        self._release_unused()
        problem = call.problem
        if not (problem.size and problem.can_rebuild and problem.results["y"].role == ELEMENTS):
            return record(call)
        call = buffers.pooled(call, arrays["x"])
        packed = self._packed_by_call = []
        try:
            results = record(call)
        finally:
            self._packed_by_call = None
        y = results[0] if isinstance(results, tuple) else results
        node: Any = y.grad_fn
        if y.is_cpu and node.statistics.isnan().any():
            return results  # They no longer show whether the call took its path for large values.
        large, small = {}, {"statistics": node.statistics}
        for name, each in zip(problem.backward_plan.kept, packed, strict=True):
            if problem.inputs[name].role == ELEMENTS:
                large[name] = each.saved, each.view
            else:  # A sharded model has freed a layer's parameters when the next one needs y.
                small[name] = arrays[name].detach().clone()
        recipe = Recipe(call, large, small, y, self._outer)
        if recipe.chain_length <= _LONGEST_CHAIN:
            # A node outlives its backward pass, and what it has saved does not.
            packed[0].owned, node.normkit_recipe = recipe, weakref.ref(recipe)
        return results


def innermost_region() -> Region | None:
    """The region that would pack a tensor that this thread saved now."""
    hooks = _private.saved_tensor_hooks()
    owner = getattr(hooks[0], "__self__", None) if hooks else None
    return owner if isinstance(owner, Region) else None
