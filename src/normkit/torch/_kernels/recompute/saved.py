"""Tensors that the backward pass reads, each of them perhaps several times."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from normkit.torch import _private


class Saved(ABC):
    """It is loaded for its first reader in a backward pass, and let go after its last."""

    chain_length = 0
    """How many results must be rebuilt in a row to load it."""

    def __init__(self) -> None:
        self.readers = self._reads = 0
        self._loaded: Tensor | None = None

    def read(self) -> Tensor:
        tensor = self._load() if self._loaded is None else self._loaded
        self._reads = (self._reads + 1) % self.readers
        self._loaded = tensor if self._reads else None
        return tensor

    @abstractmethod
    def _load(self) -> Tensor: ...


class Kept(Saved):
    """Saved as it would be without hooks."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        # With its node, a saved result would be in a cycle. A parameter's `.data` may be replaced.
        self._tensor = tensor if tensor.is_leaf else tensor.detach()
        self._watch = Watch(self._tensor)

    def read(self) -> Tensor:
        return self._load()

    def _load(self) -> Tensor:
        self._watch.check()
        return self._tensor


class Delegated(Saved):
    """Saved by the hooks around ours. Those of `checkpoint` unpack it only once in a pass."""

    def __init__(self, tensor: Tensor, hooks: _private.SavedTensorHooks) -> None:
        super().__init__()
        pack, self._unpack = hooks
        self._packed = pack(tensor)

    def _load(self) -> Tensor:
        return self._unpack(self._packed)


class Watch:
    """Notices a change in place, which PyTorch does not while hooks are on."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, _private.version(tensor)

    @classmethod
    def without_memory(cls, tensor: Tensor) -> Self:
        alias = tensor.detach()
        alias.data = tensor.new_empty(0)  # It still shares the version.
        return cls(alias)

    @property
    def has_changed(self) -> bool:
        return _private.version(self._tensor) != self._version

    def check(self) -> None:
        if self.has_changed:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self._tensor.type()} that was saved inside recompute() is "
                f"at version {_private.version(self._tensor)}; expected version {self._version}."
            )


class Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


@dataclass
class Reader:
    """What the hooks give autograd in the place of a tensor."""

    saved: Saved
    view: Layout | None = None  # where the tensor lies in the storage of `saved`
    owned: object = None  # lives until autograd frees the tensor

    def __post_init__(self) -> None:
        self.saved.readers += 1

    def read(self) -> Tensor:
        tensor = self.saved.read()
        return tensor if self.view is None else tensor.as_strided(*self.view)
