"""Derives each plain function from its `_vjp` twin, so that a signature is written once."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from normkit._docstrings import documented
from normkit.numpy._pullbacks import Pullback, is_wanted

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_RESULT_AND_PULLBACK = """\
The pair is the plain function's result and a pullback. `pullback(dy)` returns a tuple with
one gradient for each positional array, or None for an absent one. Those of keyword arrays
are the tuple's attributes. The pullback reads the inputs again, so leave them unchanged."""


def result_of(
    vjp: Callable[_Arguments, tuple[_Result, Pullback]],
) -> Callable[[Callable[[], None]], Callable[_Arguments, _Result]]:
    """Returns a decorator that replaces an empty function by `vjp` without its pullback.

    The empty function gives the name and the docstring, in a form that an editor can find. The
    decorator completes the docstrings of both twins.
    """

    def replace(empty: Callable[[], None]) -> Callable[_Arguments, _Result]:
        @functools.wraps(vjp, assigned=())
        def function(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            before = is_wanted.set(False)
            try:
                return vjp(*arguments, **keywords)[0]
            except TypeError:
                try:  # If the arguments do not fit, Python has blamed the other function.
                    inspect.signature(vjp).bind(*arguments, **keywords)
                except TypeError as mismatch:
                    raise TypeError(f"{empty.__name__}() {mismatch}") from None
                raise
            finally:
                is_wanted.reset(before)

        function.__name__ = function.__qualname__ = empty.__name__
        function.__doc__ = empty.__doc__
        documented(empty.__name__, returns=_RESULT_AND_PULLBACK)(vjp)
        return documented(empty.__name__)(function)

    return replace
