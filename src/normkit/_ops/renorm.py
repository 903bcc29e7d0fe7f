"""Renorm: scale each slice whose p-norm exceeds max_norm by max_norm / (norm + eps)."""

import math
from dataclasses import dataclass
from typing import Any

from normkit._ops import checks, layout
from normkit._ops.checks import ArraySpec, Refusal
from normkit._ops.layout import Fold, Order, Shape
from normkit._ops.operator import Array, Namespace, Operator

# Outside this range of p, a power or a root magnifies float32's rounding beyond the error bound.
_LOWEST_FLOAT32_P, _HIGHEST_FLOAT32_P = 0.5, 4.0


@dataclass(frozen=True)
class Renorm(Operator):
    p: float
    axis: int
    max_norm: float
    eps: float

    name = "renorm"
    family = "slices"
    arrays = ("x",)

    @classmethod
    def check(
        cls, x: ArraySpec | None, p: Any, axis: Any, max_norm: Any, eps: float = 0.0
    ) -> "Renorm":
        x = checks.float_array("x", x, lowest_rank=1)
        if not checks.real("p", p) > 0:
            raise Refusal("p", f"is {p}", "a positive number or infinity")
        if not checks.real("max_norm", max_norm) >= 0:
            raise Refusal("max_norm", f"is {max_norm}", "a number of at least 0")
        return cls(float(p), checks.axis("axis", axis, len(x.shape)), float(max_norm), eps)

    @property
    def norm(self) -> str:
        """The class of p, which selects a kernel."""
        return {1: "1", 2: "2", math.inf: "max"}.get(self.p, "general")

    def compute_dtype(self, dtype: str) -> str:
        is_mild = _LOWEST_FLOAT32_P <= self.p <= _HIGHEST_FLOAT32_P or self.p == math.inf
        return super().compute_dtype(dtype) if is_mild else "float64"

    def fold(self, shape: Shape, order: Order) -> Fold:
        return layout.fold_around(shape, order, self.axis)

    def statistics_size(self, fold: Fold) -> int:
        return fold.channels

    def formula(self, xp: Namespace, x: Array, *parameters: Array) -> Array:
        clipped, safe, norm = self._clip(xp, x)
        scaled = safe * (self.max_norm / (norm + self.eps))
        return x * 1 if self.max_norm == math.inf else xp.where(clipped, scaled, x)

    def gradient_formula(
        self, xp: Namespace, dy: Array, x: Array, *parameters: Array
    ) -> list[Array]:
        clipped, safe, norm = self._clip(xp, x)
        others, sign = self._other_axes(x), xp.sign(xp.constant(safe))
        if self.p == 2:
            direction = safe / norm
        elif self.p == math.inf:
            ties = self._ties(xp, safe * sign)
            direction = sign * ties / xp.sum(ties, others)
        else:
            direction = sign * xp.power(xp.where(safe != 0, safe * sign / norm, 1.0), self.p - 1)
        pull = xp.sum(dy * safe, others) / (norm + self.eps)
        dx = (dy - pull * direction) * (self.max_norm / (norm + self.eps))
        return [dy if self.max_norm == math.inf else xp.where(clipped, dx, dy)]

    def _other_axes(self, x: Array) -> list[int]:
        return [a for a in range(x.ndim) if a != self.axis]

    def _clip(self, xp: Namespace, x: Array) -> tuple[Array, Array, Array]:
        """Which slices are scaled; x with ones in the others, to keep NaN out; and its norms."""
        clipped = self._norm(xp, xp.constant(x)) > self.max_norm
        safe = xp.where(clipped, x, 1.0)
        return clipped, safe, self._norm(xp, safe)

    def _ties(self, xp: Namespace, magnitude: Array) -> Array:
        peak = xp.max(xp.constant(magnitude), self._other_axes(magnitude))
        return xp.cast_like(magnitude == peak, magnitude)

    def _norm(self, xp: Namespace, x: Array) -> Array:
        axes, magnitude = self._other_axes(x), x * xp.sign(xp.constant(x))
        if self.p == math.inf:
            ties = self._ties(xp, magnitude)
            return xp.sum(magnitude * ties, axes) / xp.sum(ties, axes)
        peak = xp.max(xp.constant(magnitude), axes)
        unit = xp.where((peak > 0) & (peak < math.inf), peak, 1.0)
        if self.p == 2:
            return unit * xp.sum((x / unit) * (x / unit), axes) ** 0.5
        powers = xp.where(x != 0, xp.power(xp.where(x != 0, magnitude / unit, 1.0), self.p), 0.0)
        return unit * xp.power(xp.sum(powers, axes), 1 / self.p)
