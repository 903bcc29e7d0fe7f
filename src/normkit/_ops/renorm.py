"""Renorm: scale each slice whose p-norm exceeds max_norm by max_norm / (norm + eps)."""

import math
from dataclasses import dataclass
from typing import Any, Self

from normkit._core import layout
from normkit._core.chain import Chain
from normkit._core.layout import Fold, Order
from normkit._core.problem import Slices, Tape
from normkit._core.slots import Array, Arrays, Namespace, Specs
from normkit._ops import checks, norms
from normkit._ops.checks import Refusal
from normkit._ops.operator import Operator


@dataclass(frozen=True)
class Renorm(Operator):
    p: float
    axis: int
    max_norm: float
    eps: float

    name = "renorm"

    @classmethod
    def check(cls, arrays: Specs, p: Any, axis: Any, max_norm: Any, eps: float = 0.0) -> Self:
        x = checks.float_array("x", arrays.get("x"), lowest_rank=1)
        if not checks.real("p", p) > 0:
            raise Refusal("p", f"is {p}", "a positive number or infinity")
        if not checks.real("max_norm", max_norm) >= 0:
            raise Refusal("max_norm", f"is {max_norm}", "a number of at least 0")
        return cls(float(p), checks.axis("axis", axis, len(x.shape)), float(max_norm), eps)

    def compute_dtype(self, dtype: str) -> str:
        return norms.compute_dtype(self.p, dtype)

    def fold(self, arrays: Specs, order: Order) -> Fold:
        return layout.fold_around(arrays["x"].shape, order, self.axis)

    def reduction(self, arrays: Specs, fold: Fold) -> Slices:
        return Slices(self.p, self.max_norm, self.eps)

    def formula(self, xp: Namespace, arrays: Arrays, chain: Chain) -> dict[str, Array]:
        x = arrays["x"]
        clipped, safe, norm = self._clip(xp, x)
        scaled = safe * (self.max_norm / (norm + self.eps))
        return {"y": x * 1 if self.max_norm == math.inf else xp.where(clipped, scaled, x)}

    def gradient_formula(self, xp: Namespace, arrays: Arrays, tape: Tape) -> dict[str, Array]:
        x, dy = arrays["x"], arrays["dy"]
        clipped, safe, norm = self._clip(xp, x)
        others = self._other_axes(x)
        pull = xp.sum(dy * safe, others) / (norm + self.eps)
        direction = norms.direction(xp, safe, norm, self.p, others)
        dx = (dy - pull * direction) * (self.max_norm / (norm + self.eps))
        return {"x": dy if self.max_norm == math.inf else xp.where(clipped, dx, dy)}

    def _other_axes(self, x: Array) -> list[int]:
        return [a for a in range(x.ndim) if a != self.axis]

    def _clip(self, xp: Namespace, x: Array) -> tuple[Array, Array, Array]:
        """Which slices are scaled; x with ones in the others, to keep NaN out; and its norms."""
        clipped = norms.norm(xp, xp.constant(x), self.p, self._other_axes(x)) > self.max_norm
        safe = xp.where(clipped, x, 1.0)
        return clipped, safe, norms.norm(xp, safe, self.p, self._other_axes(x))
