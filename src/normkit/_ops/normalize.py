"""Lp normalization: y = x / max(‖x‖ₚ, eps) along some axes."""

import math
from dataclasses import dataclass
from typing import Any, Self

from normkit._core.activations import Choice
from normkit._core.layout import Fold
from normkit._core.problem import Rows
from normkit._core.slots import Array, Arrays, Namespace, Specs
from normkit._ops import checks, norms
from normkit._ops.chained import AFFINE, Standardized
from normkit._ops.checks import Refusal
from normkit._ops.operator import INPUT
from normkit._ops.rows import OverChannels


@dataclass(frozen=True)
class Normalize(OverChannels):
    p: float
    axis: tuple[int, ...]
    eps: float
    activation: Choice

    name = "normalize"
    slots = INPUT | AFFINE

    @classmethod
    def check(cls, arrays: Specs, p: Any, axis: Any, eps: Any, activation: Any) -> Self:
        rank = len(checks.float_array("x", arrays.get("x")).shape)
        p = 2.0 if isinstance(p, str) and p == "fro" else checks.real("p", p)
        if p != p:
            raise Refusal("p", f"is {p}", "a number or an infinity")
        given = [] if axis is None else axis if isinstance(axis, tuple | list) else [axis]
        named = [checks.axis("axis", each, max(rank, 1)) for each in given]
        axes = [axis for axis in range(max(rank, 1)) if any(axis == each for each in named)]
        if len(axes) < len(named):
            raise Refusal("axis", f"is {axis}", "each axis once")
        reduced = tuple(axes if axes and rank else range(rank))
        op = cls(p, reduced, checks.finite("eps", eps), checks.activation(activation))
        op.check_arrays(arrays, free=tuple(AFFINE))
        return op

    def axes(self, rank: int) -> list[int]:
        return list(self.axis)

    @property
    def has_kernels(self) -> bool:
        return self.p == 2

    def compute_dtype(self, dtype: str) -> str:
        return norms.compute_dtype(self.p, dtype)

    def reduction(self, arrays: Specs, fold: Fold) -> Rows:
        return Rows(self.eps, centered=False, clamped=True)

    def standardize(self, xp: Namespace, h: Array, arrays: Arrays) -> Standardized:
        axes = list(self.axis)
        rough = norms.norm(xp, xp.constant(h), self.p, axes)
        # The gradient of a norm of zero is zero, where its formula's is NaN.
        depends = ~(rough < self.eps) & (rough != 0)
        safe = xp.where(depends, h, 1.0)
        norm = norms.norm(xp, safe, self.p, axes)
        divisor = xp.where(depends, norm, max(self.eps, 0.0))
        standard = h / divisor

        def pull(g: Array) -> Array:
            along = xp.where(depends & (norm < math.inf), xp.sum(g * standard, axes), 0.0)
            return (g - along * norms.direction(xp, safe, norm, self.p, axes)) / divisor

        return standard, pull
