"""Computes a result again, and checks that it is what the forward pass saved."""

import warnings
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from normkit.torch import _private
from normkit.torch._kernels.planning import TorchCall
from normkit.torch._kernels.recompute import buffers
from normkit.torch._kernels.recompute.checksum import checksum
from normkit.torch._kernels.recompute.saved import Handle, LoadedOnce, Saved, VersionWatch, View
from normkit.torch._operators.aliases import Tensors

_DIFFERS = (
    "recompute() rebuilt a result that differs from the one that was saved. The result or the "
    "norm's input was written through `.data` or `.numpy()`, which autograd cannot see, or the "
    "hooks around recompute() gave back another input. Write to the tensor itself, if need be "
    "under `torch.no_grad()`, or to a clone, or run that layer outside recompute()."
)


class Recipe:
    """A recorded call with all that it needs to compute its result `y` again.

    `large` has the inputs of the result's size, which the call has saved for its own backward pass.
    `small` has copies of the other inputs, and the statistics. `outer` are the hooks that stood
    around the region.
    """

    def __init__(
        self,
        call: TorchCall,
        large: Mapping[str, tuple[Saved, View | None]],
        small: Tensors,
        y: Tensor,
        outer: _private.SavedTensorHooks | None,
    ) -> None:
        self.call, self.large, self.small, self.outer = call, large, small, outer
        self.watch = VersionWatch.without_memory(y)
        self.storage = weakref.ref(y.untyped_storage())
        self.device = y.device
        self.chain_length = 1 + max(saved.chain_length for saved, _ in large.values())


class Dropped(LoadedOnce):
    """The storage of a result, or of a cast of one.

    A write through `.data` or NumPy leaves no trace but in the values. So the storage is held for
    as long as the program can reach it, and then gives way to a checksum.
    """

    def __init__(self, recipe: Recipe, tensor: Tensor) -> None:
        self.chain_length = recipe.chain_length
        self._recipe, self._watch = recipe, VersionWatch.without_memory(tensor)
        self._inputs = {name: Handle(*place) for name, place in recipe.large.items()}
        self._held: torch.UntypedStorage | None = tensor.untyped_storage()
        self._storage, self._dtype = weakref.ref(self._held), tensor.dtype
        self._checksum: Tensor | None = None
        # Other hooks may copy or recompute what they save, and so would not see a later write.
        self._when_saved = checksum(self._held) if recipe.outer and tensor.is_cpu else None
        self._pool = buffers.pool()  # Holding the pool keeps its buffers for the backward pass.

    @property
    def is_in_use(self) -> bool:
        """Returns whether the program still has a tensor on the storage that is held."""
        return self._held is not None and _private.has_tensors(self._held)

    def release(self) -> None:
        """Lets go of the storage, and keeps its checksum."""
        assert self._held is not None
        self._checksum, self._held = checksum(self._held), None

    @torch.no_grad()
    def _load(self) -> Tensor:
        self._watch.check()
        storage = self._storage()
        if self._when_saved is not None:
            latest = self._checksum if storage is None else checksum(storage)
            if latest is None or not torch.equal(latest, self._when_saved):
                raise RuntimeError(_DIFFERS)
        if storage is not None:  # The program has kept the storage after all.
            return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage)
        inputs = {name: handle.read() for name, handle in self._inputs.items()}
        y = self._recipe.call.rebuild({**self._recipe.small, **inputs}).to(self._dtype)
        self._verify(y)
        return y

    def _verify(self, y: Tensor) -> None:
        """Raises an error, or warns on a GPU, unless the rebuilt result matches the checksum."""
        assert self._checksum is not None
        if y.is_cuda and torch.cuda.is_current_stream_capturing():
            return  # A CUDA graph cannot wait for the comparison.
        if torch.equal(checksum(y.untyped_storage()), self._checksum):
            return
        if y.is_cpu:
            raise RuntimeError(_DIFFERS)
        # A GPU's compiler is free to round the two kernels differently, and to choose their NaNs.
        if not y.isnan().any():
            warnings.warn(_DIFFERS, stacklevel=1)
