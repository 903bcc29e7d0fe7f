"""Patterns over canonical operations. Python's operators build one, so it reads as its formula."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from normkit.torch._graph import operations


class Match(NamedTuple):
    """The arguments that a pattern has captured so far, by name, and the nodes that it covers."""

    captures: Mapping[str, Any] = {}
    nodes: frozenset[Node] = frozenset()
    """These are the operations that were matched, and the widening casts between them."""


class Pattern:
    """A pattern, whose `find` yields the match extended by each way in which an argument fits."""

    def __init__(self, find: Callable[[Any, Match], Iterator[Match]]) -> None:
        self._find = find

    def find(self, argument: object, match: Match) -> Iterator[Match]:
        if isinstance(argument, Node) and (source := operations.widened(argument)) is not None:
            return self._find(source, match._replace(nodes=match.nodes | {argument}))
        return self._find(argument, match)

    def __or__(self, other: Pattern) -> Pattern:
        def find(argument: object, match: Match) -> Iterator[Match]:
            yield from self._find(argument, match)
            yield from other._find(argument, match)

        return Pattern(find)

    def __add__(self, other: Pattern) -> Pattern:
        return call("add", input=self, other=other) | call("add", input=other, other=self)

    def __mul__(self, other: Pattern) -> Pattern:
        return call("mul", input=self, other=other) | call("mul", input=other, other=self)

    def __sub__(self, other: Pattern) -> Pattern:
        return call("sub", input=self, other=other)

    def __truediv__(self, other: Pattern) -> Pattern:
        return call("div", input=self, other=other)


def capture(name: str, accepts: Callable[[Any], bool]) -> Pattern:
    """Returns a pattern for one argument, which must be the same wherever the name stands."""

    def find(argument: object, match: Match) -> Iterator[Match]:
        if accepts(argument) and match.captures.get(name, argument) == argument:
            yield match._replace(captures={**match.captures, name: argument})

    return Pattern(find)


def call(name: str, **parameters: Pattern) -> Pattern:
    """Returns a pattern for an operation with these arguments and no others."""

    def fit(arguments: Mapping[str, Any], names: list[str], match: Match) -> Iterator[Match]:
        if not names:
            yield match
            return
        for longer in parameters[names[0]].find(arguments[names[0]], match):
            yield from fit(arguments, names[1:], longer)

    def find(node: Any, match: Match) -> Iterator[Match]:
        operation = operations.read(node)
        if operation.name == name and operation.arguments.keys() == parameters.keys():
            with_node = match._replace(nodes=match.nodes | {node})
            yield from fit(operation.arguments, list(parameters), with_node)

    return Pattern(find)
