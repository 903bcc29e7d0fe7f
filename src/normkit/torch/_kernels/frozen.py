"""Keeps what was computed from a model's weights, until they change or are freed."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from normkit.torch import _private
from normkit.torch._kernels import routes

Values = tuple[object, ...]


class _Entry(NamedTuple):
    stamp: list[object]
    values: Values
    storages: dict[int, weakref.ref[torch.UntypedStorage]]  # by address


class Frozen:
    """A function of weights, whose results are new memory. It runs once for each state of them.

    One graph serves every instance of a class, so there is an entry for each set of weights. That
    goes when any of their memory does, or moves, and so an address stands for the same memory.
    """

    def __init__(self, compute: Callable[..., Values], statistics: Sequence[int]) -> None:
        """`statistics` has the places of the weights whose values must be compared."""
        self._compute, self._statistics = compute, statistics
        self._entries: dict[tuple[int, ...], _Entry] = {}
        _watch_optimizers().add(self)

    def __call__(self, *weights: Tensor) -> Values:
        addresses = tuple(map(Tensor.data_ptr, weights))
        try:
            stamp: list[object] = [*map(id, weights), *map(_private.version, weights)]
        except RuntimeError:  # A tensor that was made in inference mode counts no changes.
            return self._compute(*weights)
        if self._statistics:
            stamp += _bytes_of([weights[place] for place in self._statistics])
        entry = self._entries.get(addresses)
        if entry is None or entry.stamp != stamp:
            entry = self._renew(addresses, stamp, weights)
        return entry.values

    def _renew(
        self, addresses: tuple[int, ...], stamp: list[object], weights: Sequence[Tensor]
    ) -> _Entry:
        # A later call with gradients may have to save the values.
        with torch.inference_mode(False), torch.no_grad():
            values = self._compute(*weights)
        forget = functools.partial(_forget, weakref.ref(self), addresses)
        storages = [weight.untyped_storage() for weight in weights]
        watched = {storage.data_ptr(): weakref.ref(storage, forget) for storage in storages}
        for key, earlier in self._entries.copy().items():
            if _has_moved(earlier):
                self._entries.pop(key, None)
        entry = self._entries[addresses] = _Entry(stamp, values, watched)
        return entry

    def forget_any_of(self, storages: set[int]) -> None:
        for addresses, entry in self._entries.copy().items():
            if not storages.isdisjoint(entry.storages):
                self._entries.pop(addresses, None)


def _has_moved(entry: _Entry) -> bool:
    """A storage keeps its identity when it is resized, or moved to shared memory."""
    storages = {address: watched() for address, watched in entry.storages.items()}
    return any(each is None or each.data_ptr() != address for address, each in storages.items())


def _forget(owner: weakref.ref[Frozen], addresses: tuple[int, ...], _storage: object) -> None:
    if (frozen := owner()) is not None:
        frozen._entries.pop(addresses, None)


def _bytes_of(vectors: list[Tensor]) -> list[bytes]:
    """Batch norm updates its running statistics without counting a change."""
    if not all(vector.is_cpu for vector in vectors):
        vectors = [vector.cpu() for vector in vectors]
    dense = [vector.contiguous() for vector in vectors]
    return [ctypes.string_at(vector.data_ptr(), vector.nbytes) for vector in dense]


@functools.cache
def _watch_optimizers() -> weakref.WeakSet[Frozen]:
    """A fused optimizer counts no changes either. The result is the set that its steps reach."""
    watching: weakref.WeakSet[Frozen] = weakref.WeakSet()

    def after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if holders := [frozen for frozen in watching if frozen._entries]:
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
            stepped = {p.untyped_storage().data_ptr() for p in parameters if routes.are_plain([p])}
            for frozen in holders:
                frozen.forget_any_of(stepped)

    register_optimizer_step_post_hook(_private.disable_compiler(after_step))
    return watching
