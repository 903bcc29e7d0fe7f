"""`recompute()` gives autograd a stand-in for each tensor that an operator saves.

Autograd gets a `Handle`, and calls its `read` in the backward pass. Behind the handle is a `Saved`,
which holds the values in one of three ways:

- `Kept` holds the tensor itself, as autograd would.
- `Delegated` hands it to the hooks around ours, such as those of `checkpoint`.
- `Dropped`, in `recipes.py`, holds no values, and computes them again.

Several handles can share one `Saved`. A norm's input has one for the norm's own backward pass, and
one for rebuilding the norm's result. A dropped result has one for each operator that saved it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from normkit.torch import _private


class View(NamedTuple):
    """Where a tensor lies in a storage, as the arguments of `as_strided`."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Handle:
    """One claim on saved values. Each backward pass reads it once."""

    def __init__(self, saved: "Saved", view: View | None = None) -> None:
        self.saved = saved
        self.view = view
        """With a view, the handle stands for that part of the saved storage."""
        self.keeps_alive: object = None
        """A norm's `Recipe` is put here, so that it lives until autograd frees the handle."""
        saved.handle_count += 1

    def read(self) -> Tensor:
        tensor = self.saved.read()
        return tensor if self.view is None else tensor.as_strided(*self.view)


class Saved(ABC):
    """The values behind one or more handles."""

    handle_count = 0
    chain_length = 0
    """This many results must be rebuilt, each from the one before, to read these values."""

    @abstractmethod
    def read(self) -> Tensor: ...


class Kept(Saved):
    """A tensor that stays in memory, as it would without hooks."""

    def __init__(self, tensor: Tensor) -> None:
        # A node may save its own result, which refers back to the node. Detaching breaks the cycle.
        # A leaf stays itself, so that backward sees a parameter's new `.data`.
        self._tensor = tensor if tensor.is_leaf else tensor.detach()
        self._watch = VersionWatch(self._tensor)

    def read(self) -> Tensor:
        self._watch.check()
        return self._tensor


class LoadedOnce(Saved):
    """Values that a backward pass loads for the first handle, and lets go of after the last."""

    _loaded: Tensor | None = None
    _reads_in_this_pass = 0

    def read(self) -> Tensor:
        if self._loaded is None:
            self._loaded = self._load()
        tensor = self._loaded
        self._reads_in_this_pass += 1
        if self._reads_in_this_pass == self.handle_count:
            # With `retain_graph`, another pass may follow, and it loads the values again.
            self._loaded, self._reads_in_this_pass = None, 0
        return tensor

    @abstractmethod
    def _load(self) -> Tensor: ...


class Delegated(LoadedOnce):
    """A tensor that the outer hooks have packed. `checkpoint` allows one unpacking in a pass."""

    def __init__(self, tensor: Tensor, hooks: _private.SavedTensorHooks) -> None:
        pack, self._unpack = hooks
        self._packed = pack(tensor)

    def _load(self) -> Tensor:
        return self._unpack(self._packed)


class VersionWatch:
    """A check that a tensor has not been changed in place, which PyTorch skips under hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, _private.version(tensor)

    @classmethod
    def without_memory(cls, tensor: Tensor) -> Self:
        """Returns a watch that does not keep the tensor's memory alive."""
        alias = tensor.detach()
        alias.data = tensor.new_empty(0)  # The alias still shares the tensor's version.
        return cls(alias)

    @property
    def has_changed(self) -> bool:
        return _private.version(self._tensor) != self._version

    def check(self) -> None:
        """Raises an error in autograd's own words if the tensor has changed."""
        if self.has_changed:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self._tensor.type()} that was saved inside recompute() is "
                f"at version {_private.version(self._tensor)}; expected version {self._version}."
            )
