"""Names a model and its parts as the caller's code does, so that a printed line can be copied."""

import inspect
from collections.abc import Iterator, Mapping
from typing import cast

from torch import nn


class Names:
    """The shortest expression for each object, from the caller's variables."""

    def __init__(self, variables: Mapping[str, object]) -> None:
        self._variables = dict(variables)
        self._found: dict[int, str] = {}
        self.invented: dict[str, str] = {}
        """This says what each name stands for that the caller does not have."""
        for name, each in self._variables.items():
            if name.isidentifier() and name[0] != "_":  # A shell keeps earlier results in `_`.
                self._learn(name, each)

    def of(self, thing: object) -> str:
        if id(thing) in self._found:
            return self._found[id(thing)]
        if inspect.ismethod(thing) and (attribute := _attribute_of(thing.__self__, thing.__func__)):
            return f"{self.of(thing.__self__)}.{attribute}"
        name = "function" if inspect.isroutine(thing) else "model"
        while name in self._variables:
            name += "_"
        self._variables[name] = thing
        self._learn(name, thing)
        self.invented[name] = getattr(thing, "__name__", type(thing).__name__)
        return name

    def _learn(self, name: str, thing: object) -> None:
        for expression, each in _reachable(name, thing):
            self._found[id(each)] = min(self._found.get(id(each), expression), expression, key=len)


def _reachable(name: str, thing: object, *owners: int) -> Iterator[tuple[str, object]]:
    """Yields a variable, and the modules in it or in its attributes, as a pipeline has them."""
    yield name, thing
    parts: dict[str, object] = {}
    if issubclass(type(thing), nn.Module):  # `isinstance` would wake a lazy proxy.
        parts = _children(cast(nn.Module, thing))
    elif type(thing).__dictoffset__:
        parts = {f".{attribute}": each for attribute, each in vars(thing).items()}
    for suffix, part in parts.items():
        if issubclass(type(part), nn.Module) and id(part) not in owners:
            yield from _reachable(name + suffix, part, id(thing), *owners)


def _children(module: nn.Module) -> dict[str, object]:
    """Returns the children by what follows the module's name. Each can be assigned to."""
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return {f"[{index}]": child for index, child in enumerate(module)}
    if isinstance(module, nn.ModuleDict):
        return {f"[{key!r}]": child for key, child in module.items()}
    return {f".{name}": child for name, child in module.named_children() if name.isidentifier()}


def _attribute_of(owner: object, function: object) -> str | None:
    """Returns the attribute that holds a method. A decorator may have changed its `__name__`."""
    members = (item for cls in type(owner).__mro__ for item in vars(cls).items())
    return next((name for name, each in members if each is function), None)
