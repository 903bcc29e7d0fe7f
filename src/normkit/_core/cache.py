"""The one cache of bound calls, for every front end."""

import functools
from typing import Any

_CACHED_CALLS = 1024


def entries_for(*key: object) -> list[Any]:
    """The place for a key's calls, empty until their arguments have been checked.

    Keys compare by type as well as value, so the call for 2 does not answer for 2.0.
    """
    try:
        return _entries(*key)
    except TypeError:  # An unhashable attribute, which the check will name.
        return []


@functools.lru_cache(_CACHED_CALLS, typed=True)
def _entries(*key: object) -> list[Any]:
    return []


clear = _entries.cache_clear
