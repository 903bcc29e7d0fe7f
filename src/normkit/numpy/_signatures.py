"""Derives each plain function from its `_vjp` twin, so that a signature is written once."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from normkit.numpy._pullbacks import Pullback

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def result_of(
    vjp: Callable[_Arguments, tuple[_Result, Pullback]], doc: str
) -> Callable[_Arguments, _Result]:
    """The function of the same arguments that gives the result alone."""
    name = vjp.__name__.removesuffix("_vjp")
    signature = inspect.signature(vjp)

    @functools.wraps(vjp, assigned=())
    def function(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return vjp(*arguments, **keywords)[0]
        except TypeError:
            try:  # If the arguments do not fit, Python has blamed the other function.
                signature.bind(*arguments, **keywords)
            except TypeError as mismatch:
                raise TypeError(f"{name}() {mismatch}") from None
            raise

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function
