"""Declares the functions that control code may call.

Numba hears of them only if it must compile.
"""

from collections.abc import Callable
from typing import Any

declared: list[Any] = []
"""`translation` has yet to register these stand-ins. Each has an `implementation`."""


def stand_in(name: str, implementation: object) -> Any:
    """Returns the object by which control code calls an implementation.

    That is a Python function, a sweep, or the operator of `least`, `most` or `quotient`.
    """

    def function(*arguments: object) -> None:
        raise TypeError(f"{name} can be called only from control code")

    function.__name__ = name
    vars(function)["implementation"] = implementation
    declared.append(function)
    return function


def inline(function: Callable[..., Any]) -> Any:
    """Makes a function callable from control code."""
    return stand_in(function.__name__, function)


least, most = stand_in("least", "<"), stand_in("most", ">")
"""These choose between two integers. Numba would compile `min` and `max` anew in every process."""
quotient = stand_in("quotient", "/")
"""This divides integers that are not negative. `//` would also look at their signs."""
