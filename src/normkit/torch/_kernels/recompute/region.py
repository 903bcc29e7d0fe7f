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
from normkit.torch._kernels.recompute.saved import Delegated, Handle, Kept, Saved, View
from normkit.torch._operators.aliases import Results, Tensors

# At most this many results are rebuilt each from the one before, since backward holds them at once.
_LONGEST_CHAIN = 4


class _InUse(threading.local):
    """Results that the program may still write, by the identity of the storage that they hold.

    A result can outlive its region, so the thread's next region goes on watching it.
    """

    def __init__(self) -> None:
        self.results = weakref.WeakValueDictionary[int, Dropped]()


_in_use = _InUse()
_read_untraced = _private.disable_compiler(Handle.read)


class Region(torch.autograd.graph.saved_tensors_hooks):
    """The hooks for saved tensors that `recompute()` enters. Used directly, they never warn."""

    covered: ClassVar[int] = 0
    """This counts the tensors that all regions have dropped, or that a layer in one never made."""

    def __init__(self) -> None:
        around = innermost_region()
        self._outer: _private.SavedTensorHooks | None = (
            around._outer if around else _private.saved_tensor_hooks()
        )
        """These are the nearest hooks of another kind, such as those of `checkpoint`."""
        self.has_saved = self.has_calls = False
        self._packed_by_call: list[Handle] | None = None
        self._in_use = _in_use.results

    def __enter__(self) -> Self:  # type: ignore[override]
        self._pool = buffers.pool()
        self.pack_hook, self.unpack_hook = self._pack, Handle.read
        # Dynamo would trace a hook that runs between two graphs, but forbidding that imports it.
        if _private.may_have_compiled():
            self.pack_hook, self.unpack_hook = self._pack_untraced, _read_untraced
        super().__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        del self.pack_hook, self._pool
        self._release_unused()

    def _release_unused(self) -> None:
        """Frees each dropped result that the program has let go of."""
        for key, dropped in list(self._in_use.items()):
            if not dropped.is_in_use:
                del self._in_use[key]
                dropped.release()

    def _pack(self, tensor: Tensor) -> Handle:
        """Drops a tensor that has a recipe, and keeps or delegates any other."""
        self.has_saved = True
        self._release_unused()
        recipe = origins.recipe_for(tensor)
        # A checkpoint's second run must save what its first did, and it sees no earlier recipe.
        if recipe is not None and recipe.outer == self._outer:
            view = View(tensor.shape, tensor.stride(), int(tensor.storage_offset()))
            handle = Handle(self._drop(tensor, recipe), view)
        else:
            handle = Handle(Delegated(tensor, self._outer) if self._outer else Kept(tensor))
        if self._packed_by_call is not None:
            self._packed_by_call.append(handle)
        return handle

    _pack_untraced = _private.disable_compiler(_pack)

    def _drop(self, tensor: Tensor, recipe: Recipe) -> Saved:
        """Returns the one `Dropped` of the tensor's storage."""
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
            return results  # Such statistics do not show whether the path for large values ran.
        large, small = {}, {"statistics": node.statistics}
        for name, each in zip(problem.backward_plan.kept, packed, strict=True):
            if problem.inputs[name].role == ELEMENTS:
                large[name] = each.saved, each.view
            else:  # A sharded model has freed a layer's parameters when the next one needs y.
                small[name] = arrays[name].detach().clone()
        recipe = Recipe(call, large, small, y, self._outer)
        if recipe.chain_length <= _LONGEST_CHAIN:
            # A node outlives its backward pass. So a handle, which does not, owns the recipe.
            packed[0].keeps_alive, node.normkit_recipe = recipe, weakref.ref(recipe)
        return results


def innermost_region() -> Region | None:
    """Returns the region that would pack a tensor that this thread saved now, if any."""
    hooks = _private.saved_tensor_hooks()
    owner = getattr(hooks[0], "__self__", None) if hooks else None
    return owner if isinstance(owner, Region) else None
