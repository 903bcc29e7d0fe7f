"""Finds a bound call in a cache, and runs it. Every front end's calls pass through here.

A front end supplies two functions. `describe` runs on every call, and returns the form of the
arrays: anything hashable that tells calls apart, or None if this call must not use the cache.
`bind` runs when the cache has no answer. It checks the arguments, and returns a `BoundCall`.
If no kernel serves, it computes the result in another way, and returns that.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

Arrays = Mapping[str, Any]

# This many calls may share one key, and differ only in what their guards look at.
_MOST_CALLS_PER_KEY = 16

_caches: "weakref.WeakSet[Any]" = weakref.WeakSet()


class BoundCall(NamedTuple):
    """A call whose arguments have been checked, and whose kernels have been chosen."""

    run: Callable[[Any], Any]
    """It takes the picked arrays, and returns the result."""
    pick: Callable[[Arrays], tuple[Any, ...]] = lambda arrays: ()
    """It takes the arrays that `run` needs from the caller's, in the order of the slots."""
    guard: Callable[..., bool] | None = None
    """It tells whether the picked arrays suit `run`, where their form alone does not say so."""


def dispatcher(
    describe: Callable[[Arrays], Hashable | None], bind: Callable[..., Any], size: int = 1024
) -> Callable[..., Any]:
    """Returns a function with the arguments of `bind`, and a cache of its own for `size` keys."""

    # Keys compare by type as well as by value, so the call for 2 does not answer for 2.0.
    @functools.lru_cache(size, typed=True)
    def calls_for(*key: object) -> list[BoundCall]:
        return []

    def dispatch(record: object, arrays: Arrays, attributes: Arrays, *options: object) -> Any:
        calls = None
        if (form := describe(arrays)) is not None:
            try:
                calls = calls_for(record, form, tuple(attributes), *attributes.values(), *options)
            except TypeError:
                pass  # An argument is not hashable. The check will name it, if it is wrong.
            else:
                for run, pick, guard in calls:
                    picked = pick(arrays)
                    if guard is None or guard(*picked):
                        return run(picked)
        bound = bind(record, arrays, attributes, *options)
        if not isinstance(bound, BoundCall):
            return bound
        if calls is not None:
            calls[:] = [bound, *calls][:_MOST_CALLS_PER_KEY]
        return bound.run(bound.pick(arrays))

    _caches.add(calls_for)
    return dispatch


def clear() -> None:
    """Forgets the bound calls of every dispatcher."""
    for cache in list(_caches):
        cache.cache_clear()
