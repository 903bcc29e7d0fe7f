"""Keeps what was computed from a model's weights, until they change or are freed."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normkit.torch import _private
from normkit.torch._kernels.samples import Sample

Values = tuple[object, ...]


class Group(NamedTuple):
    """Constants that are computed together, such as one layer's. They are new memory."""

    compute: Callable[..., Values]
    places: Sequence[int]
    """These are the places of the group's weights among those of all groups."""


class _Stamp(NamedTuple):
    """The state of some weights, as far as PyTorch itself tracks it."""

    addresses: tuple[int, ...]
    identities: tuple[int, ...]
    versions: tuple[int | None, ...]


class _Entry(NamedTuple):
    """The values for one state of some weights."""

    stamp: _Stamp
    sample: Sample
    values: Values
    watchers: Sequence[weakref.ref[torch.UntypedStorage]] = ()

    def holds_for(self, weights: Sequence[Tensor], stamp: _Stamp) -> bool:
        # The stamp has the addresses that the sample reads, so it is compared first.
        return self.stamp == stamp and self.sample.matches(weights)


class Frozen:
    """The values of several groups, each of which is computed once for each state of its weights.

    One graph serves every instance of a class, so a group has an entry for each set of storages.
    The entry goes when any of those does.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        self._entries: dict[tuple[int, ...], _Entry] = {}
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
        if joined is None or not joined.holds_for(weights, stamp):
            entries = [self._entry(index, weights) for index in range(len(self._groups))]
            sample = Sample.joined([entry.sample for entry in entries])
            values = tuple(value for entry in entries for value in entry.values)
            joined = self._joined[stamp.addresses] = _Entry(stamp, sample, values)
        return joined.values

    def _computed_afresh(self, weights: Sequence[Tensor]) -> Values:
        found = [compute(*[weights[place] for place in places]) for compute, places in self._groups]
        return tuple(value for values in found for value in values)

    def _entry(self, index: int, all_weights: Sequence[Tensor]) -> _Entry:
        """Returns one group's entry, which is renewed if its weights have changed."""
        compute, places = self._groups[index]
        weights = [all_weights[place] for place in places]
        key = index, *(id(weight.untyped_storage()) for weight in weights)
        entry = self._entries.get(key)
        if entry is None or not entry.holds_for(weights, _stamp(weights)):
            entry = self._renew(key, compute, weights)
        return entry

    def _renew(
        self, key: tuple[int, ...], compute: Callable[..., Values], weights: Sequence[Tensor]
    ) -> _Entry:
        self._forget(key)
        # A later call with gradients may have to save the values.
        with torch.inference_mode(False), torch.no_grad():
            stamp, sample, values = _stamp(weights), Sample.of(weights), compute(*weights)
        forget = functools.partial(_on_freeing, weakref.ref(self), key)
        watchers = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
        entry = self._entries[key] = _Entry(stamp, sample, values, watchers)
        return entry

    def _forget(self, key: tuple[int, ...]) -> None:
        self._entries.pop(key, None)
        self._joined.clear()


def _stamp(weights: Sequence[Tensor]) -> _Stamp:
    return _Stamp(
        addresses=tuple(map(Tensor.data_ptr, weights)),
        identities=tuple(map(id, weights)),
        versions=tuple(map(_private.version, weights)),
    )


def _on_freeing(owner: weakref.ref[Frozen], key: tuple[int, ...], _storage: object) -> None:
    if (frozen := owner()) is not None:
        frozen._forget(key)
