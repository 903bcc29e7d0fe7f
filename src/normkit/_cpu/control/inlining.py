"""Declares what control code may call. Numba hears of them only if it must compile."""

from collections.abc import Callable
from typing import Any

declared: list[Any] = []
"""Stand-ins that `translation` has yet to register. Each has an `implementation`."""


def stand_in(name: str, implementation: object) -> Any:
    """Control code names this. It calls a Python function, a sweep, or a comparison's choice."""

    def function(*arguments: object) -> None:
        raise TypeError(f"{name} can be called only from control code")

    function.__name__ = name
    vars(function)["implementation"] = implementation
    declared.append(function)
    return function


def inline(function: Callable[..., Any]) -> Any:
    """Make a function callable from control code."""
    return stand_in(function.__name__, function)


least, most = stand_in("least", "<"), stand_in("most", ">")
"""Of two integers. Numba would compile `min` and `max` anew in every process."""
