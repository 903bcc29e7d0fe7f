"""Runs a formula on symbols, which leave lines of Triton behind."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from normkit._core.activations import by_formula


def _operator(template: str) -> Callable[..., Symbol]:
    return lambda self, *others: self.trace.emit(template, self, *others)


class Symbol:
    def __init__(self, trace: Trace, name: str) -> None:
        self.trace, self._name = trace, name

    def __repr__(self) -> str:
        return self._name

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{1} - {0}")
    __truediv__, __rtruediv__ = _operator("{} / {}"), _operator("{1} / {0}")
    __lt__, __le__ = _operator("{} < {}"), _operator("{} <= {}")
    __gt__, __ge__ = _operator("{} > {}"), _operator("{} >= {}")


class Trace:
    """The namespace of the chain's formulas on the GPU."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._known: dict[str, Symbol] = {}

    def emit(self, template: str, *operands: Any) -> Symbol:
        text = template.format(*map(repr, operands))
        if text not in self._known:
            self._known[text] = Symbol(self, f"v{len(self._known)}")
            self.lines.append(f"{self._known[text]} = {text}")
        return self._known[text]

    def activate(self, name: str, z: Symbol, *parameter: Symbol) -> Symbol:
        return by_formula(self, name, z, *parameter)

    def where(self, condition: Symbol, chosen: Any, otherwise: Any) -> Symbol:
        return self.emit("tl.where({}, {}, {})", condition, chosen, otherwise)

    def ones_like(self, z: Symbol) -> Symbol:
        return self.emit("tl.full({0}.shape, 1.0, {0}.dtype)", z)

    def at_least(self, z: Symbol, limit: float) -> Symbol:
        return self.where(z < limit, limit, z)

    def at_most(self, z: Symbol, limit: float) -> Symbol:
        return self.where(z > limit, limit, z)

    def exp(self, z: Symbol) -> Symbol:
        return self.emit("tl.exp({})", z)

    def sigmoid(self, z: Symbol) -> Symbol:
        return 1 / (1 + self.exp(z * -1.0))

    def normal_distribution(self, z: Symbol) -> tuple[Symbol, Symbol]:
        below = 0.5 + 0.5 * self.emit("tl.erf({})", z * math.sqrt(0.5))
        return below, self.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))

    def rounded(self, value: Symbol, dtype: str) -> Symbol:
        return self.emit(f"narrow({{}}.to(tl.{dtype}), T)", value)
