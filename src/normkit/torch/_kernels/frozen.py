"""Keeps what was computed from a model's weights, until they change or are freed.

Each graph has a `Frozen`, which holds an entry for each of its groups of constants. Graphs that
compute the same from the same weights hold the same entry, which they find in `_shared`.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from normkit.torch import _private
from normkit.torch._kernels.samples import Sample

Values = tuple[object, ...]
_Key = tuple[int, ...]
"""A graph holds an entry by the index of its group, and the `id`s of the weights' storages."""


class Group(NamedTuple):
    """Constants that are computed together, such as one layer's. They are new memory."""

    compute: Callable[..., Values]
    recipe: Hashable
    """Two groups with equal recipes compute the same."""
    places: Sequence[int]
    """These are the places of the group's weights among those of all groups."""


class _Stamp(NamedTuple):
    """The state of some weights, as far as PyTorch itself tracks it, and of the modes."""

    addresses: tuple[int, ...]
    identities: tuple[int, ...]
    versions: tuple[int | None, ...]
    modes: Hashable


@dataclass(eq=False)
class _Entry:
    """The values for one state of some weights."""

    stamp: _Stamp
    sample: Sample
    values: Values
    holders: set[tuple[weakref.ref["Frozen"], _Key]] = field(default_factory=set)

    def holds_for(self, weights: Sequence[Tensor], stamp: _Stamp) -> bool:
        # The stamp has the addresses that the sample reads, so it is compared first.
        return self.stamp == stamp and self.sample.matches(weights)


class _Held(NamedTuple):
    entry: _Entry
    watchers: Sequence[weakref.ref[torch.UntypedStorage]]


_shared: weakref.WeakValueDictionary[Hashable, _Entry] = weakref.WeakValueDictionary()
"""This has the entries that any graph holds."""
_renewing = threading.RLock()
"""Threads that miss the same entry take turns, so only the first computes it."""


def _unlock() -> None:
    """A forked child lacks the thread that may have held the lock."""
    global _renewing
    _renewing = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)


class Frozen:
    """The values of several groups, each of which is computed once for each state of its weights.

    One graph serves every instance of a class, so a group has an entry for each set of storages.
    The graph lets go of an entry when one of those is freed, or when any graph finds it stale.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._held: dict[_Key, _Held] = {}
        self._joined: dict[tuple[int, ...], _Entry] = {}
        """This joins all groups' entries, by the weights' addresses. Most calls read only this."""

    def __call__(self, *weights: Tensor) -> Values:
        try:
            stamp = _stamp(weights)
        except RuntimeError:  # A tensor that was made in inference mode counts no changes.
            return self._computed_afresh(weights)
        if _private.has_tangents(weights) and any(map(_private.is_dual, weights)):
            return self._computed_afresh(weights)
        joined = self._joined.get(stamp.addresses)
        if joined is not None and joined.holds_for(weights, stamp):
            return joined.values
        del joined  # The old values may go before the new ones are made.
        with _renewing:
            entries = [self._entry(index, weights) for index in range(len(self._groups))]
            sample = Sample.joined([entry.sample for entry in entries])
            values = tuple(value for entry in entries for value in entry.values)
            self._joined[stamp.addresses] = _Entry(stamp, sample, values)
        return values

    def _computed_afresh(self, weights: Sequence[Tensor]) -> Values:
        found = [each.compute(*[weights[place] for place in each.places]) for each in self._groups]
        return tuple(value for values in found for value in values)

    def _entry(self, index: int, all_weights: Sequence[Tensor]) -> _Entry:
        """Returns one group's entry, and holds it in the place of any earlier one."""
        group = self._groups[index]
        weights = [all_weights[place] for place in group.places]
        storages = [weight.untyped_storage() for weight in weights]
        entry, key = _shared_entry(group, weights), (index, *map(id, storages))
        holder = weakref.ref(self), key
        if holder not in entry.holders:
            self._forget(key)
            entry.holders.add(holder)
            let_go = functools.partial(_let_go, *holder)
            self._held[key] = _Held(entry, [weakref.ref(each, let_go) for each in storages])
        return entry

    def _forget(self, key: _Key) -> None:
        """This takes no lock, since the collector may call it at any point."""
        if (held := self._held.pop(key, None)) is not None:
            held.entry.holders.discard((weakref.ref(self), key))
            self._joined.clear()


def _shared_entry(group: Group, weights: Sequence[Tensor]) -> _Entry:
    """Returns the entry that any graph has for these weights, or renews it for all graphs."""
    stamp = _stamp(weights)
    forms = tuple((weight.shape, weight.stride(), weight.dtype) for weight in weights)
    name = group.recipe, forms, stamp._replace(versions=())
    if (entry := _shared.get(name)) is not None:
        if entry.holds_for(weights, stamp):
            return entry
        for holder in list(entry.holders):
            _let_go(*holder)
    del entry
    _shared[name] = renewed = _computed(group, weights)
    return renewed


def _computed(group: Group, weights: Sequence[Tensor]) -> _Entry:
    # A later call with gradients may have to save the values.
    with torch.inference_mode(False), torch.no_grad():
        return _Entry(_stamp(weights), Sample.of(weights), group.compute(*weights))


def _stamp(weights: Sequence[Tensor]) -> _Stamp:
    return _Stamp(
        addresses=tuple(map(Tensor.data_ptr, weights)),
        identities=tuple(map(id, weights)),
        versions=tuple(map(_private.version, weights)),
        modes=_modes(),
    )


def _modes() -> Hashable:
    """Returns the settings that decide in which precision the constants are computed."""
    casts = _autocast_dtypes() if _private.may_autocast() else ()
    products = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return casts, torch.get_default_dtype(), *(each.fp32_precision for each in products)


def _autocast_dtypes() -> Hashable:
    return frozenset(
        (device, torch.get_autocast_dtype(device))
        for device in _private.AUTOCAST_KEYS
        if torch.is_autocast_enabled(device)
    )


def _let_go(graph: weakref.ref[Frozen], key: _Key, _freed: object = None) -> None:
    if (frozen := graph()) is not None:
        frozen._forget(key)
